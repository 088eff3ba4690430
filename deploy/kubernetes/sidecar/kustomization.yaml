# An application whose sidecar gets a token from ../token-server. It needs the CA of that server's certificate:
#   kubectl -n sendling-example create configmap token-server-ca --from-file=ca.crt
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sendling-example
images:
- {name: sendling, newName: registry.example.com/sendling, newTag: v0.0.0}   # yours: see docs/reference/install.md
resources: [namespace.yaml, workload.yaml]
# The ConfigMap's name follows its content, so a change rolls out Pod by Pod, and a bad one stops at the first.
configMapGenerator:
- {name: sendling, files: [egress.yaml]}
