{{template "admin" .}}
node: {id: bench, cluster: bench}
dynamic_resources:
  ads_config:
    api_type: {{if .Delta}}DELTA_GRPC{{else}}GRPC{{end}}
    grpc_services: [envoy_grpc: {cluster_name: plane}]
  cds_config: {ads: {}, initial_fetch_timeout: 0s}
static_resources:
  listeners:
  - name: gateway
    address: {socket_address: {address: 127.0.0.1, port_value: {{.Port}}}}
    filter_chains:
    - filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: gateway
          rds: {route_config_name: routes, config_source: {ads: {}, initial_fetch_timeout: 0s}}
          http_filters:
          - name: router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: plane
    http2_protocol_options: {}
    load_assignment:
      cluster_name: plane
      endpoints: [lb_endpoints: [endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: {{.PeerPort}}}}}]]
