# A second set of workers, with an autoscaler and a disruption budget of its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../../base # or ../../gpu, if the router overlay has it too

nameSuffix: -prefill

labels:
  - pairs: {headrace/role: prefill}
    includeSelectors: true

patches:
  - path: patches.yaml
