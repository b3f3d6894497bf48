"""Device-to-host copies into pinned memory, on their own CUDA stream so that they overlap later work."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend


class Downloads:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.stream = torch.cuda.Stream(backend.device)

    def start(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Queues copies behind the work launched so far. Returns a function that waits for the results."""
        sources = [tensor.contiguous() for tensor in tensors]
        copies = [self.backend.host_buffer(tuple(source.shape), source.dtype) for source in sources]
        done = torch.cuda.Event(blocking=True)  # so that the waiting thread sleeps, and does not spin
        self.stream.wait_stream(torch.cuda.current_stream(self.backend.device))
        with torch.cuda.stream(self.stream):
            for copy, source in zip(copies, sources, strict=True):
                copy.copy_(source, non_blocking=True)
                source.record_stream(self.stream)  # or the next batch could be given its memory too soon
        done.record(self.stream)

        def wait() -> list[Tensor]:
            done.synchronize()
            return copies

        return wait
