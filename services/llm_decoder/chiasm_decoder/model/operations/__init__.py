"""A layer's operations between its matmuls, in three implementations: plain torch, C and Triton."""

from typing import Any

from chiasm_core.compute.backend import Backend
from chiasm_decoder.model.operations.interface import Cache, Operations
from chiasm_decoder.model.operations.native import NativeOperations
from chiasm_decoder.model.operations.plain import PlainOperations

__all__ = ["Cache", "Operations", "choose_operations"]


def choose_operations(backend: Backend, epsilon: float) -> Operations[Any]:
    if backend.triton:
        from chiasm_decoder.model.operations.triton import TritonOperations  # CPU installs have no Triton

        return TritonOperations(backend, epsilon)
    return (NativeOperations if backend.kernels else PlainOperations)(backend, epsilon)
