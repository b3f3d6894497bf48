"""Captures work as CUDA graphs, which launch all their kernels in one call."""

import gc
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend

Work = Callable[[], Tensor]


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures, because cuBLAS keeps a workspace for every stream that it sees."""
    return torch.cuda.Stream(device)


class Recorder:
    """Captures graphs into one memory pool. Capture the largest first, and use a result before any replay."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        if backend.device.type == "cuda":
            gc.collect()  # collecting an old graph during a capture would break the capture
            self.pool, self.stream = torch.cuda.graph_pool_handle(), capture_stream(backend.device)

    @torch.inference_mode()
    def record(self, work: Work) -> Work:
        """Captures `work`. The result replays it on its tensors' current contents, into the same output.

        `work` must not copy from the host or synchronise. Without CUDA, a replay just runs it again.
        """
        launch = self._capture(work) if self.backend.device.type == "cuda" else into_one_tensor(work)

        @torch.inference_mode()
        def replay(_inputs: Work = work) -> Tensor:  # the default keeps the captured tensors alive
            result = launch()
            self.backend.heartbeat.beat()
            return result

        return replay

    def _capture(self, work: Work) -> Work:
        # A warm-up run compiles kernels and allocates workspaces, which a capture must not do.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            result = work()

        def launch() -> Tensor:
            graph.replay()
            return result

        return launch


def into_one_tensor(work: Work) -> Work:
    result: Tensor | None = None

    def launch() -> Tensor:
        nonlocal result
        result = work() if result is None else result.copy_(work())
        return result

    return launch
