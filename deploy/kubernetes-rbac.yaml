# All that skyweb needs of a cluster; see docs/operations/kubernetes.md. Its tests run under exactly this role.
apiVersion: v1
kind: Namespace
metadata: {name: skyweb}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: skyweb, namespace: skyweb}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: skyweb, namespace: skyweb}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, delete]}
  # A worker's join token. The pod owns its secret, which goes with it.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # Why a pod does not start.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create, get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: skyweb, namespace: skyweb}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: skyweb}
subjects: [{kind: ServiceAccount, name: skyweb, namespace: skyweb}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: skyweb}
rules:
  # Sizes and GPU labels.
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # Only to count what is free. It shows every namespace's pod specs; without it, `skyweb gpus` gives totals alone.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: skyweb}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: skyweb}
subjects: [{kind: ServiceAccount, name: skyweb, namespace: skyweb}]
