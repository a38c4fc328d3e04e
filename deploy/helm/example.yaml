# The least that the chart needs. sdcp/values.yaml has the rest.
images:
  gateway: registry.example/sdcp-gateway:0.3.0
  triton: registry.example/sdcp-triton:0.3.0
models:
  volume: {persistentVolumeClaim: {claimName: sdcp-models}}
etcd:
  endpoints: [etcd-1.example:2379, etcd-2.example:2379, etcd-3.example:2379]
api:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
