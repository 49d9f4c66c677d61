apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

images:
  - {name: headrace, newTag: cuda}

patches:
  - path: workers.yaml
