"""`make gpu-check`: the GPU path against its references, and against the memory's speed."""
