"""A stand-in for CUDA graphs on a CPU. Like a real one, it replays operations and runs no Python."""

from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from chiasm_core.compute.backend import Backend

HOST_READS = {"item", "tolist", "cpu", "numpy", "__array__"}
# These make a tensor from the host's data, or give the host a value or a shape.
UNCAPTURABLE = {
    *("lift_fresh", "item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "argwhere"),
    *("masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"),
}


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert (name := getattr(function, "__name__", "")) not in HOST_READS, f"{name} during capture"
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """Its first call runs `work` and records it. Later calls repeat that on the same tensors."""

    def __init__(self, work):
        super().__init__()
        self.work = work
        self.calls = []  # each with the result that later calls read
        self.result = None

    def __call__(self):
        if self.result is None:
            return self._record()
        for call, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.result

    def _record(self):
        from triton.runtime.jit import KernelInterface

        def launch(kernel, grid, *args, **kwargs):
            self.calls.append((call := partial(kernel.run, *args, grid=grid, warmup=False, **kwargs), None))
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                call()

        self.calls = []
        with pytest.MonkeyPatch.context() as patch, NoHostReads(), self:
            patch.delattr(Backend, "pinned")
            patch.setattr(KernelInterface, "__getitem__", lambda *given: partial(launch, *given))
            self.result = self.work()
        return self.result

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in UNCAPTURABLE and (name, len(args)) != ("where", 1), f"{name} during capture"
        if name in ("index", "index_put", "index_put_"):
            assert all(x is None or x.dtype != torch.bool for x in args[1]), "a boolean index during capture"
        call = partial(operator, *args, **kwargs or {})
        self.calls.append((call, result := call()))
        return result
