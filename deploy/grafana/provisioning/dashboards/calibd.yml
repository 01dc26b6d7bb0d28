apiVersion: 1
providers:
  - name: calibd
    type: file
    folder: calibd
    options:
      path: /etc/grafana/dashboards
