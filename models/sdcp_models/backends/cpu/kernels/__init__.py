"""The Numba kernels of a pass, and the threads that run them."""
