"""Helpers for comparing a vision tower's embeddings with transformers'."""

import torch

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.weights import Weights
from chiasm_core.families import load_geometry
from chiasm_encoder.towers import Encoder


def load_encoder(folder, dtype="float32", kernels=True, quantization=None):
    checkpoint, backend = Checkpoint.open(str(folder)), choose_backend("cpu", dtype, kernels, 1)
    weights = Weights(checkpoint, "vision", backend, quantization)
    return Encoder(checkpoint, load_geometry(checkpoint, {}), backend, weights)


def distance(embeddings, expected):
    return float((torch.cat(embeddings) - expected).norm() / expected.norm())
