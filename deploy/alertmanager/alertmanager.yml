# Put your mail server and addresses in place of the .invalid ones. Until then nothing is sent.
global:
  smtp_smarthost: smtp.invalid:587
  smtp_from: calibd@example.invalid
  smtp_auth_username: calibd@example.invalid
  smtp_auth_password_file: /run/secrets/smtp_password

route:
  receiver: mail
  group_by: [source, monitor, forecaster]  # an incident: the alerts on one forecaster in one monitor
  group_wait: 1m
  group_interval: 10m
  repeat_interval: 4d  # calibration moves slowly
  routes:
    - matchers: ['alertname =~ "Calibd.*"']
      group_by: [alertname, source]
      repeat_interval: 12h
    - matchers: ['monitor = ""']  # alerts on a source, and ForecasterSilent
      group_by: [alertname, source]

receivers:
  - name: mail
    email_configs:
      - to: you@example.invalid
        send_resolved: true
        headers:
          Subject: >-
            [{{ .Status | toUpper }}{{ with .Alerts.Firing }}:{{ len . }}{{ end }}]
            {{ with .CommonLabels.alertname }}{{ . }}{{ else }}{{ range .Alerts }}{{ .Labels.alertname }} {{ end }}on{{ end }}
            {{ .GroupLabels.source }} {{ .GroupLabels.forecaster }}
