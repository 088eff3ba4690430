# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
- name: rotation, outages that pass and restarts raise nothing
  interval: 1m
  input_series:
  # Four-minute tokens that are renewed at half their life, in two replicas that are out of step.
  - series: envoy_source_expiry_timestamp_seconds{job="a", instance="1", sendling_source="short"}
    values: 240 240 360 360 480 480 600 600 720 720 840 840 960 960 1080 1080 1200 1200 1320 1320 1440
  - series: envoy_source_expiry_timestamp_seconds{job="a", instance="2", sendling_source="short"}
    values: 180 300 300 420 420 540 540 660 660 780 780 900 900 1020 1020 1140 1140 1260 1260 1380 1380
  # A ten-minute token that the kubelet renews at four fifths.
  - series: envoy_source_expiry_timestamp_seconds{job="a", instance="1", sendling_source="projected"}
    values: 600x8 1080x7 1560x3
  # A day's certificate that gives way to shorter ones.
  - series: envoy_sds_expiry_timestamp_seconds{job="a", instance="1", envoy_xds_resource_name="default"}
    values: 86400x4 3900x15
  - {series: 'envoy_source_expiry_timestamp_seconds{job="a", instance="1", sendling_source="endless"}', values: 0x20}
  - {series: 'envoy_source_expiry_timestamp_seconds{job="a", instance="1", sendling_source="x.first_of.sources[0]"}', values: 60x20}
  - {series: 'envoy_source_valid{job="a", instance="1", sendling_source="x.first_of.sources[0]"}', values: 0x20}
  - {series: 'envoy_source_valid{job="a", instance="1", sendling_source="short"}', values: 0 1x19}
  - {series: 'envoy_server_key_sets_stale{job="a"}', values: 0 1x9 0x9}
  - {series: 'envoy_token_server_key_sets_stale{job="b"}', values: 0 1x9 0x9}
  - {series: 'envoy_server_secrets_missing{job="a"}', values: 1 0x19}
  - {series: 'envoy_control_plane_connected_state{job="a"}', values: 1 0x3 1x15}
  - {series: 'envoy_control_plane_locked_out{job="a"}', values: 0 1x3 0x15}
  - {series: 'envoy_token_server_config_stale{job="a"}', values: 0 1x3 0x15}
  - {series: 'envoy_token_server_audit_failures{job="a"}', values: 0x20}
  promql_expr_test:
  - expr: count_over_time(ALERTS{alertstate="firing"}[20m]) or count_over_time(ALERTS{alertname="SendlingSecretNearExpiry"}[20m])
    eval_time: 20m
    exp_samples: []

- name: a secret that is not renewed alerts in its last tenth, although the Pod was replaced
  interval: 1m
  input_series:
  - {series: 'envoy_source_expiry_timestamp_seconds{job="a", instance="old", sendling_source="api"}', values: 3600x40 stale}
  - {series: 'envoy_source_expiry_timestamp_seconds{job="a", instance="new", sendling_source="api"}', values: _x45 3600x20 9000x5}
  - {series: 'envoy_sds_expiry_timestamp_seconds{job="b", instance="1", envoy_xds_resource_name="default"}', values: 3600x65 9000x5}
  alert_rule_test:
  - {alertname: SendlingSecretNearExpiry, eval_time: 54m, exp_alerts: []}
  - alertname: SendlingSecretNearExpiry
    eval_time: 56m
    exp_alerts: &unrenewed
    - exp_labels: {job: a, secret: api, severity: critical}
      exp_annotations: {summary: "Secret api has not been renewed, and is about to expire or has"}
    - exp_labels: {job: b, secret: default, severity: critical}
      exp_annotations: {summary: "Secret default has not been renewed, and is about to expire or has"}
  - {alertname: SendlingSecretNearExpiry, eval_time: 64m, exp_alerts: *unrenewed}
  - {alertname: SendlingSecretNearExpiry, eval_time: 67m, exp_alerts: []}

- name: each lasting fault alerts
  interval: 1m
  input_series:
  - {series: 'envoy_source_expiry_timestamp_seconds{job="a", sendling_source="api"}', values: _x10 60x10}
  - {series: 'envoy_source_valid{job="a", sendling_source="api"}', values: 1 0x19}
  - {series: 'envoy_server_secrets_missing{job="a"}', values: 0 1x19}
  - {series: 'envoy_server_key_sets_stale{job="a"}', values: 0 1x19}
  - {series: 'envoy_token_server_key_sets_stale{job="b"}', values: 0 1x19}
  - {series: 'envoy_control_plane_connected_state{job="a"}', values: 1 0x19}
  - {series: 'envoy_control_plane_locked_out{job="a"}', values: 0 1x19}
  - {series: 'envoy_token_server_config_stale{job="a"}', values: 0 1x19}
  - {series: 'envoy_token_server_audit_failures{job="a"}', values: 0x15 3x4}
  promql_expr_test:
  - expr: count by (alertname) (ALERTS{alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="SendlingSecretNearExpiry"}', value: 1}
    - {labels: '{alertname="SendlingSecretMissing"}', value: 2}
    - {labels: '{alertname="SendlingKeysStale"}', value: 2}
    - {labels: '{alertname="SendlingControlPlaneLost"}', value: 1}
    - {labels: '{alertname="SendlingControlPlaneLockedOut"}', value: 1}
    - {labels: '{alertname="SendlingTokenServerConfigRefused"}', value: 1}
    - {labels: '{alertname="SendlingAuditLinesLost"}', value: 1}
