# Terminates HBONE tunnels for one upstream. A client needs a certificate of the trust domain
# example.org, and a JWT on each CONNECT. examples/hbone.yaml is such a client.
#
#   sendling -c examples/hbone-server.yaml
#
# The upstream is expected at 127.0.0.1:8080. The working directory holds server.pem (a
# certificate with its key), ca.pem and the issuer's keys.json.
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9902}
static_resources:
  listeners:
  - name: hbone
    address:
      socket_address: {address: 127.0.0.1, port_value: 15008}
    filter_chains:
    - transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          require_client_certificate: true
          common_tls_context:
            alpn_protocols: [h2]
            tls_params: {tls_minimum_protocol_version: TLSv1_3}
            tls_certificates:
            - certificate_chain: {filename: server.pem}
              private_key: {filename: server.pem}
            validation_context:
              trusted_ca: {filename: ca.pem}
              match_typed_subject_alt_names:
              - san_type: URI
                matcher: {prefix: spiffe://example.org/}
      filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: hbone
          codec_type: HTTP2
          # Without this, a tunnel ends after five quiet minutes.
          stream_idle_timeout: 0s
          upgrade_configs:
          - upgrade_type: CONNECT
          route_config:
            virtual_hosts:
            - name: api
              domains: ["127.0.0.1:8080"]
              routes:
              - match: {connect_matcher: {}}
                route:
                  cluster: api
                  upgrade_configs:
                  - {upgrade_type: CONNECT, connect_config: {}}
          http_filters:
          - name: jwt
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
              providers:
                idp:
                  issuer: https://idp.example.org
                  local_jwks: {filename: keys.json}
              rules:
              # A CONNECT has no path, so in Envoy a rule with a prefix would not cover it.
              - match: {connect_matcher: {}}
                requires: {provider_name: idp}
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
              socket_address: {address: 127.0.0.1, port_value: 8080}
