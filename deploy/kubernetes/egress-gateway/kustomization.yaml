# A forward proxy that the cluster's workloads share. It needs three Secrets:
#   kubectl -n sendling-egress create secret tls serving --cert tls.crt --key tls.key      # for egress-gateway.sendling-egress.svc
#   kubectl -n sendling-egress create secret tls intercept-ca --cert ca.crt --key ca.key   # see docs/egress.md
#   kubectl -n sendling-egress create secret generic credentials --from-file=api-token --from-file=apps-password
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sendling-egress
images:
- {name: sendling, newName: registry.example.com/sendling, newTag: v0.0.0}   # yours: see docs/reference/install.md
resources: [namespace.yaml, workload.yaml, network.yaml]
# The ConfigMap's name follows its content, so a change rolls out Pod by Pod, and a bad one stops at the first.
configMapGenerator:
- {name: egress-gateway, files: [egress.yaml]}
