# The permissions that skyweb needs to run workers. The tests use exactly these. See docs/operations/kubernetes.md.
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
  # A Secret holds each worker's join token. The pod owns the Secret, so both are deleted together.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # Events say why a pod does not start.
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
  # Nodes give their sizes and GPU labels.
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # Optional, and exposes every namespace's pod specs. Without it, `skyweb gpus` shows totals but not what is free.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: skyweb}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: skyweb}
subjects: [{kind: ServiceAccount, name: skyweb, namespace: skyweb}]
