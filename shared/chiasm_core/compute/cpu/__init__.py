"""The C kernels for CPUs: their source, build and memory layouts."""
