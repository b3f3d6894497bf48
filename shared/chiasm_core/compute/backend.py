"""Where and in what precision a service computes."""

import ctypes
import logging
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from chiasm_core.compute.cpu import native
from chiasm_core.compute.gpu.requirements import runs_triton, why_no_cuda
from chiasm_core.errors import SetupError
from chiasm_core.machine import free_host_memory, usable_cores

log = logging.getLogger(__name__)

# All that torch hands to MKL's vector math library on a CPU.
FUNCTIONS = (
    *("cos", "sin", "tan", "acos", "asin", "atan", "tanh"),
    *("exp", "log", "log2", "log10", "sqrt", "erf", "erfc", "erfinv", "trunc"),
)


def warm_up_vector_math() -> None:
    """Call before the process computes anything.

    If several threads share a process's first cosine, on some Xeons part of it can be off by 2e-4.
    That does not happen after a call so small that one thread makes it.
    """
    for dtype in (torch.float32, torch.float64):
        value = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in FUNCTIONS:
            getattr(torch, name)(value)


@dataclass
class Heartbeat:
    """Counts finished pieces of work, so that a health check can tell a slow pass from a frozen one."""

    count: int = 0

    def beat(self) -> None:
        self.count += 1


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    kernels: ctypes.CDLL | None = None  # the CPU's
    triton: bool = False  # the GPU's kernels, with its graphs and its sampler
    bfloat16_matmul: bool = False  # on the CPU's kernels, in linear layers and attention
    int8_matmul: bool = False  # on the CPU's kernels, in int8 layers and a tower's attention
    heartbeat: Heartbeat = field(default_factory=Heartbeat, compare=False)

    def __post_init__(self) -> None:
        warm_up_vector_math()

    @property
    def dtype_name(self) -> str:
        """As --dtype names it."""
        return "bfloat16" if self.bfloat16_matmul else str(self.dtype).removeprefix("torch.")

    @property
    def low_precision_matmul(self) -> bool:
        return self.bfloat16_matmul or self.int8_matmul

    @property
    def cache_dtype(self) -> torch.dtype:
        """Of the KV cache, and so of the products in the text model's attention."""
        if self.low_precision_matmul and self.kernels and self.kernels.multiplies_bfloat16():
            return torch.bfloat16
        return self.dtype

    def arithmetic(self, tower: bool) -> list[str]:
        """What is computed in fewer bits than `dtype`. It depends on the processor, and changes results."""
        int8_attention = tower and self.int8_matmul
        bfloat16_attention = self.cache_dtype != self.dtype and not int8_attention
        uses = {
            "bfloat16-products": self.bfloat16_matmul,
            "int8-products": self.int8_matmul,
            "int8-attention": int8_attention,
            "bfloat16-attention": bfloat16_attention,
            # It sums bfloat16 in an order of its own, and int8 as any processor does.
            "amx": (self.bfloat16_matmul or bfloat16_attention) and self.kernels and self.kernels.uses_amx(),
        }
        return [name for name, used in uses.items() if used]

    def for_quantization(self, format: str | None) -> "Backend":
        """--quantization int8 rounds activations too, where the processor multiplies integers."""
        if format == "int8" and self.kernels and self.kernels.multiplies_int8():
            return replace(self, int8_matmul=True)
        return self

    def __str__(self) -> str:
        path = "native kernels" if self.kernels else "Triton kernels" if self.triton else "plain torch"
        return f"{self.device}, {self.dtype_name}, {path}"

    def claim_thread(self) -> None:
        """Triton and CUDA graphs use the thread's current GPU, which starts as the first."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def pinned(self, data: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Host data that a GPU can copy without the host waiting. torch keeps it until the copy is done."""
        tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
        return tensor.pin_memory() if self.device.type == "cuda" and tensor.is_cpu else tensor

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised host memory that `upload` need not copy first. Any thread may ask for it."""
        self.claim_thread()  # or pinning would make a context on the first GPU
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")

    def upload(self, data: np.ndarray | torch.Tensor) -> torch.Tensor:
        return self.pinned(data).to(self.device, non_blocking=True)

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        # Always a copy: a tensor that still mapped its file would change when the file did.
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def progress(self) -> int:
        """A count that rises many times in a pass through a model, however long the pass takes."""
        return self.heartbeat.count + (self.kernels.progress() if self.kernels else 0)

    def is_lost(self) -> bool:
        """After an exception: whether the device can run nothing more. A CUDA fault lasts for the process."""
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
    """`auto` means CUDA where there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(device)


def cpu_kernels(dtype: str) -> ctypes.CDLL | None:
    """The native kernels, if they multiply in `dtype` on this processor."""
    if dtype == "float16":
        return None
    library = native.library()
    return library if library and (dtype == "float32" or library.multiplies_bfloat16()) else None


def choose_backend(
    device: str = "auto",
    dtype: str = "auto",
    kernels: bool = True,
    threads: int | None = None,
) -> Backend:
    """A dtype of `auto` means float32 arithmetic on a CPU.

    That gives transformers' answer, and the native kernels get the saving in memory anyway, since they
    widen 16-bit weights as they read them.
    """
    place = choose_device(device)
    if device == "auto" and place.type == "cpu" and (reason := why_no_cuda()):
        log.warning("Running on the CPU, although this machine has NVIDIA's driver. %s", reason)
    if place.type == "cuda":
        if (place.index or 0) >= (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
            raise SetupError(
                f"--device {device} was asked for, but torch sees {count} GPUs. {why_no_cuda()}".strip()
            )
        place = torch.device("cuda", place.index or 0)
        torch.cuda.set_device(place)
    triton = kernels and place.type == "cuda" and runs_triton(place)
    if dtype == "auto":
        dtype = "bfloat16" if place.type == "cuda" and torch.cuda.is_bf16_supported(False) else "float32"
    library = cpu_kernels(dtype) if kernels and place.type == "cpu" else None
    threads = threads or usable_cores()
    if library:
        library.grow_pool(threads)
    # Beside the kernels' own pool, torch's threads would only compete for the same cores.
    torch.set_num_threads(1 if library else threads)
    if library:
        return Backend(place, torch.float32, library, bfloat16_matmul=dtype == "bfloat16")
    return Backend(place, getattr(torch, dtype), triton=triton)
