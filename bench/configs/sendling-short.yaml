# The README's file, with ports, and a host that is on this machine.
listen: 127.0.0.1:{{.Port}}
admin: 127.0.0.1:{{.AdminPort}}
intercept: {write_ca: "ca-{{.Port}}.pem"}
secrets:
  github: {env: BENCH_TOKEN}
upstreams:
  - host: localhost
    allow: [GET /user, GET /repos/acme/**]
    bearer: github
