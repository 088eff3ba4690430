apiVersion: apps/v1
kind: Deployment
metadata: {name: token-server}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {app.kubernetes.io/name: token-server}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: token-server}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "15020"}
    spec:
      serviceAccountName: token-server
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 101, runAsGroup: 101, fsGroup: 101, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector: {matchLabels: {app.kubernetes.io/name: token-server}}
      containers:
      - name: sendling
        image: sendling
        args: [sds, -c, /etc/sendling/config/sds.yaml]
        env:
        - {name: GOMEMLIMIT, value: 400MiB}
        ports:
        - {name: sds, containerPort: 8234}
        - {name: metrics, containerPort: 15020}
        readinessProbe: {httpGet: {path: /ready, port: metrics}, periodSeconds: 2}
        livenessProbe: {httpGet: {path: /metrics, port: metrics}, periodSeconds: 20, timeoutSeconds: 10}
        # It serves on while the Service forgets the Pod. Its clients then keep their tokens, and move to another replica.
        lifecycle: {preStop: {sleep: {seconds: 5}}}
        resources: {requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 512Mi}}
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: config, mountPath: /etc/sendling/config, readOnly: true}
        - {name: serving, mountPath: /etc/sendling/serving, readOnly: true}
      volumes:
      - {name: config, configMap: {name: token-server}}
      - {name: serving, secret: {secretName: serving, defaultMode: 0440}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: token-server}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: token-server}}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
