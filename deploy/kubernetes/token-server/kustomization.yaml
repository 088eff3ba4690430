# Hands tokens to the service accounts that may have them. It needs two Secrets:
#   kubectl -n sendling-tokens create secret tls serving --cert tls.crt --key tls.key   # for token-server.sendling-tokens.svc
#   kubectl -n sendling-tokens create secret generic credentials --from-file=api-token
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sendling-tokens
images:
- {name: sendling, newName: registry.example.com/sendling, newTag: v0.0.0}   # yours: see docs/reference/install.md
resources: [namespace.yaml, rbac.yaml, workload.yaml, network.yaml]
# The ConfigMap's name follows its content, so a change rolls out Pod by Pod, and a bad one stops at the first.
configMapGenerator:
- {name: token-server, files: [sds.yaml]}
