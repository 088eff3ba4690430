apiVersion: v1
kind: Service
metadata: {name: token-server}
spec:
  selector: {app.kubernetes.io/name: token-server}
  ports:
  - {name: sds, port: 8234, targetPort: sds}
---
# The kubelet's probes come from the node, which needs no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: token-server}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: token-server}}
  policyTypes: [Ingress]
  ingress:
  - from: [{namespaceSelector: {matchLabels: {sendling/token-server: client}}}]
    ports: [{port: sds}]
  - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
    ports: [{port: metrics}]
