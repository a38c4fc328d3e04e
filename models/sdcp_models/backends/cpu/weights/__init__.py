"""Weight matrices, packed into the layouts that the kernels read."""
