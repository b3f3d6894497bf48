"""A replica's other workers as plain processes, which outlast one model so that torch is imported once."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from chiasm_decoder.parallel.executor import Executor
from chiasm_decoder.parallel.worker import Worker

loaded = []


def leave():
    loaded.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def call(method, *arguments):
    if method == "load":
        loaded.append(Worker())
    return getattr(loaded[0], method)(*arguments)


def held():
    """The bytes of all tensors in this process."""
    gc.collect()
    stores = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum({store.data_ptr(): store.nbytes() for store in stores}.values())


class Workers:
    def __init__(self, count):
        self.pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(count)]

    @contextmanager
    def loader(self):
        """A stand-in for `load_engine`, for one replica."""

        def load(checkpoint, settings):
            executor = Executor([partial(pool.submit, call) for pool in self.pools[: settings.workers - 1]])
            return executor.load_engine(checkpoint, settings, ["cpu"] * settings.workers)

        try:
            yield load
        finally:
            leaving = [pool.submit(leave) for pool in self.pools]
            leave()
            for future in leaving:
                future.result()

    def close(self):
        for pool in self.pools:
            pool.shutdown()
