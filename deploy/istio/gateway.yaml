# An egress gateway that is Sendling alone, with no pilot-agent.
apiVersion: v1
kind: Namespace
metadata: {name: egress}
---
apiVersion: v1
kind: ServiceAccount
metadata: {namespace: egress, name: gateway}
---
# istiod sends a Secret's key only to an account that may list the namespace's Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {namespace: egress, name: read-secrets}
rules:
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {namespace: egress, name: read-secrets}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: read-secrets}
subjects:
- {kind: ServiceAccount, namespace: egress, name: gateway}
---
apiVersion: v1
kind: Service
metadata: {namespace: egress, name: gateway}
spec:
  selector: {app: gateway}
  ports:
  - {name: http, port: 80, targetPort: 8000}
---
# Whoever reaches this port uses the gateway's credentials. Add an AuthorizationPolicy or a NetworkPolicy.
apiVersion: networking.istio.io/v1
kind: Gateway
metadata: {namespace: egress, name: gateway}
spec:
  selector: {app: gateway}
  servers:
  - port: {name: http, number: 80, protocol: HTTP}
    hosts: ["./*"]
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: egress, name: gateway}
spec:
  selector: {matchLabels: {app: gateway}}
  template:
    metadata:
      labels: {app: gateway, sidecar.istio.io/inject: "false", istio.io/dataplane-mode: none}
    spec:
      serviceAccountName: gateway
      securityContext: {runAsUser: 1337, runAsGroup: 1337, runAsNonRoot: true, fsGroup: 1337}
      containers:
      - name: istio-proxy
        image: registry.example.com/sendling   # yours: see docs/reference/istio.md
        command: [/usr/local/bin/sendling]
        args: [mesh, --role, gateway]
        workingDir: /
        env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: INSTANCE_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: SERVICE_ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
        - {name: ISTIO_META_CLUSTER_ID, value: Kubernetes}
        - {name: ISTIO_META_WORKLOAD_NAME, value: gateway}
        - {name: ISTIO_META_ENABLE_HBONE, value: "true"}   # only in an ambient mesh
        ports:
        - {name: http-envoy-prom, containerPort: 15090}
        readinessProbe: {httpGet: {path: /healthz/ready, port: 15021}, periodSeconds: 2}
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: istiod-ca-cert, mountPath: /var/run/secrets/istio}
        - {name: istio-ca-crl, mountPath: /var/run/secrets/istio/crl}
        - {name: istio-token, mountPath: /var/run/secrets/tokens}
        - {name: istio-podinfo, mountPath: /etc/istio/pod}
      volumes:
      - {name: istiod-ca-cert, configMap: {name: istio-ca-root-cert}}
      - {name: istio-ca-crl, configMap: {name: istio-ca-crl, optional: true}}
      - name: istio-token
        projected: {sources: [{serviceAccountToken: {path: istio-token, audience: istio-ca}}]}
      - name: istio-podinfo
        downwardAPI:
          items:
          - {path: labels, fieldRef: {fieldPath: metadata.labels}}
          - {path: annotations, fieldRef: {fieldPath: metadata.annotations}}
