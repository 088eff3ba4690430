apiVersion: v1
kind: Service
metadata: {name: egress-gateway}
spec:
  selector: {app.kubernetes.io/name: egress-gateway}
  ports:
  - {name: proxy, port: 3128, targetPort: proxy}
---
# The kubelet's probes come from the node, which needs no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: egress-gateway}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: egress-gateway}}
  policyTypes: [Ingress]
  ingress:
  - from: [{namespaceSelector: {matchLabels: {sendling/egress-gateway: client}}}]
    ports: [{port: proxy}]
  - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
    ports: [{port: metrics}]
