apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - decode # with the routers
  - prefill
  - network-policy.yaml

patches:
  - path: router.yaml
    target: {kind: Deployment, name: headrace-router}
  - path: secret.yaml
    target: {kind: Deployment, name: headrace-worker.*}
