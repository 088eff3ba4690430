listen: unix://sds.sock
secrets:
  orders-token: {file: orders-token}
  billing-token: {file: billing-token}
  gateway-certificate: {certificate: {cert: {file: gateway.pem}}}
  billing-ca: {ca_bundle: {file: billing-ca.pem}}
grants:
- to: {uid: {{.}}}
  secrets: ["*-token", gateway-certificate, billing-ca]
