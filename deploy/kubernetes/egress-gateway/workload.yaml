# The kubelet delivers the Secrets and their changes, so this account has no rights and no token.
apiVersion: v1
kind: ServiceAccount
metadata: {name: egress-gateway}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: egress-gateway}
spec:
  replicas: 3
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {app.kubernetes.io/name: egress-gateway}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: egress-gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "15020"}
    spec:
      serviceAccountName: egress-gateway
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 101, runAsGroup: 101, fsGroup: 101, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector: {matchLabels: {app.kubernetes.io/name: egress-gateway}}
      terminationGracePeriodSeconds: 40
      containers:
      - name: sendling
        image: sendling
        args: [-c, /etc/sendling/config/egress.yaml, --readiness-address, "0.0.0.0:15021", --metrics-address, "0.0.0.0:15020"]
        env:
        - {name: GOMEMLIMIT, value: 400MiB}
        ports:
        - {name: proxy, containerPort: 3128}
        - {name: metrics, containerPort: 15020}
        - {name: readiness, containerPort: 15021}
        readinessProbe: {httpGet: {path: /healthz/ready, port: readiness}, periodSeconds: 2}
        livenessProbe: {httpGet: {path: /metrics, port: metrics}, periodSeconds: 20, timeoutSeconds: 10}
        # It serves on while the Service forgets the Pod and requests finish. SIGTERM then gives the last ones 5 s.
        lifecycle: {preStop: {sleep: {seconds: 30}}}
        resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 512Mi}}
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: config, mountPath: /etc/sendling/config, readOnly: true}
        - {name: serving, mountPath: /etc/sendling/serving, readOnly: true}
        - {name: intercept-ca, mountPath: /etc/sendling/intercept-ca, readOnly: true}
        - {name: credentials, mountPath: /etc/sendling/credentials, readOnly: true}
      volumes:
      - {name: config, configMap: {name: egress-gateway}}
      - {name: serving, secret: {secretName: serving, defaultMode: 0440}}
      - {name: intercept-ca, secret: {secretName: intercept-ca, defaultMode: 0440}}
      - {name: credentials, secret: {secretName: credentials, defaultMode: 0440}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: egress-gateway}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: egress-gateway}}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
