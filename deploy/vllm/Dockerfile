# Our Triton image, with vLLM beside it for targets built with `--engine vllm`. Build it with
# `make vllm-image`, which first builds that base.
ARG BASE=sdcp-triton:0.3.0

FROM ${BASE}
USER 0
COPY models/sdcp_models/backends/vllm/requirements.txt /opt/sdcp/vllm-requirements.txt
# The model looks for vLLM's own environment in the folder `vllm` of its Python's prefix.
RUN folder=$(python3 -c 'import sys; print(sys.prefix)')/vllm && \
    python3 -m venv --without-pip "$folder" && \
    python3 -m pip --python "$folder/bin/python" install --no-cache-dir \
    --requirement /opt/sdcp/vllm-requirements.txt
USER 1000:1000
