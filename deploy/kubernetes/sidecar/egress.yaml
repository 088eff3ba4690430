listen: 127.0.0.1:3128
# There is no admin port, since the application shares loopback.
secrets:
  api-token:
    sds:
      address: token-server.sendling-tokens.svc:8234
      token: {file: ../identity/token}
      connection: {ca: {file: ../token-server-ca/ca.crt}}
upstreams:
- host: api.example.com
  allow: [GET /v1/**]
  bearer: api-token
  local_port: 127.0.0.1:8081             # the application needs no proxy settings, and no CA
