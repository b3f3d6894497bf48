"""How the C kernels' weights and activations are allocated."""

import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import integers, lists

from chiasm_core.compute.cpu import memory

LAYERS = """
import resource, threading, torch
from chiasm_core.compute.cpu.memory import keep_freed_memory

def layers():
    for _ in range(8):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        [torch.ones(3_000_000) for _ in range(6)]
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

torch.set_num_threads(1)
keep_freed_memory()
threading.Thread(target=layers).start()
"""


@settings(max_examples=40)
@given(lists(integers(0, 400), max_size=30))
def test_slab_matrices_are_cache_line_aligned_and_never_overlap(sizes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "SLAB", 4096)
        slabs = memory.Slabs()
        taken = [slabs.empty((size, 3), torch.bfloat16).fill_(n) for n, size in enumerate(sizes)]
    for number, (size, matrix) in enumerate(zip(sizes, taken, strict=True)):
        assert matrix.shape == (size, 3) and matrix.data_ptr() % 64 == 0 and (matrix == number).all()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_service_does_not_fault_its_activations_in_again_at_each_layer():
    faults = subprocess.run([sys.executable, "-c", LAYERS], check=True, capture_output=True).stdout
    assert int(faults) < 6000  # of 17,600 pages
