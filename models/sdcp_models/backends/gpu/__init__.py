"""Forward passes on an NVIDIA GPU: cuBLAS for matrices, and the Triton language for the rest."""
