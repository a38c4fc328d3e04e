# For `promtool test rules`. Each case has 40 minutes that must stay silent, for the reason in its
# name, and then a fault. ALERTS is queried so that the cases need not repeat the annotations.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: "SdcpNoMetrics: one gateway is enough"
    interval: 1m
    input_series:
      - {series: 'sdcp_ready', values: 0x40 stale}
    promql_expr_test:
      - expr: &SdcpNoMetrics sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpNoMetrics", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpNoMetrics, eval_time: 48m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpNoFrontEnd: one is enough, but not another cluster's"
    interval: 1m
    input_series:
      - {series: 'sdcp_ready{cluster="a", role="frontend", instance="1"}', values: 1x10 0x70}
      - {series: 'sdcp_ready{cluster="a", role="frontend", instance="2"}', values: 1x40 stale}
      - {series: 'sdcp_ready{cluster="b", role="frontend"}', values: 1x80}
    promql_expr_test:
      - expr: &SdcpNoFrontEnd sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpNoFrontEnd", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpNoFrontEnd, eval_time: 44m, exp_samples: [{labels: '{cluster="a"}', value: 1}]}

  - name: "SdcpNoRouter: one is enough, but not another cluster's"
    interval: 1m
    input_series:
      - {series: 'sdcp_ready{cluster="a", role="router", instance="1"}', values: 1x10 0x70}
      - {series: 'sdcp_ready{cluster="a", role="router", instance="2"}', values: 1x40 stale}
      - {series: 'sdcp_ready{cluster="b", role="router"}', values: 1x80}
    promql_expr_test:
      - expr: &SdcpNoRouter sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpNoRouter", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpNoRouter, eval_time: 44m, exp_samples: [{labels: '{cluster="a"}', value: 1}]}

  - name: "SdcpNoVerifier: one router that sees one is enough"
    interval: 1m
    input_series:
      - {series: 'sdcp_instances{kind="verifier", instance="1"}', values: 0x80}
      - {series: 'sdcp_instances{kind="verifier", instance="2"}', values: 1x40 0x40}
      - {series: 'sdcp_instances{kind="drafter"}', values: 1x80}
    promql_expr_test:
      - expr: &SdcpNoVerifier sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpNoVerifier", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpNoVerifier, eval_time: 44m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpModelUnavailable: one name at one front end is enough"
    interval: 1m
    input_series:
      - {series: 'sdcp_model_available{model="a", instance="1"}', values: 1x80}
      - {series: 'sdcp_model_available{model="b", instance="1"}', values: 1x80}
      - {series: 'sdcp_model_available{model="b", instance="2"}', values: 1x40 0x40}
    promql_expr_test:
      - expr: &SdcpModelUnavailable sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpModelUnavailable", alertstate="firing"})
        eval_time: 44m
      - {expr: *SdcpModelUnavailable, eval_time: 47m, exp_samples: [{labels: '{model="b"}', value: 1}]}

  - name: "SdcpEtcdFull: one router that has met it is enough"
    interval: 1m
    input_series:
      - {series: 'sdcp_etcd_full{instance="a"}', values: 0x80}
      - {series: 'sdcp_etcd_full{instance="b"}', values: 0x40 1x40}
    promql_expr_test:
      - expr: &SdcpEtcdFull sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpEtcdFull", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpEtcdFull, eval_time: 42m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpStalled: an idle cluster is not stalled"
    interval: 1m
    input_series:
      - {series: 'sdcp_sessions{cluster="a"}', values: 3x80}
      - {series: 'sdcp_generation_tokens_total{cluster="a"}', values: 0+1x40 40+0x40}
      - {series: 'sdcp_sessions{cluster="idle"}', values: 0x80}
      - {series: 'sdcp_generation_tokens_total{cluster="idle"}', values: 5x80}
    promql_expr_test:
      - expr: &SdcpStalled sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpStalled", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpStalled, eval_time: 48m, exp_samples: [{labels: '{cluster="a"}', value: 1}]}

  - name: "SdcpRequestsFailing: under 5% is borne, and gateways retry each other"
    interval: 1m
    input_series:
      - {series: 'sdcp_http_responses_total{role="frontend", status="200"}', values: 0+100x80}
      - {series: 'sdcp_http_responses_total{role="frontend", status="503"}', values: 0+4x40 168+8x40}
      - {series: 'sdcp_http_responses_total{role="verifier", status="503"}', values: 0+100x80}
    promql_expr_test:
      - expr: &SdcpRequestsFailing sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpRequestsFailing", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpRequestsFailing, eval_time: 52m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpAnswersFailed: a hang-up is no failure"
    interval: 1m
    input_series:
      - {series: 'sdcp_request_success_total{cluster="a", finished_reason="abort"}', values: 0+5x80}
      - {series: 'sdcp_request_success_total{cluster="a", finished_reason="error"}', values: 0x40 1x40}
      - {series: 'sdcp_sessions_lost_total{cluster="b"}', values: 0x40 1x40}
    promql_expr_test:
      - expr: &SdcpAnswersFailed sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpAnswersFailed", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpAnswersFailed, eval_time: 42m, exp_samples: [{labels: '{cluster="a"}', value: 1}, {labels: '{cluster="b"}', value: 1}]}

  - name: "SdcpGatewayDown: other programs' targets are not ours, and an upgrade changes the version"
    interval: 1m
    input_series:
      - {series: 'up{instance="1"}', values: 1x40 0x40}
      - {series: 'sdcp_ready{instance="1", role="cache", version="1"}', values: 1x20 stale}
      - {series: 'sdcp_ready{instance="1", role="cache", version="2"}', values: _x21 1x19 stale}
      - {series: 'up{instance="other"}', values: 0x80}
    promql_expr_test:
      - expr: &SdcpGatewayDown sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpGatewayDown", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpGatewayDown, eval_time: 55m, exp_samples: [{labels: '{instance="1", role="cache"}', value: 1}]}

  - name: "SdcpGatewayNotReady: a drain is short, and a missing model has an alert of its own"
    interval: 1m
    input_series:
      - {series: 'sdcp_ready{instance="1", version="1"}', values: 1x37 0x42}
      - {series: 'sdcp_model_up{instance="1"}', values: 1x80}
      - {series: 'sdcp_ready{instance="2", version="1"}', values: 0x80}
      - {series: 'sdcp_model_up{instance="2"}', values: 0x80}
    promql_expr_test:
      - expr: &SdcpGatewayNotReady sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpGatewayNotReady", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpGatewayNotReady, eval_time: 44m, exp_samples: [{labels: '{instance="1", version="1"}', value: 1}]}

  - name: "SdcpModelDown: a model may take a few minutes to load"
    interval: 1m
    input_series:
      - {series: 'sdcp_model_up', values: 1x36 0x43}
    promql_expr_test:
      - expr: &SdcpModelDown sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpModelDown", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpModelDown, eval_time: 44m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpRepeatedFailovers: one drain of many sessions is not enough"
    interval: 1m
    input_series:
      - {series: 'sdcp_failovers_total', values: 0x2 50x32 51+1x45}
    promql_expr_test:
      - expr: &SdcpRepeatedFailovers sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpRepeatedFailovers", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpRepeatedFailovers, eval_time: 70m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpCertificateExpiring: more than a week is left"
    interval: 1m
    input_series:
      - {series: 'sdcp_certificate_expiry_timestamp_seconds{use="gateway"}', values: 607200x80}
    promql_expr_test:
      - expr: &SdcpCertificateExpiring sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpCertificateExpiring", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpCertificateExpiring, eval_time: 47m, exp_samples: [{labels: '{use="gateway"}', value: 1}]}

  - name: "SdcpOverloaded: under 5% is borne, and gateways retry each other"
    interval: 1m
    input_series:
      - {series: 'sdcp_http_responses_total{role="frontend", status="200"}', values: 0+100x80}
      - {series: 'sdcp_http_responses_total{role="frontend", status="429"}', values: 0+4x40 168+8x40}
      - {series: 'sdcp_http_responses_total{role="verifier", status="429"}', values: 0+100x80}
    promql_expr_test:
      - expr: &SdcpOverloaded sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpOverloaded", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpOverloaded, eval_time: 56m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpSlowFirstToken: 4% are slow, then 8%"
    interval: 1m
    input_series:
      - {series: 'sdcp_time_to_first_token_seconds_bucket{le="10.0"}', values: 0+960x40 39320+920x40}
      - {series: 'sdcp_time_to_first_token_seconds_bucket{le="20.0"}', values: 0+1000x80}
      - {series: 'sdcp_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+1000x80}
    promql_expr_test:
      - expr: &SdcpSlowFirstToken sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpSlowFirstToken", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpSlowFirstToken, eval_time: 62m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpSlowCommits: 0.5% are slow, then 2%"
    interval: 1m
    input_series:
      - {series: 'sdcp_commit_append_seconds_bucket{le="0.1"}', values: 0+995x40 40780+980x40}
      - {series: 'sdcp_commit_append_seconds_bucket{le="0.2"}', values: 0+1000x80}
      - {series: 'sdcp_commit_append_seconds_bucket{le="+Inf"}', values: 0+1000x80}
    promql_expr_test:
      - expr: &SdcpSlowCommits sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpSlowCommits", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpSlowCommits, eval_time: 56m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpKvPoolFull: a wait now and then is borne"
    interval: 1m
    input_series:
      - {series: 'sdcp_num_requests_waiting', values: 0x24 1 0x4 1 0x4 1 0x3 2x39}
    promql_expr_test:
      - expr: &SdcpKvPoolFull sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpKvPoolFull", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpKvPoolFull, eval_time: 56m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpCacheFaults: one restart of a cache is borne"
    interval: 1m
    input_series:
      - {series: 'sdcp_cache_faults_total{role="verifier"}', values: 0x30 9x9 10+1x39}
      - {series: 'sdcp_store_faults_total{role="cache"}', values: 0+0x40 1+1x40}
    promql_expr_test:
      - expr: &SdcpCacheFaults sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpCacheFaults", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpCacheFaults, eval_time: 58m, exp_samples: [{labels: '{role="verifier"}', value: 1}, {labels: '{role="cache"}', value: 1}]}

  - name: "SdcpSpeculationSlower: 0.9 times as fast, then 0.5; and a few slow trials after backing off are normal"
    interval: 1m
    input_series:
      - {series: 'sdcp_generation_tokens_total{cluster="a"}', values: 0+1000x80}
      - {series: 'sdcp_self_decoded_tokens_total{cluster="a"}', values: 0+100x80}
      - {series: 'sdcp_timed_plain_seconds_total{cluster="a"}', values: 0+90x80}
      - {series: 'sdcp_timed_round_seconds_total{cluster="a"}', values: 0+100x40 4180+180x40}
      - {series: 'sdcp_generation_tokens_total{cluster="b"}', values: 0+1000x80}
      - {series: 'sdcp_self_decoded_tokens_total{cluster="b"}', values: 0+990x80}
      - {series: 'sdcp_timed_plain_seconds_total{cluster="b"}', values: 0+1x80}
      - {series: 'sdcp_timed_round_seconds_total{cluster="b"}', values: 0+60x80}
    promql_expr_test:
      - expr: &SdcpSpeculationSlower sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpSpeculationSlower", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpSpeculationSlower, eval_time: 75m, exp_samples: [{labels: '{cluster="a"}', value: 1}]}

  - name: "SdcpDraftersIdle: clients may ask for plain decoding"
    interval: 1m
    input_series:
      - {series: 'sdcp_generation_tokens_total', values: 0+100x80}
      - {series: 'sdcp_self_decoded_tokens_total', values: 0+95x80}
      - {series: 'sdcp_self_decode_periods_total{reason="not_requested"}', values: 0+5x80}
      - {series: 'sdcp_self_decode_periods_total{reason="does_not_pay"}', values: 0+0x40 5+5x40}
    promql_expr_test:
      - expr: &SdcpDraftersIdle sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpDraftersIdle", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpDraftersIdle, eval_time: 73m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpDraftersUnavailable: backing off is no fault"
    interval: 1m
    input_series:
      - {series: 'sdcp_self_decode_periods_total{reason="saturated"}', values: 0+5x80}
      - {series: 'sdcp_self_decode_periods_total{reason="no_drafter"}', values: 0+0x40 5+5x40}
    promql_expr_test:
      - expr: &SdcpDraftersUnavailable sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpDraftersUnavailable", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpDraftersUnavailable, eval_time: 58m, exp_samples: [{labels: '{reason="no_drafter"}', value: 1}]}

  - name: "SdcpApiKeysFault: it names the line"
    interval: 1m
    input_series:
      - {series: 'sdcp_api_keys_fault{line="all"}', values: 0+0x20}
      - {series: 'sdcp_api_keys_fault{line="3"}', values: _x10 1+0x10}
    promql_expr_test:
      - expr: &SdcpApiKeysFault sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpApiKeysFault", alertstate="firing"})
        eval_time: 9m
      - {expr: *SdcpApiKeysFault, eval_time: 13m, exp_samples: [{labels: '{line="3"}', value: 1}]}

  - name: "SdcpAnswersNotStored: a cache may restart"
    interval: 1m
    input_series:
      - {series: 'sdcp_unstored_sessions', values: 0x29 5x10 0x1 5x40}
    promql_expr_test:
      - expr: &SdcpAnswersNotStored sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpAnswersNotStored", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpAnswersNotStored, eval_time: 60m, exp_samples: [{labels: '{}', value: 1}]}

  - name: "SdcpSessionsQueued: a burst may wait"
    interval: 1m
    input_series:
      - {series: 'sdcp_sessions_queued', values: 0x29 5x10 0x1 5x40}
    promql_expr_test:
      - expr: &SdcpSessionsQueued sum without (alertname, alertstate, severity) (ALERTS{alertname="SdcpSessionsQueued", alertstate="firing"})
        eval_time: 40m
      - {expr: *SdcpSessionsQueued, eval_time: 60m, exp_samples: [{labels: '{}', value: 1}]}
