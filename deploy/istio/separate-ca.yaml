# The upstream of api.yaml keeps its client certificate from kubernetes://api-client, and takes its CA from a ConfigMap:
#   kubectl -n egress create configmap api-ca --from-file=ca.crt
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: {namespace: egress, name: api-ca}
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
        # istiod merges this into the socket of the same name, which with ambient on is one of the
        # cluster's transport_socket_matches. Under any other name it would drop the patch in silence.
        transport_socket:
          name: envoy.transport_sockets.tls
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
            common_tls_context:
              # A merge appends to lists, so naming the certificate here would give the cluster two.
              # It overwrites this name, and leaves the rule's subjectAltNames beside it in force.
              combined_validation_context:
                validation_context_sds_secret_config:
                  name: configmap://egress/api-ca
                  sds_config: {ads: {}, resource_api_version: V3}
