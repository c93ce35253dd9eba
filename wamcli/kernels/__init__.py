"""Numba, oneDNN and Triton kernels, and their dispatch."""
