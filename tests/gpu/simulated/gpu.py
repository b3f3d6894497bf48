"""The simulated GPU: it stands in for torch.cuda, and collects the faults that a real device would show."""

import gc
import logging
import math
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # dispatch modes import it, and it must not find a GPU then
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import KernelInterface

from chiasm_core import loader
from chiasm_core.compute import backend, weights
from chiasm_core.compute.gpu import tuning
from chiasm_core.compute.kernel_check import CheckFailed
from chiasm_core.compute.random_weights import DTYPES
from chiasm_decoder.startup import loading
from tests.gpu.simulated.cards import Memory
from tests.gpu.simulated.kernels import launch_of
from tests.gpu.simulated.tensors import CudaNames, CudaOperations, tensors_in

MAX_GRID = (2**31 - 1, 65535, 65535)
LARGE_WEIGHT = 2**16  # elements, from which a weight is made on the device, to save the host's time
# Each of these logs a warning only when it gives up a kernel or a graph.
FALLBACK_LOGGERS = (
    "chiasm_core.compute",
    "chiasm_decoder.startup.loading",
    "chiasm_decoder.startup.gpu_kernel_check",
)


class Faults(AssertionError):
    pass


class Gpu:
    def __init__(self, card, last_wins):
        self.card = card
        self.memory = Memory(card.total_memory)
        self.faults = {}  # used as an ordered set
        self.launches = {}  # likewise: every kernel that has been compiled
        self.served = set()  # the launches of requests, whether directly or in a graph
        self.attention_plans = set()
        self.capturing = None  # the graph
        self.is_serving = False
        self.waits = 0  # of the host for an event
        self.times = count(10**9, -1) if last_wins else count(1)

    def start_serving(self):
        """Ends the start. From here on, nothing may be compiled or planned."""
        self.is_serving = True

    def new_process(self):
        """The service that loads next is another process, which shares only the card's memory."""
        self.memory.new_process()

    def fault(self, kind, detail):
        frames = [frame for frame in traceback.extract_stack() if "/chiasm_" in frame.filename]
        where = f" at {frames[-1].filename.rpartition('/chiasm_')[2]}:{frames[-1].lineno}" if frames else ""
        self.faults[f"{kind}: {detail}{where}"] = None

    def allocate(self, storage):
        self.memory.allocate(storage, self.capturing and self.capturing.pool)

    def reads_on_host(self, what):
        if self.capturing:
            self.fault("wait during capture", what)

    def copies_from_host(self):
        if self.capturing:
            self.fault("host copy during capture", "a replay would repeat these values")

    def plans_attention(self, shapes):
        if self.is_serving and shapes not in self.attention_plans:
            self.fault("unbounded attention shapes", "cuDNN builds a plan for each size")
        self.attention_plans.add(shapes)

    def launch(self, kernel, grid, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            launch = launch_of(kernel, args, kwargs)
            if not all(x.is_meta for x in tensors_in([*args, *kwargs.values()])):
                self.fault("mixed devices", launch.name)
        if not callable(grid) and any(size > most for size, most in zip(grid, MAX_GRID, strict=False)):
            self.fault("grid too large", f"{launch.name}{list(grid)}")
        if launch not in self.launches and (self.is_serving or self.capturing):
            self.fault(f"compile {'after start-up' if self.is_serving else 'during capture'}", launch.name)
        if launch not in self.launches:
            self.launches[replace(launch, is_candidate=self._is_trying_a_candidate())] = None
        if self.capturing:
            self.capturing.launches.add(launch)
        elif self.is_serving:
            self.served.add(launch)

    def _is_trying_a_candidate(self):
        frame = sys._getframe()
        while frame and not (
            frame.f_code.co_name == "passes" and frame.f_code.co_filename == tuning.__file__
        ):
            frame = frame.f_back
        return frame is not None

    def cuda_functions(self):
        """The part of torch.cuda that the services use."""
        card, gpu = self.card, self

        class Graph:
            def replay(self):
                if gpu.is_serving:
                    gpu.served |= self.launches

        @contextmanager
        def capture(graph, pool=None, stream=None, capture_error_mode=None):
            self.memory.empty_cache()
            graph.pool, graph.launches, self.capturing = pool or self.memory.new_graph_pool(), set(), graph
            try:
                yield
            finally:
                self.capturing = None

        def nothing(*_, **__):
            pass

        class Stream:
            __init__ = wait_stream = nothing

        class Event:
            __init__ = record = nothing

            def synchronize(self):
                gpu.reads_on_host("synchronize")
                gpu.waits += 1

            def elapsed_time(self, end):
                return next(gpu.times)

        properties = SimpleNamespace(
            **vars(card), major=card.capability[0], minor=card.capability[1], uuid="0"
        )
        constants = {
            **{"is_available": True, "is_bf16_supported": True, "device_count": 1, "current_device": 0},
            **{"get_device_capability": card.capability, "get_device_name": card.name, "set_device": None},
            **{"get_device_properties": properties, "current_stream": Stream(), "stream": nullcontext()},
        }
        return {name: partial(lambda value, *_, **__: value, value) for name, value in constants.items()} | {
            **{"CUDAGraph": Graph, "Event": Event, "Stream": Stream},
            "graph": capture,
            "graph_pool_handle": lambda: self.memory.new_graph_pool(),
            "synchronize": lambda *_: self.reads_on_host("synchronize"),
            "mem_get_info": lambda *_: (self.memory.free, card.total_memory),
            "memory_reserved": lambda *_: self.memory.reserved,
            "max_memory_reserved": lambda *_: self.memory.peak,
            "reset_peak_memory_stats": lambda *_: self.memory.reset_peak(),
            "empty_cache": lambda: self.memory.empty_cache(),
        }


class HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


class Fallbacks(logging.Handler):
    def __init__(self, gpu):
        super().__init__(logging.WARNING)
        self.gpu = gpu

    def emit(self, record):
        if record.name.startswith(FALLBACK_LOGGERS) or "plain torch" in record.getMessage():
            self.gpu.fault("silent fallback", record.getMessage())


@contextmanager
def on_the_host():
    """Suspends the simulation, for code that uses the meta device for its own ends."""
    with _disable_current_modes(), _pop_mode_temporarily(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)  # transformers would remember the answer
        yield


def patch_services(patch):
    """Replaces the few steps of a start that need real values or a real installation."""
    implied_weights, check_sampler, listed = weights.implied_weights, loading.check_sampler, {}

    def list_weights(checkpoint):
        with on_the_host():
            if checkpoint.fingerprint not in listed:
                listed[checkpoint.fingerprint] = implied_weights(checkpoint)
        return listed[checkpoint.fingerprint]

    def blank_weight(stored, *_):
        is_large = math.prod(stored.shape) >= LARGE_WEIGHT
        with on_the_host():
            return torch.zeros(stored.shape, dtype=DTYPES[stored.dtype], device="meta" if is_large else "cpu")

    def run_sampler(model):
        try:
            check_sampler(model)
        except CheckFailed as error:
            if not isinstance(error.__cause__, ArithmeticError):  # it samples token 0, which cannot be right
                raise

    patch.setattr(weights, "implied_weights", list_weights)
    patch.setattr(weights, "random_weight", blank_weight)
    patch.setattr(loading, "check_sampler", run_sampler)
    patch.setattr(loading, "Grammars", lambda *_: None)  # which would read a tokenizer
    patch.setattr(tuning, "REPEATS", 1)
    patch.setattr(backend, "runs_triton", lambda _: True)


def forget_devices():
    """Clears what the kernels' modules remember of a device, since every simulated card is cuda:0."""
    for name, module in list(sys.modules.items()):
        if name.startswith("chiasm_core.compute.gpu."):
            for value in vars(module).values():
                getattr(value, "cache_clear", lambda: None)()


@contextmanager
def simulated(card, last_wins=False):
    """Runs the block with `card` as cuda:0. The autotuner's first candidate is the fastest, or its last."""
    gpu = Gpu(card, last_wins)
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for module in (tuning, loader):
            patch.setattr(module, "cache_folder", lambda: folder)
        patch_services(patch)
        for name, function in gpu.cuda_functions().items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch, "Generator", HostGenerator)
        patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        patch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: partial(gpu.launch, kernel, grid))
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
        logging.getLogger().addHandler(handler := Fallbacks(gpu))
        stack.callback(logging.getLogger().removeHandler, handler)
        forget_devices()
        stack.callback(forget_devices)
        gc.collect()
        gc.freeze()  # or each capture's collection would go through all of transformers
        with CudaNames(gpu), CudaOperations(gpu):
            yield gpu
    if gpu.faults:
        raise Faults("\n".join(gpu.faults))
