{{template "admin" .}}
static_resources:
  listeners:
  - name: hbone
    address: {socket_address: {address: 127.0.0.1, port_value: {{.Port}}}}
    filter_chains:
    - transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          require_client_certificate: true
          common_tls_context:
            alpn_protocols: [h2]
            tls_params: {tls_minimum_protocol_version: TLSv1_3}
            tls_certificates: [{certificate_chain: {filename: server.pem}, private_key: {filename: server.pem}}]
            validation_context:
              trusted_ca: {filename: ca.pem}
              match_typed_subject_alt_names: [{san_type: URI, matcher: {prefix: "spiffe://bench.test/"}}]
      filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: hbone
          codec_type: HTTP2
          upgrade_configs: [upgrade_type: CONNECT]
          route_config:
            virtual_hosts:
            - name: backend
              domains: ["127.0.0.1:{{.BackendPort}}"]
              routes:
              - match: {connect_matcher: {}}
                route: {cluster: backend, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}
          http_filters:
          - name: router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  {{template "backend-cluster" .}}
