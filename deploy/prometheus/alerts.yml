# No rule names a job. If one Prometheus scrapes several clusters, give their targets a `cluster` label.
groups:
  - name: sdcp-availability
    rules:
      - alert: SdcpNoMetrics
        expr: absent(sdcp_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No sdcp gateway is being scraped.
          runbook: docs/operations.md#sdcpnometrics

      - alert: SdcpNoFrontEnd
        expr: group by (cluster) (sdcp_ready) unless group by (cluster) (sdcp_ready{role="frontend"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No front end is ready, so clients cannot reach the cluster.
          runbook: docs/operations.md#sdcpnofrontend

      - alert: SdcpApiKeysFault
        expr: max by (cluster, line) (sdcp_api_keys_fault) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The file of API keys has a fault (line: {{ $labels.line }}), so the keys there get 401."
          runbook: docs/operations.md#sdcpapikeysfault

      - alert: SdcpNoRouter
        expr: group by (cluster) (sdcp_ready) unless group by (cluster) (sdcp_ready{role="router"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router is ready, so new requests get 503.
          runbook: docs/operations.md#sdcpnorouter

      - alert: SdcpNoVerifier
        expr: max by (cluster) (sdcp_instances{kind="verifier"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router knows of a living verifier, so no answer moves.
          runbook: docs/operations.md#sdcpnoverifier

      - alert: SdcpModelUnavailable
        expr: min by (cluster, model) (sdcp_model_available) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A front end cannot serve the model {{ $labels.model }}.
          runbook: docs/operations.md#sdcpmodelunavailable

      - alert: SdcpEtcdFull
        expr: max by (cluster) (sdcp_etcd_full) == 1
        labels: {severity: critical}
        annotations:
          summary: etcd is past its quota, so answers pause and new requests get 503.
          runbook: docs/operations.md#sdcpetcdfull

      - alert: SdcpAnswersNotStored
        expr: sum by (cluster) (sdcp_unstored_sessions) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} ended answers cannot reach the object store, and gather in etcd."
          runbook: docs/operations.md#sdcpanswersnotstored

      - alert: SdcpStalled
        expr: |
          max by (cluster) (sdcp_sessions) > 0
          unless sum by (cluster) (rate(sdcp_generation_tokens_total[3m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Sessions are open, and no token is being committed.
          runbook: docs/operations.md#sdcpstalled

      - alert: SdcpRequestsFailing
        expr: |
          sum by (cluster) (rate(sdcp_http_responses_total{role="frontend", status=~"500|503"}[5m]))
          / sum by (cluster) (rate(sdcp_http_responses_total{role="frontend"}[5m])) > 0.05
        for: 6m # longer than the window, so that one burst is not enough
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of API requests get 500 or 503."
          runbook: docs/operations.md#sdcprequestsfailing

      - alert: SdcpAnswersFailed
        expr: |
          sum by (cluster) (increase(sdcp_request_success_total{finished_reason="error"}[15m])) > 0
          or sum by (cluster) (increase(sdcp_sessions_lost_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Answers that had been accepted ended in an error.
          runbook: docs/operations.md#sdcpanswersfailed

  - name: sdcp-instances
    rules:
      - alert: SdcpGatewayDown
        # A target is ours if it has served sdcp_ready, which also tells its role.
        expr: |
          (up == 0) * on (job, instance, cluster) group_left (role)
          group by (job, instance, cluster, role) (last_over_time(sdcp_ready[1d]))
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} {{ $labels.instance }} does not answer scrapes."
          runbook: docs/operations.md#sdcpgatewaydown

      - alert: SdcpGatewayNotReady
        expr: sdcp_ready == 0 unless ignoring (version) sdcp_model_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} {{ $labels.instance }} runs, but takes no new work."
          runbook: docs/operations.md#sdcpgatewaynotready

      - alert: SdcpModelDown
        expr: sdcp_model_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} {{ $labels.instance }} has no working model."
          runbook: docs/operations.md#sdcpmodeldown

      - alert: SdcpRepeatedFailovers
        expr: sum by (cluster) (increase(sdcp_failovers_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Sessions have kept moving between verifiers for half an hour.
          runbook: docs/operations.md#sdcprepeatedfailovers

      - alert: SdcpCertificateExpiring
        expr: sdcp_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.use }} certificate of {{ $labels.instance }} has {{ $value | humanizeDuration }} left."
          runbook: docs/operations.md#sdcpcertificateexpiring

  - name: sdcp-speed
    rules:
      - alert: SdcpOverloaded
        expr: |
          sum by (cluster) (rate(sdcp_http_responses_total{role="frontend", status="429"}[5m]))
          / sum by (cluster) (rate(sdcp_http_responses_total{role="frontend"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of API requests get 429."
          runbook: docs/operations.md#sdcpoverloaded

      - alert: SdcpSessionsQueued
        expr: sum by (cluster) (sdcp_sessions_queued) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sessions wait for room at a verifier."
          runbook: docs/operations.md#sdcpsessionsqueued

      - alert: SdcpSlowFirstToken
        expr: histogram_quantile(0.95, sum by (cluster, le) (rate(sdcp_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits {{ $value | humanizeDuration }} or more for its first token."
          runbook: docs/operations.md#sdcpslowfirsttoken

      - alert: SdcpSlowCommits
        expr: histogram_quantile(0.99, sum by (cluster, instance, le) (rate(sdcp_commit_append_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One append in a hundred from {{ $labels.instance }} takes {{ $value | humanizeDuration }} or more."
          runbook: docs/operations.md#sdcpslowcommits

      - alert: SdcpKvPoolFull
        expr: avg_over_time(sdcp_num_requests_waiting[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Sessions wait for KV pages at the {{ $labels.role }} {{ $labels.instance }}."
          runbook: docs/operations.md#sdcpkvpoolfull

      - alert: SdcpCacheFaults
        expr: rate(sdcp_cache_faults_total[5m]) > 0 or rate(sdcp_store_faults_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} {{ $labels.instance }} keeps meeting faults in the cache."
          runbook: docs/operations.md#sdcpcachefaults

  - name: sdcp-speculation
    rules:
      - alert: SdcpSpeculationSlower
        # The speculation dashboard's speed-up, while a tenth or more of the tokens come from drafted rounds.
        # Waits behind prefills lower the estimate, so the threshold is well under 1.
        expr: |
          sum by (cluster) (rate(sdcp_timed_plain_seconds_total[10m]))
          / sum by (cluster) (rate(sdcp_timed_round_seconds_total[10m])) < 0.7
          and sum by (cluster) (rate(sdcp_self_decoded_tokens_total[10m]))
          / sum by (cluster) (rate(sdcp_generation_tokens_total[10m])) <= 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Drafted rounds run at {{ $value | humanizePercentage }} of the speed of plain decoding."
          runbook: docs/operations.md#sdcpspeculationslower

      - alert: SdcpDraftersIdle
        expr: |
          sum by (cluster) (rate(sdcp_self_decoded_tokens_total[10m]))
          / sum by (cluster) (rate(sdcp_generation_tokens_total[10m])) > 0.9
          and sum by (cluster) (rate(sdcp_self_decode_periods_total{reason=~"does_not_pay|saturated"}[10m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Drafting does not pay, so the target decodes {{ $value | humanizePercentage }} of the tokens alone."
          runbook: docs/operations.md#sdcpdraftersidle

      - alert: SdcpDraftersUnavailable
        expr: sum by (cluster, reason) (rate(sdcp_self_decode_periods_total{reason=~"no_drafter|drafters_failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Sessions go without a drafter: {{ $labels.reason }}."
          runbook: docs/operations.md#sdcpdraftersunavailable
