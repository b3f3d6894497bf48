import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from chiasm_core.compute.backend import Backend

CPU = torch.device("cpu")


def test_a_backend_first_calls_each_of_mkls_vector_functions_on_one_element():
    header = Path(torch.__file__).with_name("include") / "ATen/cpu/vml.h"
    names = re.findall(r"^IMPLEMENT_VML_MKL\((\w+),", header.read_text(), re.MULTILINE)
    assert "cos" in names
    calls = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            calls.add((operator.overloadpacket.__name__, result.dtype, result.numel()))
            return result

    with Watching():
        Backend(CPU, torch.float32)
    assert calls >= {(name, dtype, 1) for name in names for dtype in (torch.float32, torch.float64)}


def test_a_host_buffer_is_uploaded_without_a_copy_on_a_cpu():
    backend = Backend(CPU, torch.float32)
    buffer = backend.host_buffer((3, 5), torch.bfloat16)
    assert (buffer.shape, buffer.dtype) == ((3, 5), torch.bfloat16)
    assert backend.upload(buffer).data_ptr() == buffer.data_ptr()


@pytest.mark.parametrize(
    ("device", "sticky", "lost"), [("cuda:0", True, True), ("cuda:0", False, False), ("cpu", True, False)]
)
def test_a_device_counts_as_lost_only_if_synchronize_fails(monkeypatch, device, sticky, lost):
    def synchronize(device):
        if sticky:
            raise torch.AcceleratorError("an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert Backend(torch.device(device), torch.float32).is_lost() == lost
