apiVersion: v1
kind: ServiceAccount
metadata: {name: token-server}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: token-server}
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [credentials], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: token-server}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: token-server}
subjects: [{kind: ServiceAccount, name: token-server}]
---
# To learn who a caller is. system:auth-delegator would also let it ask what anyone may do.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sendling-token-reviews}
rules:
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sendling-token-reviews}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sendling-token-reviews}
subjects: [{kind: ServiceAccount, name: token-server}]
