"""Compiles the C kernels in c/ for this processor, caches and loads them, and mirrors their structs."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_float, c_int32, c_void_p
from functools import cache, partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from torch import Tensor

from chiasm_core.machine import cache_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("c")
# By platform.machine(). A Mac's is arm64, where the compiler already targets the M1.
TARGETS = {"x86_64": ["-march=native"], "aarch64": ["-mcpu=native"]}
PORTABLE_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-pthread"]
FLAGS = [*PORTABLE_FLAGS, *TARGETS.get(platform.machine(), [])]


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "panels bias scales adapters"),
        *fields(c_int32, "format group inputs outputs gated"),
        *fields(c_float, "linear cubic"),
    )


class LowRank(ctypes.Structure):
    _fields_ = (("down", Matrix), *fields(c_void_p, "up starts"), ("depth", c_int32))


class AttentionMetadata(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "query_starts block_tables slot_mapping key_starts key_ends"),
        *fields(c_int32, "sequences width"),
    )


class Attention(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "keys values"),
        *fields(c_int32, "heads kv_heads dim"),
        ("scale", c_float),
        *fields(c_int32, "value_norm only_queries paired"),
        ("selected", c_void_p),
        *fields(c_int32, "groups group_size"),
    )


class Layer(ctypes.Structure):
    _fields_ = (
        *fields(Matrix, "qkv out gate_up down"),
        ("attention", Attention),
        *fields(c_void_p, "before_attention before_mlp after_attention after_mlp query_norm key_norm"),
        ("group", c_int32),
    )


class Rotation(ctypes.Structure):
    _fields_ = (*fields(c_void_p, "cos sin"), *fields(c_int32, "pairs adjacent"))


class KVCacheGroup(ctypes.Structure):
    _fields_ = (("metadata", AttentionMetadata), ("rotation", Rotation))


class Model(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "layers final_norm all_reduce"),
        *fields(c_int32, "depth width"),
        ("epsilon", c_float),
    )


class Step(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "groups hidden deepstack output_indices adapter_ids scratch"),
        *fields(c_int32, "tokens deepstack_sets outputs"),
    )


class Mixture(ctypes.Structure):
    _fields_ = (*fields(c_void_p, "gate_up down scales"), *fields(c_int32, "num_experts top_k renormalise"))


class DeltaStep(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "conv rates dt_bias norm matrices history"),
        *fields(c_void_p, "starts state_in state_out projected gates out"),
        *fields(c_int32, "sequences key_heads value_heads key_dim value_dim conv_width sigmoid_gate"),
        ("epsilon", c_float),
    )


def address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def build() -> Path:
    """The path of the compiled library. Its name is a hash of the source, the compiler and the CPU."""
    compiler = [os.environ.get("CC", "cc"), *FLAGS]
    macros = subprocess.run([*compiler, "-E", "-dM", "-xc", os.devnull], check=True, capture_output=True)
    source = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    name = hashlib.sha256(repr(FLAGS).encode() + macros.stdout + source).hexdigest()[:24]
    target = cache_folder() / f"kernels-{name}.so"
    with FileLock(target.with_suffix(".lock")):  # services start together, and only one need compile
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor() as threads:
                run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
                list(threads.map(run, ([*compiler, "-c", file] for file in SOURCES.glob("*.c"))))
                run([*compiler, "-shared", *sorted(Path(folder).iterdir()), "-o", target.name, "-lm"])
                Path(folder, target.name).replace(target)
    return target


@cache
def library() -> ctypes.CDLL | None:
    """The loaded C kernels, or None on a machine that cannot build them."""
    try:
        kernels = ctypes.CDLL(str(build()))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", b"").decode(errors="replace").strip()[:300] or error
        log.warning("Using plain torch, which is slower. The CPU kernels need gcc or clang: %s", reason)
        return None
    kernels.linear.argtypes = [c_void_p, c_void_p, c_void_p, c_int32, c_int32, c_void_p]
    kernels.attention.argtypes = [c_void_p] * 4
    kernels.tower_attention.argtypes = [*[c_void_p] * 3, *[c_int32] * 4]
    kernels.rms_norm.argtypes = [*[c_void_p] * 3, c_int32, c_int32, c_float, c_int32]
    kernels.layer_norm.argtypes = [*[c_void_p] * 4, c_int32, c_int32, c_float]
    kernels.rotate_heads.argtypes = [*[c_void_p] * 5, c_int32, c_float]
    kernels.gelu_gate.argtypes = [c_void_p, c_void_p, c_int32, c_int32]
    kernels.sigmoid_gate.argtypes = [*[c_void_p] * 3, c_int32, c_int32]
    kernels.experts.argtypes = [*[c_void_p] * 4, c_int32]
    kernels.step.argtypes = [c_void_p] * 2
    kernels.progress.restype = ctypes.c_long
    return kernels
