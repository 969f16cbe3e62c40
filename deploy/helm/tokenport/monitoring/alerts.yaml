groups:
  - name: tokenport
    rules:
      - alert: TokenportModelDown
        expr: max by (job, namespace, model) (tokenport_model_up) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.model }} is up."
          description: "GET /v1/models has the reason for each."
      - alert: TokenportGatewayDown
        expr: max by (job, namespace) (up{job=~".*tokenport.*"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No gateway of {{ $labels.job }} can be scraped."
      - alert: TokenportReplicaDown
        expr: max by (job, namespace, model, replica) (tokenport_replica_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} of {{ $labels.model }} is down, loading or drained."
      - alert: TokenportErrors
        expr: |
          sum by (job, namespace, model) (rate(tokenport_requests_total{status=~"5.."}[5m]))
            / sum by (job, namespace, model) (rate(tokenport_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail."
      - alert: TokenportFailovers
        expr: sum by (job, namespace, model, replica) (rate(tokenport_failovers_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Sequences keep being moved away from {{ $labels.replica }}."
      - alert: TokenportSlowQueue
        expr: |
          histogram_quantile(0.9,
            sum by (job, namespace, model, le) (rate(tokenport_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the sequences of {{ $labels.model }} wait more than 10 seconds."
      - alert: TokenportSharedLimitsDown
        expr: tokenport_shared_limits_down == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis or Valkey."
      - alert: TokenportReloadRefused
        expr: tokenport_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its config file, and runs on the old one."
