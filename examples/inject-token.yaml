# Adds a bearer token from a file to every request for one upstream, except on /public.
#
#   echo my-token > token.txt
#   sendling -c examples/inject-token.yaml
#   curl http://127.0.0.1:10000/
#
# The upstream is expected at 127.0.0.1:8080. Rewrite token.txt to rotate the token.
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}
static_resources:
  secrets:
  - name: api-token
    generic_secret:
      secret: {filename: token.txt} # Relative to the working directory.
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
              - match: {path_separated_prefix: /public}
                route: {cluster: api}
                typed_per_filter_config:
                  inject: # The filter's name.
                    "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                    disabled: true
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
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http_protocol_options: {}
        # As the cluster's filter, the injector gives the token to this upstream alone.
        http_filters:
        - name: inject
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.credential_injector.v3.CredentialInjector
            overwrite: true
            credential:
              name: generic
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.http.injected_credentials.generic.v3.Generic
                credential: {name: api-token}
                header_value_prefix: "Bearer "
        - name: codec
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec
