# Prometheus alert rules. docs/monitoring.md says what to do about each.
# A buffer's gauges come from one worker at a time, so `max` keeps an alert steady when that changes.
groups:
  - name: rollq
    rules:
      - alert: RollqNoWorker
        expr: absent(rollq_dependency_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No rollq worker is being scraped.

      - alert: RollqDependencyDown
        expr: max by (namespace, dependency) (rollq_dependency_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker can reach {{ $labels.dependency }}."

      - alert: RollqWorkerNotReady
        expr: |
          min by (namespace, instance, dependency) (rollq_dependency_up) == 0
          and on (namespace, dependency) max by (namespace, dependency) (rollq_dependency_up) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.dependency }}, though others can."

      - alert: RollqRequestsFailing
        expr: sum by (namespace, code) (rate(rollq_errors_total{code=~"internal|unavailable"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep failing as {{ $labels.code }}."

      - alert: RollqSlowRequests
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, verb, le) (rate(rollq_request_seconds_bucket{verb=~"write|read|fetch"}[5m]))
          ) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One {{ $labels.verb }} in a hundred takes over two seconds."

      - alert: RollqOverloaded
        expr: sum by (namespace) (rate(rollq_overloads_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers keep asking clients to slow down.

      - alert: RollqTrainerStarved
        expr: |
          max by (namespace, buffer) (rollq_waiting_reads) > 0
          and sum by (namespace, buffer) (rate(rollq_served_items_total[5m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Reads of {{ $labels.buffer }} are waiting, and nothing has been served for 15 minutes."

      - alert: RollqBacklogStuck
        expr: |
          max by (namespace, buffer) (rollq_publish_backlog_messages) > 0
          and sum by (namespace, buffer) (rate(rollq_written_items_total[5m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Messages published to {{ $labels.buffer }} are not being stored."

      - alert: RollqMessagesSetAside
        expr: |
          max by (namespace, buffer) (rollq_set_aside_messages)
          > min by (namespace, buffer) (min_over_time(rollq_set_aside_messages[30m]))
        labels: {severity: warning}
        annotations:
          summary: "A message published to {{ $labels.buffer }} could not be stored."

      - alert: RollqRolloutsWasted
        expr: |
          max by (namespace, buffer) (rollq_wasted_items)
          - min by (namespace, buffer) (min_over_time(rollq_wasted_items[1h]))
          > 0.25 * (sum by (namespace, buffer) (increase(rollq_written_items_total[1h])) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of what is written to {{ $labels.buffer }} goes stale or is dropped unused."

      - alert: RollqSourceBehind
        expr: |
          max by (namespace, buffer, source) (rollq_source_share_ratio)
          < 0.75 * max by (namespace, buffer, source) (rollq_source_target_ratio)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} has had far less than its share of {{ $labels.buffer }}."

      - alert: RollqReaderHoldsRetention
        expr: max by (namespace, buffer, reader) (rollq_reader_holds_retention) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.buffer }} is over its retention, because {{ $labels.reader }} is behind."

      - alert: RollqObjectsNotCollected
        expr: max by (namespace) (rollq_uncollected_objects) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The payload store will not delete {{ $value }} objects."

      - alert: RollqLeasesExpiring
        expr: sum by (namespace) (increase(rollq_expired_leases_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Consumers keep dying or losing touch.
