http:
  routers:
    all:
      rule: PathPrefix(`/`)
      middlewares: [token]
      service: backend
      {{- if .ALPN}}
      tls: {}
      {{- end}}
  middlewares:
    token: {headers: {customRequestHeaders: {Authorization: "Bearer {{.Backends.Token}}"}}}
  services:
    backend: {loadBalancer: {servers: [url: "http://127.0.0.1:{{.BackendPort}}"]}}
tls:
  stores:
    default: {defaultCertificate: {certFile: server.pem, keyFile: server.pem}}
