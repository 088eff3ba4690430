listen: 0.0.0.0:8234
tls:
  certificate: {certificate: {cert: {file: ../serving/tls.crt}, key: {file: ../serving/tls.key}}}
admin: 0.0.0.0:15020                     # /ready and /metrics; nothing here changes anything
kubernetes: {audiences: [sendling-sds]}

secrets:
  # Name any further Secret in rbac.yaml too.
  api-token: {kubernetes_secret: {name: credentials, key: api-token}}
grants:
- {to: {service_account: sendling-example/app}, secrets: [api-token]}
