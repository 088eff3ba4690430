# yaml-language-server: $schema=../docs/short-file.schema.json
#
# Gives a command read access to GitHub, with the token in $GITHUB_TOKEN.
#
#   sendling run -c examples/egress.yaml -- curl https://api.github.com/user
secrets:
  github: {env: GITHUB_TOKEN}
upstreams:
  - host: api.github.com
    allow: [GET /user, GET /repos/acme/**]
    bearer: github
  - host: github.com                       # git over HTTPS
    allow: [GET /acme/*/info/refs, POST /acme/*/git-upload-pack]
    basic: {user: x-access-token, password: github}
  - host: "*.githubusercontent.com"        # allowed, and passed through untouched
