apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - workers.yaml
  - service.yaml
  - autoscaler.yaml

# The generated name holds a hash of these values, so changing one rolls the workers.
configMapGenerator:
  - name: headrace
    literals:
      - HEADRACE_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - HEADRACE_MAX_WAIT=10
      - HEADRACE_DRAIN_TIMEOUT=60
      - HEADRACE_PUBLIC_METRICS=true # scraping by annotation cannot send a key
