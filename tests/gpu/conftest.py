"""With a GPU these tests run on it. Without, Triton interprets its kernels, and graphs run eagerly."""

import os
import sys

import numpy as np
import pytest
import torch

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu.graphs import Recorder
from tests.gpu.taped_graphs import Tape

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
    if "triton" in sys.modules:  # torch imported it first, so Triton's own library is not interpreted
        from triton.runtime.interpreter import InterpretedFunction
        from triton.runtime.jit import JITFunction

        JITFunction.__call__ = lambda self, *args, **named: InterpretedFunction(self.fn)(*args, **named)


@pytest.fixture(scope="session")
def plain():
    return Backend(DEVICE, torch.float32)


@pytest.fixture(scope="session")
def fast():
    pytest.importorskip("triton")
    return Backend(DEVICE, torch.float32, triton=True)


@pytest.fixture
def narrow_floats(monkeypatch):
    """Triton's interpreter has no bfloat16 arithmetic, and loses a carry when it rounds to float8."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder as Builder
    from triton.runtime.interpreter import TensorHandle

    narrow = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}

    def wide(x):
        if getattr(x, "dtype", None) not in narrow:
            return x
        return TensorHandle(
            torch.from_numpy(np.array(x.data)).view(narrow[x.dtype][0]).float().numpy(), tl.float32
        )

    def cast(x, to):
        if to not in narrow:
            return plain_cast(None, wide(x), to)
        floats, bits = narrow[to]
        return TensorHandle(torch.from_numpy(np.array(wide(x).data)).to(floats).view(bits).numpy(), to)

    def binary_op(self, a, b, operation):
        result = plain_binary_op(self, wide(a), wide(b), operation)
        return cast(result, a.dtype) if a.dtype in narrow else result

    plain_cast, plain_binary_op, dot = Builder.cast_impl, Builder.binary_op, Builder.create_dot
    for name, method in {
        "cast_impl": lambda _, x, to: cast(x, to.scalar),
        "create_fp_to_fp": lambda _, x, to, rounding: cast(x, to.scalar),
        "get_bf16": lambda self, value: cast(self.get_fp32(value), tl.bfloat16),
        "binary_op": binary_op,
        "create_dot": lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest),
    }.items():
        monkeypatch.setattr(Builder, name, method, raising=False)


@pytest.fixture
def strict_capture(monkeypatch):
    """Without a GPU, graphs refuse what a capture would, and freeze the Python values that it would."""
    if DEVICE.type == "cpu":
        record = Recorder.record
        monkeypatch.setattr(Recorder, "record", lambda self, work: record(self, Tape(work)))


@pytest.fixture
def timed(fast, monkeypatch, tmp_path):
    """Gives kernels the times that a function of their names says. Returns the names of each contest."""
    from chiasm_core.compute.gpu import attention_plan, tuning

    def set_times(time_of):
        contests = []

        def microseconds(backend, candidates):
            contests.append(list(candidates))
            return {name: time_of(name) for name in candidates}

        for module in (tuning, attention_plan):
            monkeypatch.setattr(module, "can_time", lambda _: True)
        monkeypatch.setattr(tuning, "microseconds", microseconds)
        monkeypatch.setattr(tuning, "choices_folder", lambda _: tmp_path)
        return contests

    return set_times
