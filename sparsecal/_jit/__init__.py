"""Compiling with numba, and what it lacks: threads, 16-bit floats and explicit vectors."""
