# Added to compose.yaml, this puts both models on the first GPU. It needs NVIDIA's container toolkit.
x-gpu: &gpu
  environment: {NVIDIA_VISIBLE_DEVICES: "0"}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

services:
  triton-target: *gpu
  triton-draft: *gpu
