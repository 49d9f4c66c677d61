apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: HEADRACE_TENSOR_PARALLEL_SIZE, value: "2"} # the number of GPUs below
          resources: # each rank is a process that keeps a core busy
            requests: {cpu: "6", memory: 32Gi}
            limits: {cpu: "6", memory: 32Gi, nvidia.com/gpu: 2}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm # NCCL's buffers outgrow a container's usual 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
