# For `promtool test rules`: each alert fires on its trouble, and none on a healthy run.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a healthy run, in which the gauges pass from one worker to the other
    interval: 1m
    input_series:
      - {series: 'rollq_dependency_up{instance="a",dependency="nats"}', values: 1+0x30}
      - {series: 'rollq_dependency_up{instance="b",dependency="nats"}', values: 0 1+0x29}
      - {series: 'rollq_errors_total{code="unknown_buffer"}', values: 0+1x30}
      - {series: 'rollq_request_seconds_bucket{verb="read",le="1"}', values: 0+9x30}
      - {series: 'rollq_request_seconds_bucket{verb="read",le="+Inf"}', values: 0+9x30}
      - {series: rollq_overloads_total, values: 5+0x30}
      - {series: rollq_expired_leases_total, values: 0 1+0x29}
      - {series: rollq_uncollected_objects, values: 0+0x20 3+0x2 0+0x7}
      - {series: 'rollq_waiting_reads{instance="a",buffer="t"}', values: 1+0x30}
      - {series: 'rollq_publish_backlog_messages{instance="a",buffer="t"}', values: 9+0x30}
      - {series: 'rollq_served_items_total{instance="a",buffer="t"}', values: 0+0x30}
      - {series: 'rollq_served_items_total{instance="b",buffer="t"}', values: 0+8x30}
      - {series: 'rollq_written_items_total{instance="b",buffer="t"}', values: 0+8x30}
      - {series: 'rollq_set_aside_messages{instance="a",buffer="t"}', values: 2+0x10 stale}
      - {series: 'rollq_set_aside_messages{instance="b",buffer="t"}', values: _x11 2+0x19}
      - {series: 'rollq_wasted_items{instance="a",buffer="t"}', values: 900+1x10 stale}
      - {series: 'rollq_wasted_items{instance="b",buffer="t"}', values: _x11 911+1x19}
      - {series: 'rollq_source_share_ratio{buffer="t",source="math"}', values: 0 0.45+0x29}
      - {series: 'rollq_source_target_ratio{buffer="t",source="math"}', values: 0.5+0x30}
      - {series: 'rollq_reader_holds_retention{buffer="t",reader="judge"}', values: 1+0x12 0+0x17}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25m, exp_samples: []}

  - name: no worker
    interval: 1m
    input_series:
      - {series: 'rollq_dependency_up{instance="a",dependency="nats"}', values: 1 stale}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="RollqNoWorker"}', value: 1}]

  - name: every other trouble
    interval: 1m
    input_series:
      - {series: 'rollq_dependency_up{instance="a",dependency="database"}', values: 0+0x30}
      - {series: 'rollq_dependency_up{instance="b",dependency="database"}', values: 0+0x30}
      - {series: 'rollq_dependency_up{instance="a",dependency="nats"}', values: 1+0x30}
      - {series: 'rollq_dependency_up{instance="b",dependency="nats"}', values: 0+0x30}
      - {series: 'rollq_errors_total{code="unavailable"}', values: 0+1x30}
      - {series: 'rollq_request_seconds_bucket{verb="read",le="2.5"}', values: 0+0x30}
      - {series: 'rollq_request_seconds_bucket{verb="read",le="+Inf"}', values: 0+9x30}
      - {series: rollq_overloads_total, values: 0+1x30}
      - {series: rollq_expired_leases_total, values: 0+1x30}
      - {series: rollq_uncollected_objects, values: 1+0x30}
      - {series: 'rollq_waiting_reads{instance="a",buffer="t"}', values: 1+0x30}
      - {series: 'rollq_publish_backlog_messages{instance="a",buffer="t"}', values: 9+0x30}
      - {series: 'rollq_served_items_total{instance="b",buffer="t"}', values: 8+0x30}
      - {series: 'rollq_written_items_total{instance="b",buffer="t"}', values: 8+0x30}
      - {series: 'rollq_set_aside_messages{instance="a",buffer="t"}', values: 0+0x10 stale}
      - {series: 'rollq_set_aside_messages{instance="b",buffer="t"}', values: _x11 1+0x19}
      - {series: 'rollq_written_items_total{instance="b",buffer="u"}', values: 0+8x30}
      - {series: 'rollq_wasted_items{instance="a",buffer="u"}', values: 0+4x30}
      - {series: 'rollq_source_share_ratio{buffer="t",source="math"}', values: 0.2+0x30}
      - {series: 'rollq_source_target_ratio{buffer="t",source="math"}', values: 0.5+0x30}
      - {series: 'rollq_reader_holds_retention{buffer="t",reader="judge"}', values: 1+0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="RollqDependencyDown"}', value: 1}
          - {labels: '{alertname="RollqWorkerNotReady"}', value: 1}
          - {labels: '{alertname="RollqRequestsFailing"}', value: 1}
          - {labels: '{alertname="RollqSlowRequests"}', value: 1}
          - {labels: '{alertname="RollqOverloaded"}', value: 1}
          - {labels: '{alertname="RollqTrainerStarved"}', value: 1}
          - {labels: '{alertname="RollqBacklogStuck"}', value: 1}
          - {labels: '{alertname="RollqMessagesSetAside"}', value: 1}
          - {labels: '{alertname="RollqRolloutsWasted"}', value: 1}
          - {labels: '{alertname="RollqSourceBehind"}', value: 1}
          - {labels: '{alertname="RollqReaderHoldsRetention"}', value: 1}
          - {labels: '{alertname="RollqObjectsNotCollected"}', value: 1}
          - {labels: '{alertname="RollqLeasesExpiring"}', value: 1}
