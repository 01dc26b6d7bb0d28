# promtool test rules rules_test.yml
# Samples are a minute apart. Each case is quiet at first, then fires, and then loses its series.
rule_files: [rules.yml]

tests:
  - name: a daemon dies, and then leaves the list of targets
    interval: 1m
    input_series:
      - {series: 'up{job="calibd", instance="a"}', values: 1 0 0 1x6 0x9 stale}
      - {series: 'up{job="other", instance="b"}', values: 0x30}
    promql_expr_test:
      - {eval_time: 9m, expr: &firing 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - value: 1
            labels: ALERTS{alertname="CalibdDown", alertstate="firing", job="calibd", instance="a", severity="critical"}
      - eval_time: 26m
        expr: *firing
        exp_samples:
          - value: 1
            labels: ALERTS{alertname="CalibdDown", alertstate="firing", job="calibd", severity="critical"}

  - name: the database is away briefly, and then for long
    interval: 1m
    input_series:
      - &up {series: 'up{job="calibd", instance="a"}', values: 1x500}
      - {series: 'calibd_database_up{job="calibd", instance="a"}', values: 1 0x3 1x4 0x9 stale}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing}
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - value: 1
            labels: ALERTS{alertname="CalibdDatabaseDown", alertstate="firing", job="calibd", instance="a", severity="critical"}
      - {eval_time: 21m, expr: *firing}

  - name: one source is taken over and another is not
    interval: 1m
    input_series:
      - *up
      - {series: 'calibd_database_up{job="calibd", instance="a"}', values: 1x29 stale}
      - {series: 'calibd_source_interval_seconds{job="calibd", instance="b", source="taken"}', values: 300x4 stale}
      - {series: 'calibd_source_interval_seconds{job="calibd", instance="a", source="taken"}', values: _x6 300x30}
      - {series: 'calibd_source_interval_seconds{job="calibd", instance="b", source="left"}', values: 300x4 stale}
    promql_expr_test:
      - {eval_time: 14m, expr: *firing}
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - value: 1
            labels: ALERTS{alertname="CalibdSourceUnheld", alertstate="firing", job="calibd", source="left", severity="critical"}
      - {eval_time: 31m, expr: *firing}  # with no daemon at all, CalibdDown says so

  - name: evaluations are busy, idle, stuck, or never finish
    interval: 1m
    input_series:
      - *up
      - {series: 'calibd_evaluation_pending{source="busy"}', values: 1x60}
      - {series: 'calibd_evaluation_as_of_timestamp_seconds{source="busy"}', values: 0+60x60}
      - {series: 'calibd_evaluation_pending{source="idle"}', values: 0x60}
      - {series: 'calibd_evaluation_as_of_timestamp_seconds{source="idle"}', values: 0x60}
      - {series: 'calibd_evaluation_pending{source="stuck"}', values: 1x50 stale}
      - {series: 'calibd_evaluation_as_of_timestamp_seconds{source="stuck"}', values: 0x50 stale}
      - {series: 'calibd_evaluation_pending{source="new"}', values: 1x50 stale}
    promql_expr_test:
      - {eval_time: 29m, expr: *firing}
      - eval_time: 45m
        expr: *firing
        exp_samples:
          - value: 1
            labels: ALERTS{alertname="CalibdEvaluationsStalled", alertstate="firing", source="stuck", severity="critical"}
          - value: 1
            labels: ALERTS{alertname="CalibdEvaluationsStalled", alertstate="firing", source="new", severity="critical"}
      - {eval_time: 52m, expr: *firing}

  - name: two daemons see one outbox fill
    interval: 1m
    input_series:
      - *up
      - {series: 'calibd_notifications_pending{instance="a", destination="team"}', values: &outbox 1x9 0 2x19 stale}
      - {series: 'calibd_notifications_pending{instance="b", destination="team"}', values: *outbox}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing}
      - eval_time: 28m
        expr: *firing
        exp_samples:
          - value: 1
            labels: ALERTS{alertname="CalibdNotificationsUndelivered", alertstate="firing", destination="team", severity="critical"}
      - {eval_time: 32m, expr: *firing}

  - name: an alert is refused, before the first scrape or later
    interval: 1m
    input_series:
      - *up
      - {series: 'calibd_refused_alerts_total{instance="a", destination="quiet"}', values: 0x200}
      - {series: 'calibd_refused_alerts_total{instance="a", destination="team"}', values: _x4 1x90 2x20 stale}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing}
      - eval_time: 6m
        expr: *firing
        exp_samples: &refused
          - value: 1
            labels: ALERTS{alertname="CalibdNotificationsRefused", alertstate="firing", destination="team", severity="critical"}
      - {eval_time: 80m, expr: *firing}
      - {eval_time: 100m, expr: *firing, exp_samples: *refused}
      - {eval_time: 170m, expr: *firing}

  - name: a config is refused
    interval: 1m
    input_series:
      - *up
      - {series: 'calibd_config_last_reload_successful{instance="a"}', values: 1x9 0x9 stale}
    promql_expr_test:
      - {eval_time: 12m, expr: *firing}
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - value: 1
            labels: ALERTS{alertname="CalibdConfigRefused", alertstate="firing", instance="a", severity="warning"}
      - {eval_time: 21m, expr: *firing}

  - name: a silenced alert is not passed on until its silence ends
    interval: 1m
    input_series:
      - *up
      - {series: 'calibd_evaluation_batch{instance="a", source="s"}', values: 1x9}
      - {series: 'calibd_alert_firing{instance="a", source="s", alert="Miscalibrated", severity="critical"}', values: 1x9}
      - {series: 'calibd_alert_silenced{instance="a", source="s", alert="Miscalibrated"}', values: 1x4 0x4}
    promql_expr_test:
      - {eval_time: 3m, expr: *firing}
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - value: 1
            labels: ALERTS{alertname="Miscalibrated", alertstate="firing", alert="Miscalibrated", source="s", severity="critical"}

  - name: an alert stands through a takeover and an outage, but not for ever
    interval: 1m
    input_series:
      - *up
      - {series: 'calibd_evaluation_batch{instance="a", source="s"}', values: 1x4 stale}
      - {series: 'calibd_alert_firing{instance="a", source="s", alert="Miscalibrated", severity="warning"}', values: 1x4 stale}
      - {series: 'calibd_evaluation_batch{instance="b", source="s"}', values: _x20 1x9 stale}
      - {series: 'calibd_alert_firing{instance="b", source="s", alert="Miscalibrated", severity="warning"}', values: _x20 1x9 stale}
    promql_expr_test:
      - eval_time: 300m
        expr: count_over_time(ALERTS{alertstate="firing"}[299m30s])
        exp_samples:
          - value: 300
            labels: '{alertname="Miscalibrated", alertstate="firing", alert="Miscalibrated", source="s", severity="warning"}'
      - {eval_time: 400m, expr: *firing}
