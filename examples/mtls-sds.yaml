# Takes plain HTTP, and calls an upstream over mTLS. The client certificate and the CA
# bundle are two secrets from an SDS server, and each rotates by itself.
#
#   sendling -c examples/mtls-sds.yaml
#   curl http://127.0.0.1:10000/
#
# The SDS server is expected at 127.0.0.1:8234, with the secrets client-certificate and
# upstream-ca. The upstream is expected at 127.0.0.1:8443, with a certificate for api.example.com.
node: {id: gateway-1, cluster: gateway}
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}
static_resources:
  listeners:
  - name: gateway
    address:
      socket_address: {address: 127.0.0.1, port_value: 10000}
    filter_chains:
    - filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: gateway
          route_config:
            virtual_hosts:
            - name: all
              domains: ["*"]
              routes:
              - match: {prefix: /}
                route: {cluster: api, host_rewrite_literal: api.example.com}
          http_filters:
          - name: router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: api
    load_assignment:
      cluster_name: api
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: 127.0.0.1, port_value: 8443}
    transport_socket:
      name: tls
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        sni: api.example.com
        common_tls_context:
          tls_certificate_sds_secret_configs:
          - name: client-certificate
            sds_config: &sds
              api_config_source:
                api_type: GRPC
                grpc_services:
                - envoy_grpc: {cluster_name: sds}
          combined_validation_context:
            # A CA alone checks no name, even with sni set.
            default_validation_context:
              match_typed_subject_alt_names:
              - san_type: DNS
                matcher: {exact: api.example.com}
            validation_context_sds_secret_config:
              name: upstream-ca
              sds_config: *sds
  - name: sds
    load_assignment:
      cluster_name: sds
      endpoints:
      - lb_endpoints:
        - endpoint:
            address: # For a Unix socket, write pipe: {path: /run/sds.sock}.
              socket_address: {address: 127.0.0.1, port_value: 8234}
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options: {}
