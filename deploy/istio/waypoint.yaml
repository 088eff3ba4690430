# A waypoint that is Sendling alone, with no pilot-agent. A service uses it by the label istio.io/use-waypoint: waypoint.
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: v1
kind: ServiceAccount
metadata: {namespace: shop, name: waypoint}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {namespace: shop, name: waypoint}
spec:
  gatewayClassName: istio-waypoint
  # With an address of this type, istiod deploys no Envoy of its own.
  addresses:
  - {type: Hostname, value: waypoint.shop.svc.cluster.local}
  listeners:
  - {name: mesh, port: 15008, protocol: HBONE}
---
apiVersion: v1
kind: Service
metadata:
  namespace: shop
  name: waypoint
  labels: {gateway.networking.k8s.io/gateway-name: waypoint, gateway.istio.io/managed: istio.io-mesh-controller}
spec:
  selector: {gateway.networking.k8s.io/gateway-name: waypoint}
  ports:
  - {name: mesh, port: 15008, appProtocol: hbone}
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: shop, name: waypoint}
spec:
  selector: {matchLabels: {gateway.networking.k8s.io/gateway-name: waypoint}}
  template:
    metadata:
      labels:
        gateway.networking.k8s.io/gateway-name: waypoint
        gateway.istio.io/managed: istio.io-mesh-controller
        service.istio.io/canonical-name: waypoint
        sidecar.istio.io/inject: "false"
        istio.io/dataplane-mode: none
    spec:
      serviceAccountName: waypoint
      securityContext: {runAsUser: 1337, runAsGroup: 1337, runAsNonRoot: true, fsGroup: 1337}
      containers:
      - name: istio-proxy
        image: registry.example.com/sendling   # yours: see docs/reference/istio.md
        command: [/usr/local/bin/sendling]
        args: [mesh, --role, waypoint]
        workingDir: /
        env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: INSTANCE_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: SERVICE_ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
        - {name: ISTIO_META_CLUSTER_ID, value: Kubernetes}
        - {name: ISTIO_META_WORKLOAD_NAME, value: waypoint}
        - {name: ISTIO_META_ENABLE_HBONE, value: "true"}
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
