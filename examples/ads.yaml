# Takes all listeners and clusters from a control plane on 127.0.0.1:18000, over one gRPC stream.
node: {id: gateway-1, cluster: gateway}
admin:
  address: {socket_address: {address: 127.0.0.1, port_value: 9901}}

dynamic_resources:
  ads_config:
    api_type: GRPC # or DELTA_GRPC
    grpc_services: [envoy_grpc: {cluster_name: control-plane}]
  cds_config: {ads: {}}
  lds_config: {ads: {}}

static_resources:
  clusters:
  - name: control-plane
    load_assignment:
      cluster_name: control-plane
      endpoints: [lb_endpoints: [endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 18000}}}]]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            # Notices a control plane that has gone without closing the connection.
            connection_keepalive: {interval: 30s, timeout: 5s}
