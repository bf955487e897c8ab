# promtool test rules rules.test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: a leak fires at once, outlives a restart, and ends
    interval: 1m
    input_series:
      - series: kvforensics_last_finding_age_seconds{instance="restarted", kind="foreign-read", cause="late-write"}
        values: _ _ 5 stale
      - series: kvforensics_last_finding_age_seconds{instance="running", kind="foreign-read", cause="cache-key"}
        values: 5+60x90
    promql_expr_test:
      - expr: &leaks count by (instance) (ALERTS{alertname="KVCacheLeak", alertstate="firing"})
        eval_time: 0m
        exp_samples: [&running {labels: '{instance="running"}', value: 1}]
      - {expr: *leaks, eval_time: 2m, exp_samples: [*running, &restarted {labels: '{instance="restarted"}', value: 1}]}
      - {expr: *leaks, eval_time: 30m, exp_samples: [*running, *restarted]}
      - {expr: *leaks, eval_time: 61m, exp_samples: []}
      - {expr: 'ALERTS{alertname!="KVCacheLeak"}', eval_time: 5m, exp_samples: []}

  - name: a later finding fires again
    interval: 1m
    input_series:
      - series: kvforensics_last_finding_age_seconds{instance="a", kind="blank-read", cause="unfilled-page"}
        values: 5+60x69 5+60x5
    alert_rule_test:
      - {alertname: KVCacheCorruptRead, eval_time: 69m, exp_alerts: []}
      - {alertname: KVCacheLeak, eval_time: 70m, exp_alerts: []}
      - alertname: KVCacheCorruptRead
        eval_time: 70m
        exp_alerts:
          - exp_labels: {instance: a, kind: blank-read, cause: unfilled-page, severity: critical}
            exp_annotations:
              summary: A request on a read wrong KV (blank-read, unfilled-page)
              description: Take the engine out of service and keep its capture. The collector's log names the request.

  - name: a gap fires though its counter was never seen to rise, and goes on while the engine is not recorded
    interval: 1m
    input_series:
      - {series: 'kvforensics_gaps_total{instance="early"}', values: 1+0x40}
      - {series: 'kvforensics_engines{instance="early"}', values: 1+0x40}
      - {series: 'kvforensics_recording{instance="early"}', values: 1+0x40}
      - {series: 'kvforensics_gaps_total{instance="restarted"}', values: 1+0x40}
      - {series: 'process_start_time_seconds{instance="restarted"}', values: 5+0x19 1200+0x20}
      - {series: 'kvforensics_gaps_total{instance="unrecorded"}', values: 1+0x40}
      - {series: 'kvforensics_engines{instance="unrecorded"}', values: 0+0x40}
      - {series: 'kvforensics_recording{instance="unrecorded"}', values: 1+0x40}
      - {series: 'kvforensics_gaps_total{instance="loading"}', values: 0+0x40}
      - {series: 'kvforensics_engines{instance="loading"}', values: 0+0x40}
      - {series: 'kvforensics_recording{instance="loading"}', values: 1+0x40}
      - {series: 'process_start_time_seconds{instance="loading"}', values: 5+0x19 1200+0x20}
    promql_expr_test:
      - expr: &gaps count by (instance) (ALERTS{alertname="KVForensicsGaps", alertstate="firing"})
        eval_time: 0m
        exp_samples:
          - {labels: '{instance="early"}', value: 1}
          - &again {labels: '{instance="restarted"}', value: 1}
          - &unrecorded {labels: '{instance="unrecorded"}', value: 1}
      - {expr: *gaps, eval_time: 15m, exp_samples: [*unrecorded]}
      - {expr: *gaps, eval_time: 21m, exp_samples: [*again, *unrecorded]}
      - {expr: *gaps, eval_time: 40m, exp_samples: [*unrecorded]}

  - name: each trouble fires its own alert, and the healthy and the briefly troubled fire none
    interval: 1m
    input_series:
      - {series: 'kvforensics_peer_key_mismatch{instance="bad", peer="p"}', values: 1+0x40}
      - {series: 'kvforensics_peer_key_mismatch{instance="good", peer="p"}', values: 0+0x40}
      - {series: 'kvforensics_peer_silent{instance="bad", peer="p"}', values: 1+0x40}
      - {series: 'kvforensics_peer_silent{instance="good", peer="p"}', values: 0+0x34 1 0+0x4}
      - {series: 'up{job="kvforensics", instance="never-up"}', values: 0+0x40}
      - {series: 'up{job="pods", instance="gone"}', values: 1 0+0x39}
      - {series: 'kvforensics_recording{job="pods", instance="gone"}', values: 0 stale}
      - {series: 'up{job="pods", instance="not-ours"}', values: 0+0x40}
      - {series: 'up{job="kvforensics", instance="good"}', values: 1+0x34 0 1+0x4}
      - {series: 'kvforensics_lag_seconds{instance="bad"}', values: 3+0x40}
      - {series: 'kvforensics_lag_seconds{instance="good"}', values: 0+0x34 3 0+0x4}
      - {series: 'kvforensics_engines{instance="bad"}', values: 0+0x40}
      - {series: 'kvforensics_recording{instance="bad"}', values: 1+0x40}
      - {series: 'kvforensics_engines{instance="standby"}', values: 0+0x40}
      - {series: 'kvforensics_recording{instance="standby"}', values: 0+0x40}
      - {series: 'kvforensics_writing{instance="bad"}', values: 0+0x40}
      - {series: 'kvforensics_writing{instance="good"}', values: 1+0x40}
      - {series: 'kvforensics_gaps_total{instance="bad"}', values: 0+0x32 1+0x7}
      - {series: 'kvforensics_gaps_total{instance="good"}', values: 4+0x32 0+0x7}
      - {series: 'kvforensics_requests_total{instance="bad", verdict="inconclusive"}', values: 0+20x40}
      - {series: 'kvforensics_requests_total{instance="bad", verdict="clean"}', values: 0+80x40}
      - {series: 'kvforensics_requests_total{instance="bad", verdict="no reads"}', values: 0+900x40}
      - {series: 'kvforensics_requests_total{instance="good", verdict="inconclusive"}', values: 0+5x40}
      - {series: 'kvforensics_requests_total{instance="good", verdict="clean"}', values: 0+95x40}
      - {series: 'kvforensics_requests_total{instance="idle", verdict="inconclusive"}', values: 0+0x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="KVForensicsKeyMismatch", instance="bad"}', value: 1}
          - {labels: '{alertname="KVForensicsSilentPeer", instance="bad"}', value: 1}
          - {labels: '{alertname="KVForensicsCollectorDown", instance="never-up"}', value: 1}
          - {labels: '{alertname="KVForensicsCollectorDown", instance="gone"}', value: 1}
          - {labels: '{alertname="KVForensicsCollectorLagging", instance="bad"}', value: 1}
          - {labels: '{alertname="KVForensicsNoEngine", instance="bad"}', value: 1}
          - {labels: '{alertname="KVForensicsNotWriting", instance="bad"}', value: 1}
          - {labels: '{alertname="KVForensicsGaps", instance="bad"}', value: 1}
          - {labels: '{alertname="KVForensicsLowCoverage", instance="bad"}', value: 1}

  - name: the guard's rules tell delivered from contained, also for counts from before the first scrape
    interval: 1m
    input_series:
      - {series: 'kvforensics_guard_findings_total{instance="good", output="contained"}', values: 0+1x40}
      - {series: 'kvforensics_guard_findings_total{instance="good", output="delivered"}', values: 0+0x40}
      - {series: 'kvforensics_guard_stopped_requests_total{instance="good", reason="wrong-read"}', values: 0+1x40}
      - {series: 'kvforensics_guard_unchecked_tokens_total{instance="good", reason="gap"}', values: 7+0x40}
      - {series: 'kvforensics_guard_missing{instance="good"}', values: 0+0x40}
      - {series: 'kvforensics_guard_findings_total{instance="bad", output="delivered"}', values: 0+0x32 1+0x7}
      - {series: 'kvforensics_guard_delivered_requests_total{instance="bad"}', values: 0+0x32 1+0x7}
      - {series: 'kvforensics_guard_stopped_requests_total{instance="bad", reason="gap"}', values: 0+1x40}
      - {series: 'kvforensics_guard_unchecked_tokens_total{instance="bad", reason="gap"}', values: 0+1x40}
      - {series: 'kvforensics_guard_missing{instance="bad"}', values: 1+0x40}
      - {series: 'kvforensics_guard_findings_total{instance="early", output="delivered"}', values: _x32 1+0x7}
      - {series: 'kvforensics_guard_delivered_requests_total{instance="unread"}', values: _x32 1+0x7}
      - {series: 'kvforensics_guard_unchecked_tokens_total{instance="restarted", reason="gap"}', values: 7+0x40}
      - {series: 'process_start_time_seconds{instance="restarted"}', values: 5+0x32 1200+0x7}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="KVGuardDelivered", instance="bad"}', value: 1}
          - {labels: '{alertname="KVGuardDelivered", instance="early"}', value: 1}
          - {labels: '{alertname="KVGuardDelivered", instance="unread"}', value: 1}
          - {labels: '{alertname="KVGuardUnchecked", instance="bad"}', value: 1}
          - {labels: '{alertname="KVGuardUnchecked", instance="restarted"}', value: 1}
          - {labels: '{alertname="KVGuardStopsUnverified", instance="bad"}', value: 1}
          - {labels: '{alertname="KVGuardMissing", instance="bad"}', value: 1}
