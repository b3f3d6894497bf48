"""A service's device, dtype and kernels, and how they are chosen."""

import ctypes
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from chiasm_core.compute.cpu import native
from chiasm_core.compute.gpu_requirements import runs_triton, why_no_cuda
from chiasm_core.errors import SetupError
from chiasm_core.machine import free_host_memory, usable_cores

log = logging.getLogger(__name__)

# The functions that torch computes with MKL's vector math library on a CPU.
FUNCTIONS = (
    *("cos", "sin", "tan", "acos", "asin", "atan", "tanh"),
    *("exp", "log", "log2", "log10", "sqrt", "erf", "erfc", "erfinv", "trunc"),
)


def warm_up_vector_math() -> None:
    """Works around a race in MKL's first call. Call it before the process computes anything.

    If several threads share a process's first cosine, on some Xeons part of it can be off by 2e-4.
    That does not happen after a call so small that one thread makes it.
    """
    for dtype in (torch.float32, torch.float64):
        value = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in FUNCTIONS:
            getattr(torch, name)(value)


# What a thread calls after each operation of a forward pass. It blocks there while its pass is paused.
after_operation: ContextVar[Callable[[], None] | None] = ContextVar("after_operation", default=None)


@dataclass
class Heartbeat:
    """Counts finished operations, so that a health check can tell a slow forward pass from a hung one."""

    count: int = 0

    def beat(self) -> None:
        self.count += 1
        if callback := after_operation.get():
            callback()


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    kernels: ctypes.CDLL | None = None  # the C kernels, on a CPU
    triton: bool = False  # the Triton kernels, with CUDA graphs and sampling on the device
    bfloat16_matmul: bool = False  # the C kernels multiply in bfloat16, in linear layers and attention
    int8_matmul: bool = False  # the C kernels multiply in int8, in int8 layers and a tower's attention
    grouped_matmul: bool = False  # the C kernels multiply 4-bit and all 8-bit integer weights in int8
    exact: bool = False  # --dtype float32 was given, so quantised weights keep float32 activations
    heartbeat: Heartbeat = field(default_factory=Heartbeat, compare=False)

    def __post_init__(self) -> None:
        warm_up_vector_math()

    @property
    def dtype_name(self) -> str:
        """The dtype as --dtype spells it."""
        return "bfloat16" if self.bfloat16_matmul else str(self.dtype).removeprefix("torch.")

    @property
    def low_precision_matmul(self) -> bool:
        return self.bfloat16_matmul or self.int8_matmul

    @property
    def cache_dtype(self) -> torch.dtype:
        """The dtype of the KV cache, and so of the matmuls in the text model's attention."""
        rounds_activations = self.low_precision_matmul or self.grouped_matmul
        if rounds_activations and self.kernels and self.kernels.multiplies_bfloat16():
            return torch.bfloat16
        return self.dtype

    def arithmetic(self, tower: bool) -> list[str]:
        """Names the operations that run in fewer bits than `dtype`. They vary by CPU, and change results."""
        int8_attention = tower and self.int8_matmul
        bfloat16_attention = self.cache_dtype != self.dtype and not int8_attention
        uses = {
            "bfloat16-products": self.bfloat16_matmul,
            "int8-products": self.int8_matmul,
            "grouped-int8-products": self.grouped_matmul,
            "int8-attention": int8_attention,
            "bfloat16-attention": bfloat16_attention,
            # AMX sums bfloat16 in a different order. Its int8 sums are exact, like any other CPU's.
            "amx": (self.bfloat16_matmul or bfloat16_attention) and self.kernels and self.kernels.uses_amx(),
        }
        return [name for name, used in uses.items() if used]

    def for_quantization(self, format: str | None, stored: str | None = None) -> "Backend":
        """Quantises activations to int8 for integer weights, if the CPU has int8 dot products.

        `format` is --quantization, and `stored` the format of a quantised checkpoint.
        """
        if not (self.kernels and self.kernels.multiplies_int8()):
            return self
        grouped = not self.exact and (format == "int4" or stored in ("int4", "int8"))
        return replace(
            self,
            int8_matmul=self.int8_matmul or format == "int8",
            grouped_matmul=self.grouped_matmul or grouped,
        )

    def __str__(self) -> str:
        path = "native kernels" if self.kernels else "Triton kernels" if self.triton else "plain torch"
        return f"{self.device}, {self.dtype_name}, {path}"

    def claim_thread(self) -> None:
        """Makes this the calling thread's current GPU, which Triton and CUDA graphs use."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def pinned(self, data: np.ndarray | torch.Tensor) -> torch.Tensor:
        """The data in pinned memory, for an asynchronous upload. torch keeps it until the copy is done."""
        tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
        return tensor.pin_memory() if self.device.type == "cuda" and tensor.is_cpu else tensor

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised host memory, pinned so that `upload` need not copy it. Any thread may call this."""
        self.claim_thread()  # or pinning would create a CUDA context on the first GPU
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")

    def upload(self, data: np.ndarray | torch.Tensor) -> torch.Tensor:
        return self.pinned(data).to(self.device, non_blocking=True)

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        # Always a copy: a tensor that still mapped its file would change when the file did.
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def progress(self) -> int:
        """A counter that rises many times in each forward pass, for the stall watchdog."""
        return self.heartbeat.count + (self.kernels.progress() if self.kernels else 0)

    def is_lost(self) -> bool:
        """Whether the device is unusable after an exception. A CUDA fault lasts until the process exits."""
        if self.device.type != "cuda":
            return False
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError:
            return True
        return False

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return free_host_memory()


