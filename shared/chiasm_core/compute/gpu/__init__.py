"""Triton kernels, their autotuning, and CUDA graphs."""
