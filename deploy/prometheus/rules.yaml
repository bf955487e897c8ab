# Alert rules for collectors started with --metrics. docs/monitoring.md says what to do about each.
groups:
  - name: kvforensics
    rules:
      # By age, not by increase: so a finding from before the first scrape fires too, the alert outlives a collector
      # that restarts or is drained, and no two clocks are compared. It ends 30 to 60 minutes after the last finding.
      - alert: KVCacheLeak
        expr: min_over_time(kvforensics_last_finding_age_seconds{kind="foreign-read"}[30m]) < 1800
        labels: {severity: critical}
        annotations:
          summary: "A request on {{ $labels.instance }} read another request's KV ({{ $labels.cause }})"
          description: Take the engine out of service and keep its capture. The collector's log names both requests.
      - alert: KVCacheCorruptRead
        expr: min_over_time(kvforensics_last_finding_age_seconds{kind!="foreign-read"}[30m]) < 1800
        labels: {severity: critical}
        annotations:
          summary: "A request on {{ $labels.instance }} read wrong KV ({{ $labels.kind }}, {{ $labels.cause }})"
          description: Take the engine out of service and keep its capture. The collector's log names the request.

      # Under --guard. A counter is also compared with nothing, as `increase` misses what came before the first scrape:
      # a restarted collector is told at once what went unchecked while it was gone.
      - alert: KVGuardDelivered
        expr: >-
          sum without (output) (
            increase(kvforensics_guard_findings_total{output="delivered"}[30m]) > 0
            or (kvforensics_guard_findings_total{output="delivered"} > 0 unless kvforensics_guard_findings_total offset 30m)
          )
          or increase(kvforensics_guard_delivered_requests_total[30m]) > 0
          or (kvforensics_guard_delivered_requests_total > 0 unless kvforensics_guard_delivered_requests_total offset 30m)
        labels: {severity: critical}
        annotations:
          summary: "Output from wrong KV on {{ $labels.instance }} may have reached a client in spite of the guard"
          description: Run `kvforensics tenants` on the capture to see who must be notified.
      - alert: KVGuardUnchecked
        expr: >-
          increase(kvforensics_guard_unchecked_tokens_total[10m]) > 0
          or (kvforensics_guard_unchecked_tokens_total > 0 unless kvforensics_guard_unchecked_tokens_total offset 10m)
          or (kvforensics_guard_unchecked_tokens_total > 0 and ignoring (reason) changes(process_start_time_seconds[10m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "The guard on {{ $labels.instance }} let tokens through unchecked ({{ $labels.reason }})"
          description: The capture says which. Give the collector a whole core, or raise --guard-wait.
      - alert: KVGuardStopsUnverified
        expr: increase(kvforensics_guard_stopped_requests_total{reason!~"wrong-read|changed-kv"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "--guard strict on {{ $labels.instance }} aborts requests that it cannot verify ({{ $labels.reason }})"
          description: Nothing is known against them. The collector's log says why they could not be verified.
      - alert: KVGuardMissing
        expr: kvforensics_guard_missing == 1
        labels: {severity: warning}
        annotations:
          summary: "An engine on {{ $labels.instance }} was started with --guard and is not guarded"
          description: The collector's log says why, in a warning of kind "unguarded".

      - alert: KVForensicsKeyMismatch
        expr: kvforensics_peer_key_mismatch == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} and {{ $labels.peer }} have different keys"
          description: Give both collectors the same --key-file, and restart the one that changes.
      - alert: KVForensicsSilentPeer
        expr: kvforensics_peer_silent == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not hear from {{ $labels.peer }}"
          description: Reads of the KV that it sends are unverified. Check its collector, and the network between them.

      - alert: KVForensicsCollectorDown
        expr: >-
          up{job=~".*kvforensics.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(kvforensics_recording[1d]))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The collector on {{ $labels.instance }} does not answer"
          description: Its engine may be serving unrecorded. Its log has any finding that came after the last scrape.
      - alert: KVForensicsCollectorLagging
        expr: kvforensics_lag_seconds > 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The collector on {{ $labels.instance }} is behind its engine"
          description: Alerts come late, and events are dropped once its buffer is full. Give it a whole core.
      - alert: KVForensicsNoEngine
        expr: kvforensics_engines == 0 and kvforensics_recording == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "No engine reports to the collector on {{ $labels.instance }}"
          description: Check that the engine runs under `kvforensics capture`, as the same user and with the same --socket-dir.
      - alert: KVForensicsNotWriting
        expr: kvforensics_writing == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The collector on {{ $labels.instance }} cannot write its capture"
          description: It still checks and alerts, but keeps no evidence. Free some disk, or lower --keep.
      # `increase` misses a gap from before the first scrape, or one that a restarted collector counts again. An engine
      # that cannot be recorded reports one gap and nothing else, so the last clause holds for as long as it runs so.
      - alert: KVForensicsGaps
        expr: >-
          increase(kvforensics_gaps_total[10m]) > 0
          or (kvforensics_gaps_total > 0 unless kvforensics_gaps_total offset 10m)
          or (kvforensics_gaps_total > 0 and changes(process_start_time_seconds[10m]) > 0)
          or (kvforensics_gaps_total > 0 and kvforensics_engines == 0 and kvforensics_recording == 1)
        labels: {severity: warning}
        annotations:
          summary: "Something went unrecorded on {{ $labels.instance }}"
          description: The collector's log says what, in a warning of kind "gap".
      - alert: KVForensicsLowCoverage
        expr: >-
          sum without (verdict) (increase(kvforensics_requests_total{verdict="inconclusive"}[10m]))
          / sum without (verdict) (increase(kvforensics_requests_total{verdict!="no reads"}[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the requests on {{ $labels.instance }} cannot be verified"
          description: A leak among them may be missed. Run `kvforensics analyze` on the capture to see why.
