# Serves one token, from a file beside this one, to the processes of uid 1000.
#
#   echo my-token > examples/token
#   sendling sds -c examples/sds.yaml
#   curl --unix-socket examples/http.sock -H 'Metadata-Flavor: Sendling' http://sds/v1/token/billing
#
# Put what `id -u` prints in the grant. Rewrite the token's file to rotate it.
listen: unix://sds.sock
http:
- listen: unix://http.sock
secrets:
  billing: {file: token}
grants:
- {to: {uid: 1000}, secrets: [billing]}
