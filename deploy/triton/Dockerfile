# NVIDIA's Triton, with the packages that the models import. Their code and weights are in the
# repository from `sdcp repo build`, which is mounted at /models. Build it from the repository's root.
ARG BASE=nvcr.io/nvidia/tritonserver:26.07-py3

FROM ${BASE}
USER 0
COPY constraints.txt deploy/triton/requirements.txt /opt/sdcp/
# Pip cannot remove the packages that Ubuntu installed, so ours go in front of them.
RUN python3 -m pip install --no-cache-dir --break-system-packages --ignore-installed \
    --constraint /opt/sdcp/constraints.txt --requirement /opt/sdcp/requirements.txt
COPY --chmod=755 deploy/triton/serve-model deploy/triton/probe-model /usr/local/bin/
# Compiled kernels go to /tmp. Torch wants a user's name, which an arbitrary uid lacks.
ENV HOME=/tmp USER=triton-server NUMBA_CACHE_DIR=/tmp/numba
# Reuse freed buffers of a KV page's size: faulting one in costs more than the page's transfer.
ENV MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=134217728 MALLOC_ARENA_MAX=1
USER 1000:1000
# NVIDIA's entry point stays. It checks the driver, then becomes the command.
CMD ["serve-model", "target"]
