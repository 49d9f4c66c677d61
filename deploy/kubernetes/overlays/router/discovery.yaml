# The router finds its workers by watching the pods of its own namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: headrace-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: headrace-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: headrace-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: headrace-router}
subjects:
  - {kind: ServiceAccount, name: headrace-router}
