# A gateway that admits requests with a JWT from https://idp.example.com, apart from /healthz.
# It removes the token, and tells the upstream the subject in x-user.
#
#   sendling -c examples/jwt.yaml
#   curl -H "Authorization: Bearer $TOKEN" http://127.0.0.1:10000/
#
# It expects the upstream on port 8080, and the issuer's keys at http://127.0.0.1:9000/jwks.json.

admin:
  address: {socket_address: {address: 127.0.0.1, port_value: 9901}}

bootstrap_extensions:
- name: credentials
  typed_config:
    "@type": type.googleapis.com/sendling.bootstrap.v1.Credentials
    # How long keys outlive an outage of the issuer. This extension is Sendling's own: remove it for Envoy.
    key_staleness_limit: 21600s

static_resources:
  listeners:
  - name: gateway
    address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
    filter_chains:
    - filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: gateway
          access_log:
          - name: stdout
            typed_config: {"@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog}
          # Rules then match the path that the upstream will see.
          normalize_path: true
          merge_slashes: true
          route_config:
            virtual_hosts:
            - {name: all, domains: ["*"], routes: [{match: {prefix: /}, route: {cluster: api}}]}
          http_filters:
          - name: jwt
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
              providers:
                idp:
                  issuer: https://idp.example.com
                  audiences: [api]
                  remote_jwks:
                    http_uri: {uri: "http://127.0.0.1:9000/jwks.json", cluster: idp, timeout: 5s}
                  claim_to_headers: [{header_name: x-user, claim_name: sub}]
                  jwt_cache_config: {jwt_cache_size: 10000}
              rules:
              - match: {path: /healthz}
              - match: {prefix: /}
                requires: {provider_name: idp}
          - name: router
            typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
  clusters:
  - name: api
    load_assignment:
      cluster_name: api
      endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8080}}}}]}]
  # Beyond loopback, give this cluster a TLS context with a trusted_ca and a SAN matcher.
  - name: idp
    load_assignment:
      cluster_name: idp
      endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9000}}}}]}]
