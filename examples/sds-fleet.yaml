# Serves an OAuth2 token over the network: to workloads by their SPIFFE IDs, and to CI jobs by their JWTs.
# Replicas can run side by side.
listen: 0.0.0.0:8234
tls:
  certificate: {certificate: {cert: {file: tls.crt}, key: {file: tls.key}}}
  client_ca: {file: clients.pem}
admin: 127.0.0.1:9902

secrets:
  billing:
    oauth2:
      url: https://login.example.com/oauth2/token
      client: {id: gateway, secret: {file: client-secret}}
      scopes: [billing.read]
  billing-ca: {ca_bundle: {file: billing-ca.pem}}

jwt_providers:
  ci: {issuer: "https://ci.example.com", audiences: [sendling-sds]}

grants:
- to: {spiffe: "spiffe://prod/ns/pay/sa/*"}
  secrets: ["billing*"]
- to: {jwt: {provider: ci, claims: {repository: pay/api, ref: refs/heads/main}}}
  secrets: [billing]
