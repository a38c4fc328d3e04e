# Verifiers that each run vLLM over four GPUs. Pass this file after your own values. The volume's
# repository is from:
#   sdcp repo build DIR --engine vllm --target MODEL --draft MODEL \
#     --engine-args "--tensor-parallel-size 4 --gpu-memory-utilization 0.9"
verifier:
  triton:
    image: registry.example/sdcp-vllm:0.3.0
    resources:
      requests: {cpu: "12", memory: 96Gi}
      limits: {nvidia.com/gpu: 4}  # the tensor parallel size
    sharedMemory: 16Gi  # vLLM's workers and NCCL exchange tensors there
    loadSeconds: 2700
drafter:
  triton:
    resources: {limits: {nvidia.com/gpu: 1}}
