listen: 127.0.0.1:{{.Port}}
admin: 127.0.0.1:{{.AdminPort}}
audit: "off"
intercept: {ca: {cert: ca.pem, key: ca.key}}
secrets:
  token: {env: BENCH_TOKEN}
upstreams:
  - host: 127.0.0.1:{{.Backends.TLS}}
    ca: ca.pem
    bearer: token
    allow_echo: {{.AllowEcho}}
