# Runs the gateway under pilot-agent, with Sendling in Envoy's place:
#   kubectl -n egress patch deployment gateway --patch-file gateway-agent.patch.yaml
spec:
  template:
    metadata:
      annotations:
        proxy.istio.io/config: "binaryPath: /usr/local/bin/sendling"
    spec:
      containers:
      - name: istio-proxy
        image: registry.example.com/proxyv2-sendling   # yours: see docs/reference/istio.md
        command: [/usr/local/bin/pilot-agent]
        args: [proxy, router, --domain, egress.svc.cluster.local]
        volumeMounts:
        - {name: istio-envoy, mountPath: /etc/istio/proxy}
        - {name: workload-socket, mountPath: /var/run/secrets/workload-spiffe-uds}
      volumes:
      - {name: istio-envoy, emptyDir: {medium: Memory}}
      - {name: workload-socket, emptyDir: {}}
