"""Forward passes on a CPU: Numba kernels, and the two runners built from them."""
