apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base # or ../gpu
  - router.yaml
  - discovery.yaml
  - network-policy.yaml

configMapGenerator:
  - name: headrace
    behavior: merge
    literals:
      - HEADRACE_GRPC_PORT=50051
      # The router checks the key. network-policy.yaml keeps all others off this keyless port.
      - HEADRACE_GRPC_TRUST_ROUTER=true

patches:
  - path: patches.yaml
