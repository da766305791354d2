"""The numba kernels: the SIMD vector type, the memory layouts and the loops over tiles."""
