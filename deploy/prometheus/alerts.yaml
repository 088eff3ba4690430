# Alerts for the proxy and the token server. docs/reference/deploy.md says what each one means.
groups:
- name: sendling-secrets
  rules:
  # When each secret ends, in the replica where it ends first. A fallback within first_of is judged by the whole.
  - record: secret:sendling_expiry:timestamp
    expr: |
      min by (job, namespace, secret) (
        label_replace(envoy_source_expiry_timestamp_seconds{sendling_source!~".*[.]first_of[.].*"} > 0, "secret", "$1", "sendling_source", "(.*)")
        or label_replace(envoy_sds_expiry_timestamp_seconds > 0, "secret", "$1", "envoy_xds_resource_name", "(.*)")
      )
  # When that expiry was first seen. This must come before the next rule, whose previous result it reads.
  - record: secret:sendling_first_seen:timestamp
    expr: |
      (
        last_over_time(secret:sendling_first_seen:timestamp[1h])
        and secret:sendling_expiry:timestamp == last_over_time(secret:sendling_previous_expiry:timestamp[1h])
      )
      or secret:sendling_expiry:timestamp * 0 + time()
  - record: secret:sendling_previous_expiry:timestamp
    expr: secret:sendling_expiry:timestamp

  # No fixed time suits both a five-minute token and a yearly certificate, but whatever renews them does so before the last tenth.
  - alert: SendlingSecretNearExpiry
    expr: |
      secret:sendling_expiry:timestamp - time()
        < clamp((secret:sendling_expiry:timestamp - secret:sendling_first_seen:timestamp) / 10, 0, 14 * 86400)
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: "Secret {{ $labels.secret }} has not been renewed, and is about to expire or has"
  - alert: SendlingSecretMissing
    expr: envoy_source_valid{sendling_source!~".*[.]first_of[.].*"} == 0 or envoy_server_secrets_missing > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: 'A secret has no value: {{ or $labels.sendling_source "the log says which" }}'

- name: sendling-keys
  rules:
  - alert: SendlingKeysStale
    expr: envoy_server_key_sets_stale > 0 or envoy_token_server_key_sets_stale > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "The keys that verify JWTs cannot be fetched; the log says which, and why"

- name: sendling-control-plane
  rules:
  - alert: SendlingControlPlaneLost
    expr: envoy_control_plane_connected_state == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "No connection to the control plane or the token server; the last configuration serves"
  - alert: SendlingControlPlaneLockedOut
    expr: envoy_control_plane_locked_out > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "The control plane refuses the proxy's credential; /control_plane says which"

- name: sendling-token-server
  rules:
  - alert: SendlingTokenServerConfigRefused
    expr: envoy_token_server_config_stale > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "The token server refused its changed file, so the old grants still apply"
  - alert: SendlingAuditLinesLost
    expr: increase(envoy_token_server_audit_failures[10m]) > 0
    labels: {severity: warning}
    annotations:
      summary: "The token server could not write audit lines"
