{{template "admin" .}}
static_resources:
  {{- if .PeerPort}}
  secrets:
  - name: workload
    tls_certificate: {certificate_chain: {filename: server.pem}, private_key: {filename: server.pem}}
  - name: ca
    validation_context: {trusted_ca: {filename: ca.pem}}
  {{- end}}
  listeners:
  - name: relay
    address: {socket_address: {address: 127.0.0.1, port_value: {{.Port}}}}
    filter_chains:
    - filters:
      - name: tcp
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
          stat_prefix: relay
          cluster: backend
  clusters:
  {{template "backend-cluster" .}}
    {{- if .PeerPort}}
    transport_socket:
      name: hbone
      typed_config:
        "@type": type.googleapis.com/sendling.hbone.v1.Upstream
        peer_port: {{.PeerPort}}
        peer_identities: [spiffe://bench.test/proxy]
        certificate: {name: workload}
        ca_bundle: {name: ca}
    {{- end}}
