# Requests to the upstream of api.yaml, and to no other, get a bearer token from `sendling sds`. It needs:
#   kubectl -n egress create secret generic api-token --from-file=token
#   kubectl -n egress patch deployment gateway --patch-file token-server.patch.yaml
apiVersion: v1
kind: ConfigMap
metadata: {namespace: egress, name: token-server}
data:
  sds.yaml: |
    listen: unix:///run/sendling/sds.sock
    secrets:
      api-token: {file: /run/sendling-token/token}   # or any other source: see docs/reference/sources.md
    grants:
    - {to: {uid: 1337}, secrets: [api-token]}
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: {namespace: egress, name: api-token}
spec:
  workloadSelector: {labels: {app: gateway}}
  configPatches:
  - applyTo: CLUSTER
    match:
      context: GATEWAY
      cluster: {service: api.example.com}
    patch:
      operation: MERGE
      value:
        # This replaces the cluster's own options whole. Repeat here what a DestinationRule sets
        # among them, such as HTTP/2 or an idle timeout.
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
                  name: token
                  typed_config:
                    # istiod does not know Sendling's types, and passes this one on as it stands.
                    "@type": type.googleapis.com/udpa.type.v1.TypedStruct
                    type_url: type.googleapis.com/sendling.injector.v1.Credential
                    value:
                      secret:
                        name: api-token
                        sds_config:
                          resource_api_version: V3
                          api_config_source:
                            api_type: GRPC
                            transport_api_version: V3
                            # A cluster would have to be in the bootstrap.
                            grpc_services:
                            - google_grpc: {target_uri: "unix:///run/sendling/sds.sock", stat_prefix: token_server}
            - name: codec
              typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
