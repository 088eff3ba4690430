# Clients set HTTPS_PROXY=https://apps:PASSWORD@egress-gateway.sendling-egress.svc:3128
listen: 0.0.0.0:3128
tls: {cert: ../serving/tls.crt, key: ../serving/tls.key}
admin: 127.0.0.1:15000                   # for kubectl port-forward
# The replicas share one CA, so that a client trusts whichever it reaches.
intercept: {ca: {cert: ../intercept-ca/tls.crt, key: ../intercept-ca/tls.key}}

secrets:
  api-token: {file: ../credentials/api-token}
  apps-password: {file: ../credentials/apps-password}
callers:
  apps: {password: apps-password}
upstreams:
- host: api.example.com
  allow: [GET /v1/**]
  bearer: api-token
