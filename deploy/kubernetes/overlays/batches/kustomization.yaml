# One worker on a lasting volume. Files and batches belong to the server that took them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base
  - volume.yaml

patches:
  - path: patches.yaml
