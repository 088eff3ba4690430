# Takes plain HTTP, and reaches an upstream through an HBONE tunnel that carries a bearer token.
#
#   sendling -c examples/hbone.yaml
#   curl http://127.0.0.1:10000/
#
# The peer is expected at 127.0.0.1:15008, as examples/hbone-server.yaml has it, and the upstream
# behind it at 127.0.0.1:8080. The working directory holds client.pem (a certificate with its
# key), ca.pem and token.txt.
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}
static_resources:
  secrets:
  - name: workload
    tls_certificate:
      certificate_chain: {filename: client.pem}
      private_key: {filename: client.pem}
  - name: peer-ca
    validation_context:
      trusted_ca: {filename: ca.pem}
  - name: peer-token
    generic_secret:
      secret: {filename: token.txt}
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
                route: {cluster: api}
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
              socket_address: {address: 127.0.0.1, port_value: 8080}
    transport_socket:
      name: hbone
      typed_config:
        "@type": type.googleapis.com/sendling.hbone.v1.Upstream
        peer_address: 127.0.0.1:15008
        peer_identities: [spiffe://example.org/ns/shop/sa/api]
        certificate: {name: workload}
        ca_bundle: {name: peer-ca}
        bearer_token: {name: peer-token}
