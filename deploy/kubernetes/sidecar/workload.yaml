# It has no rights. Only the sidecar gets a token, and only the token server accepts that.
apiVersion: v1
kind: ServiceAccount
metadata: {name: app}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: app}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {app.kubernetes.io/name: app}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: app}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "15020"}
    spec:
      serviceAccountName: app
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      initContainers:
      - name: sendling
        # With the startup probe, this has it ready before the application starts, and stopped only after it.
        restartPolicy: Always
        image: sendling
        args: [-c, /etc/sendling/config/egress.yaml, --readiness-address, "0.0.0.0:15021", --metrics-address, "0.0.0.0:15020"]
        env:
        - {name: GOMEMLIMIT, value: 100MiB}
        ports:
        - {name: metrics, containerPort: 15020}
        - {name: readiness, containerPort: 15021}
        startupProbe: {httpGet: {path: /healthz/ready, port: readiness}, periodSeconds: 1, failureThreshold: 60}
        readinessProbe: {httpGet: {path: /healthz/ready, port: readiness}}
        livenessProbe: {httpGet: {path: /metrics, port: metrics}, periodSeconds: 20, timeoutSeconds: 10}
        resources: {requests: {cpu: 20m, memory: 48Mi}, limits: {memory: 128Mi}}
        securityContext: {runAsUser: 101, runAsGroup: 101, allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: sendling-config, mountPath: /etc/sendling/config, readOnly: true}
        - {name: sendling-identity, mountPath: /etc/sendling/identity, readOnly: true}
        - {name: token-server-ca, mountPath: /etc/sendling/token-server-ca, readOnly: true}
      containers:
      - name: app
        image: registry.example.com/app   # yours
        env:
        - {name: API_URL, value: "http://127.0.0.1:8081"}
        resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 128Mi}}
        securityContext: {runAsUser: 1000, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumes:
      - {name: sendling-config, configMap: {name: sendling}}
      - {name: token-server-ca, configMap: {name: token-server-ca}}
      - name: sendling-identity
        projected: {sources: [{serviceAccountToken: {path: token, audience: sendling-sds, expirationSeconds: 3600}}]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: app}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: app}}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
