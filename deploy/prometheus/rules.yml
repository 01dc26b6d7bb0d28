# Each alert has an entry of the same name in docs/runbook.md, which the daemon serves at /runbook.
groups:
  - name: calibd-daemon
    rules:
      - alert: CalibdDown
        expr: up{job="calibd"} == 0 or absent(up{job="calibd"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: calibd is not answering scrapes
          description: >-
            Live prices that are not read now cannot be read later. Read the daemon's last log lines,
            and check that Prometheus has its token.
          runbook_url: &daemon_runbook |-
            {{ with query "calibd_web_info or last_over_time(calibd_web_info[1d])" }}{{ first . | label "url" }}{{ else }}http://localhost:29417{{ end }}/runbook#the-daemon

      - alert: CalibdDatabaseDown
        expr: calibd_database_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: calibd cannot reach its database
          description: Nothing is stored, and the figures shown are the last ones computed.
          runbook_url: *daemon_runbook

      - alert: CalibdSourceUnheld
        expr: |
          max by (job, source) (last_over_time(calibd_source_interval_seconds[6h]))
          unless on (job, source) calibd_source_interval_seconds
          and on (job) calibd_database_up == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No daemon polls {{ $labels.source }}
          description: It was polled in the last six hours, but no running daemon has taken it over.
          runbook_url: *daemon_runbook

      - alert: CalibdEvaluationsStalled
        expr: calibd_evaluation_pending == 1 unless changes(calibd_evaluation_as_of_timestamp_seconds[15m]) > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: Evaluations of {{ $labels.source }} have stalled
          description: Its figures are out of date, and its calibration alerts cannot change.
          runbook_url: *daemon_runbook

      - alert: CalibdNotificationsUndelivered
        expr: max by (job, destination) (calibd_notifications_pending) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: calibd cannot notify {{ $labels.destination }}
          description: Messages wait in the outbox, and are retried.
          runbook_url: *daemon_runbook

      - alert: CalibdNotificationsRefused
        # The second term covers a refusal before the daemon's first scrape.
        expr: |
          max by (job, destination) (
            increase(calibd_refused_alerts_total[1h]) > 0
            or calibd_refused_alerts_total > 0 unless calibd_refused_alerts_total offset 1h
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.destination }} refused an alert"
          description: It is not sent again. `calibd status` shows it, with the destination's answer.
          runbook_url: *daemon_runbook

      - alert: CalibdConfigRefused
        expr: calibd_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: calibd refused its new config
          description: The old one is still in force, and a restart may fail.
          runbook_url: *daemon_runbook

  # calibd has weighed these already, so they wait no further, and they keep the severity that it gave them.
  - name: calibd-alerts
    rules:
      # While no daemon reports on a source, its alerts stand for six hours: an outage resolves nothing.
      # An alert that is silenced in calibd is not passed on.
      # An alert that is silenced in calibd is not passed on.
      - record: alert:calibd_alert_firing:held
        expr: |
          max without (instance) (calibd_alert_firing) == 1
          unless ignoring (severity) max without (instance) (calibd_alert_silenced) == 1
          unless ignoring (severity) max without (instance) (calibd_alert_silenced) == 1
          or (
            alert:calibd_alert_firing:held
            unless on (job, source) calibd_evaluation_batch
            and on (job, source) last_over_time(calibd_evaluation_batch[6h])
          )

      - alert: Miscalibrated
        expr: alert:calibd_alert_firing:held{alert="Miscalibrated"}
        annotations:
          summary: Forecasts cannot be taken at face value
          # The message and path are looked up, since as labels they would be part of the alert's identity.
          description: &details |-
            {{ $info := printf "calibd_alert_info{job=%q, alert=%q, source=%q, monitor=%q, forecaster=%q, target=%q, kind=%q, segment=%q}"
              $labels.job $labels.alert $labels.source $labels.monitor $labels.forecaster $labels.target $labels.kind $labels.segment -}}
            On {{ $labels.source }}{{ with $labels.monitor }}, monitor {{ . }}{{ end }}
            {{- with $labels.forecaster }}, forecaster {{ . }}{{ end }}{{ with $labels.target }}, target {{ . }}{{ end }}
            {{- with $labels.segment }}, segment {{ . }}{{ end }}.
            {{- with query (printf "%s or last_over_time(%s[6h])" $info $info) }} {{ first . | label "message" }}{{ end }}
            {{- if query (printf "%s == 1" (reReplaceAll "^calibd_alert_info" "calibd_alert_acknowledged" $info)) }} Acknowledged in calibd.{{ end }}
            {{- if query (printf "%s == 1" (reReplaceAll "^calibd_alert_info" "calibd_alert_acknowledged" $info)) }} Acknowledged in calibd.{{ end }}
          page_url: &page |-
            {{ $info := printf "calibd_alert_info{job=%q, alert=%q, source=%q, monitor=%q, forecaster=%q, target=%q, kind=%q, segment=%q}"
              $labels.job $labels.alert $labels.source $labels.monitor $labels.forecaster $labels.target $labels.kind $labels.segment -}}
            {{ with query "calibd_web_info or last_over_time(calibd_web_info[1d])" }}{{ first . | label "url" }}{{ else }}http://localhost:29417{{ end }}
            {{- with query (printf "last_over_time(%s[6h])" $info) }}{{ first . | label "path" }}{{ end }}
          runbook_url: &runbook |-
            {{ with query "calibd_web_info or last_over_time(calibd_web_info[1d])" }}{{ first . | label "url" }}{{ else }}http://localhost:29417{{ end }}/runbook#{{ toLower $labels.alert }}

      - alert: CalibrationDrift
        expr: alert:calibd_alert_firing:held{alert="CalibrationDrift"}
        annotations:
          summary: Calibration has moved from its baseline
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: SkillDropped
        expr: alert:calibd_alert_firing:held{alert="SkillDropped"}
        annotations:
          summary: The Brier score has risen
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: CoverageLow
        expr: alert:calibd_alert_firing:held{alert="CoverageLow"}
        annotations:
          summary: Too many outcomes fall outside the 95% intervals
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: TooGoodToBeTrue
        expr: alert:calibd_alert_firing:held{alert="TooGoodToBeTrue"}
        annotations:
          summary: Scores are better than the forecasts imply
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: ForecastsJumped
        expr: alert:calibd_alert_firing:held{alert="ForecastsJumped"}
        annotations:
          summary: Many open forecasts changed at once
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: ForecastsFrozen
        expr: alert:calibd_alert_firing:held{alert="ForecastsFrozen"}
        annotations:
          summary: Open forecasts have stopped changing
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: DivergedFromCrowd
        expr: alert:calibd_alert_firing:held{alert="DivergedFromCrowd"}
        annotations:
          summary: Forecasts disagree with the crowd
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: UpdatesDrift
        expr: alert:calibd_alert_firing:held{alert="UpdatesDrift"}
        annotations:
          summary: Later forecasts disagree with earlier ones
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: ForecastsChanged
        expr: alert:calibd_alert_firing:held{alert="ForecastsChanged"}
        annotations:
          summary: First forecasts have changed
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: HistoryRewritten
        expr: alert:calibd_alert_firing:held{alert="HistoryRewritten"}
        annotations:
          summary: Past forecasts were changed or backdated
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: ForecasterSilent
        expr: alert:calibd_alert_firing:held{alert="ForecasterSilent"}
        annotations:
          summary: A forecaster has stopped forecasting
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: OverduePilingUp
        expr: alert:calibd_alert_firing:held{alert="OverduePilingUp"}
        annotations:
          summary: Overdue questions are piling up
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: SourceFailing
        expr: alert:calibd_alert_firing:held{alert="SourceFailing"}
        annotations:
          summary: Polls are failing
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: SourceStale
        expr: alert:calibd_alert_firing:held{alert="SourceStale"}
        annotations:
          summary: Nothing new is arriving
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: ReplyShapeChanged
        expr: alert:calibd_alert_firing:held{alert="ReplyShapeChanged"}
        annotations:
          summary: The platform's replies have changed shape
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: RecordsSetAside
        expr: alert:calibd_alert_firing:held{alert="RecordsSetAside"}
        annotations:
          summary: Records are failing validation
          description: *details
          page_url: *page
          runbook_url: *runbook

      - alert: UnknownRecords
        expr: alert:calibd_alert_firing:held{alert="UnknownRecords"}
        annotations:
          summary: New records are skipped as unknown
          description: *details
          page_url: *page
          runbook_url: *runbook
