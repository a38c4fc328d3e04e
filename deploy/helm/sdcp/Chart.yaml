apiVersion: v2
name: sdcp
description: Speculative decoding on NVIDIA Triton, behind an OpenAI-compatible API
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.29.0-0"  # for sidecar containers
