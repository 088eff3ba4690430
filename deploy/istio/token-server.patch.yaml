# Adds the token server of token.yaml to the gateway's Pod.
spec:
  template:
    spec:
      containers:
      - name: istio-proxy
        volumeMounts:
        - {name: token-socket, mountPath: /run/sendling}
      - name: token-server
        image: registry.example.com/sendling   # yours: see docs/reference/istio.md
        command: [/usr/local/bin/sendling]
        args: [sds, -c, /etc/sendling/sds.yaml]
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: token-socket, mountPath: /run/sendling}
        - {name: token-server, mountPath: /etc/sendling}
        - {name: api-token, mountPath: /run/sendling-token}
      volumes:
      - {name: token-socket, emptyDir: {}}
      - {name: token-server, configMap: {name: token-server}}
      - {name: api-token, secret: {secretName: api-token}}
