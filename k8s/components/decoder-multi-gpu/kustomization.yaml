# Each decoder on four GPUs of one node, for a model that does not fit one. See docs/large-models.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: chiasm  # Ray's head reads these too, to give the replica's placement group its workers
    behavior: merge
    literals:  # their product is the pod's GPUs
      - CHIASM_TENSOR_PARALLEL_SIZE=4
      - CHIASM_PIPELINE_PARALLEL_SIZE=1
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "12", memory: 48Gi, nvidia.com/gpu: 4}
          limits: {cpu: "12", memory: 64Gi, nvidia.com/gpu: 4}
      # NCCL needs more shared memory than a container is given.
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
        value: {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: {name: shared-mem, mountPath: /dev/shm}
