# One worker on a lasting volume. It keeps files, batches, responses and conversations.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base
  - volume.yaml

patches:
  - path: patches.yaml
