# The router overlay, whose workers become the decode workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../router

patches:
  - path: patches.yaml
