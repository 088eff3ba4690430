# The gateway takes plain HTTP for api.example.com, and calls it over mutual TLS. It needs:
#   kubectl -n egress create secret generic api-client --from-file=tls.crt --from-file=tls.key --from-file=ca.crt
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata: {namespace: egress, name: api}
spec:
  hosts: [api.example.com]
  exportTo: [.]
  location: MESH_EXTERNAL
  resolution: DNS
  ports:
  - {name: http, number: 80, targetPort: 443, protocol: HTTP}
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {namespace: egress, name: api}
spec:
  hosts: [api.example.com]
  gateways: [gateway]
  http:
  - route:
    - destination: {host: api.example.com, port: {number: 80}}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {namespace: egress, name: api}
spec:
  host: api.example.com
  exportTo: [.]
  trafficPolicy:
    tls:
      mode: MUTUAL
      # The client certificate is kubernetes://api-client. So is the CA, unless separate-ca.yaml replaces it.
      credentialName: api-client
      # Keep both: token.yaml replaces the options by which Istio would otherwise derive them.
      sni: api.example.com
      subjectAltNames: [api.example.com]