def choose_device(device: str) -> torch.device:
    """Resolves --device. `auto` is CUDA if there is a GPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(device)


def cpu_kernels(dtype: str) -> ctypes.CDLL | None:
    """The C kernels, if they support matmuls in `dtype` on this processor."""
    if dtype == "float16":
        return None
    library = native.library()
    return library if library and (dtype == "float32" or library.multiplies_bfloat16()) else None


def auto_dtype(device: torch.device, kernels: bool, stored: str | None) -> str:
    """Resolves --dtype auto for a checkpoint whose config names the dtype `stored`.

    A CPU takes bfloat16 only if that is the checkpoint's own dtype and is faster there. float32 gives
    transformers' answer and takes no more memory for weights, which the C kernels convert on the fly.
    """
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(False) else "float32"
    library = native.library() if kernels and stored == "bfloat16" else None
    return "bfloat16" if library and library.prefers_bfloat16() else "float32"


def choose_backend(
    device: str = "auto",
    dtype: str = "auto",
    kernels: bool = True,
    threads: int | None = None,
    stored_dtype: str | None = None,
) -> Backend:
    """The backend for a service's settings. `stored_dtype` is the checkpoint's, for a dtype of `auto`."""
    chosen = choose_device(device)
    if device == "auto" and chosen.type == "cpu" and (reason := why_no_cuda()):
        log.warning("Running on the CPU, although this machine has NVIDIA's driver. %s", reason)
    if chosen.type == "cuda":
        if (chosen.index or 0) >= (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
            raise SetupError(
                f"--device {device} was asked for, but torch sees {count} GPUs. {why_no_cuda()}".strip()
            )
        chosen = torch.device("cuda", chosen.index or 0)
        torch.cuda.set_device(chosen)
        # cuDNN builds a plan for each new shape and thread, which would stall a request for a while.
        torch.backends.cuda.enable_cudnn_sdp(False)
    triton = kernels and chosen.type == "cuda" and runs_triton(chosen)
    exact = dtype == "float32"
    if dtype == "auto":
        dtype = auto_dtype(chosen, kernels, stored_dtype)
    library = cpu_kernels(dtype) if kernels and chosen.type == "cpu" else None
    threads = threads or usable_cores()
    if library:
        library.grow_pool(threads)
    # The C kernels have their own thread pool, with which torch's threads would compete.
    torch.set_num_threads(1 if library else threads)
    if library:
        return Backend(chosen, torch.float32, library, bfloat16_matmul=dtype == "bfloat16", exact=exact)
    return Backend(chosen, getattr(torch, dtype), triton=triton)
