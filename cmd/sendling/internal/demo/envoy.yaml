node: {id: demo, cluster: demo}
admin:
  address: {socket_address: {address: 127.0.0.1, port_value: 0}}

static_resources:
  listeners:
  - name: gateway
    address: {socket_address: {address: 127.0.0.1, port_value: 0}}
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
              - {match: {prefix: /orders}, route: {cluster: orders}}
              - {match: {prefix: /billing}, route: {cluster: billing}}
          http_filters:
          - name: jwt
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
              providers:
                idp:
                  issuer: demo-idp
                  audiences: [gateway]
                  remote_jwks:
                    http_uri: {uri: "http://127.0.0.1:{{.IdentityPort}}/keys", cluster: idp, timeout: 5s}
                  claim_to_headers: [{header_name: x-caller, claim_name: sub}]
                  jwt_cache_config: {}
              rules:
              - {match: {prefix: /}, requires: {provider_name: idp}}
          - name: router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
  - name: orders
    load_assignment:
      cluster_name: orders
      endpoints: [lb_endpoints: [endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: {{.OrdersPort}}}}}]]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http_protocol_options: {}}
        http_filters:
        - name: token
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.credential_injector.v3.CredentialInjector
            overwrite: true
            credential:
              name: generic
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.http.injected_credentials.generic.v3.Generic
                header_value_prefix: "Bearer "
                credential:
                  name: orders-token
                  sds_config: &sds
                    api_config_source:
                      api_type: GRPC
                      grpc_services: [envoy_grpc: {cluster_name: sds}]
        - &codec
          name: codec
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec

  - name: billing
    load_assignment:
      cluster_name: billing
      endpoints: [lb_endpoints: [endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: {{.BillingPort}}}}}]]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http2_protocol_options: {}}
        http_filters:
        - name: token
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.credential_injector.v3.CredentialInjector
            overwrite: true
            credential:
              name: generic
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.http.injected_credentials.generic.v3.Generic
                header_value_prefix: "Bearer "
                credential: {name: billing-token, sds_config: *sds}
        - *codec
    transport_socket:
      name: tls
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        sni: billing.internal
        common_tls_context:
          tls_certificate_sds_secret_configs: [{name: gateway-certificate, sds_config: *sds}]
          combined_validation_context:
            validation_context_sds_secret_config: {name: billing-ca, sds_config: *sds}
            default_validation_context:
              match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: billing.internal}}]

  - name: idp
    load_assignment:
      cluster_name: idp
      endpoints: [lb_endpoints: [endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: {{.IdentityPort}}}}}]]

  - name: sds
    load_assignment:
      cluster_name: sds
      endpoints: [lb_endpoints: [endpoint: {address: {pipe: {path: {{printf "%q" .SDSSocket}}}}}]]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http2_protocol_options: {}}
