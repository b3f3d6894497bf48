# Prometheus rules, for the chart and for Compose. docs/deploy.md says what to do for each alert.
groups:
  - name: chiasm
    rules:
      - alert: ChiasmNoGateway
        expr: (sum(up{job="chiasm-gateway"}) or vector(0)) < 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No gateway answers Prometheus.}
      - alert: ChiasmNoReplica
        expr: min by (namespace, service, model) (chiasm_ready_replicas) < 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A gateway has no {{ $labels.service }} to call for {{ $labels.model }}."}
      - alert: ChiasmErrors
        expr: >-
          sum by (namespace) (rate(gen_ai_server_request_duration_seconds_count{job="chiasm-gateway", error_type=~"5.."}[5m]))
          / sum by (namespace) (rate(gen_ai_server_request_duration_seconds_count{job="chiasm-gateway"}[5m]))
          > 0.02
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail."}
      - alert: ChiasmRefusing
        expr: >-
          sum by (namespace) (rate(gen_ai_server_request_duration_seconds_count{job="chiasm-gateway", error_type="429"}[5m]))
          / sum by (namespace) (rate(gen_ai_server_request_duration_seconds_count{job="chiasm-gateway"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests find a queue full."}
      - alert: ChiasmSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m])))
          > 40
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "One request in twenty waits {{ $value | humanizeDuration }} for its first token."}
      - alert: ChiasmEncoderBacklog
        expr: avg by (namespace) (avg_over_time(chiasm_encoder_tiles{state="waiting"}[5m])) > 64
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanize }} tiles wait at each encoder."}
      - alert: ChiasmDecoderBacklog
        expr: avg by (namespace) (avg_over_time(chiasm_decoder_sequences{state="waiting"}[5m])) > 4
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanize }} sequences wait at each decoder."}
      - alert: ChiasmPreempting
        expr: sum by (namespace) (rate(chiasm_decoder_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The KV pools are full, so decoders compute sequences twice."}
      - alert: ChiasmFailovers
        expr: sum by (namespace, service) (rate(chiasm_failovers_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Calls keep losing their {{ $labels.service }}."}
      - alert: ChiasmRedisErrors
        expr: sum by (namespace, kind) (rate(chiasm_redis_errors_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Redis keeps failing ({{ $labels.kind }}), so tiles are encoded again."}
