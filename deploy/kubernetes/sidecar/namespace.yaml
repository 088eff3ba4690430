apiVersion: v1
kind: Namespace
metadata:
  name: sendling-example
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
    sendling/token-server: client   # for its NetworkPolicy
