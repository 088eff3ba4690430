{{template "admin" .}}
static_resources:
  secrets:
  - name: token
    generic_secret: {secret: {inline_string: "Bearer {{.Backends.Token}}"}}
  listeners:
  - name: gateway
    address: {socket_address: {address: 127.0.0.1, port_value: {{.Port}}}}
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
              routes: [{match: {prefix: /}, route: {cluster: backend{{if .Endless}}, timeout: 0s{{end}}}}]
          http_filters:
          {{- if .JWT}}
          - name: jwt
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
              providers:
                issuer: {issuer: "https://issuer.test", audiences: [bench], local_jwks: {filename: issuer.json}}
              rules: [{match: {prefix: /}, requires: {provider_name: issuer}}]
          {{- end}}
          - name: token
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.credential_injector.v3.CredentialInjector
              overwrite: true
              credential:
                name: generic
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.http.injected_credentials.generic.v3.Generic
                  credential: {name: token}
          - name: router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
      {{- if .ALPN}}
      transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          common_tls_context:
            alpn_protocols: [{{.ALPN}}]
            tls_certificates: [{certificate_chain: {filename: server.pem}, private_key: {filename: server.pem}}]
      {{- end}}
  clusters:
  {{template "backend-cluster" .}}
    {{- if .HTTP2Upstream}}
    http2_protocol_options: {}
    {{- end}}
