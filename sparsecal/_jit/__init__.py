"""Compiles kernels with numba, and adds what numba lacks: threads, 16-bit floats and SIMD."""
