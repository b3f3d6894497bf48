"""Records Triton launches as what they would compile, and compiles them for a card that is not there."""

import inspect
import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace


@dataclass(frozen=True)
class Pointer:
    """What Triton reads of a tensor to compile a kernel."""

    dtype: object
    misalignment: int

    def data_ptr(self):
        return self.misalignment


@dataclass(frozen=True)
class Launch:
    """A kernel and its arguments. Two launches are equal if Triton would compile them to the same code."""

    module: str
    name: str
    arguments: tuple  # (name, value) pairs, with the launch options
    is_candidate: bool = field(default=False, compare=False)  # the autotuner skips it if it does not fit


@dataclass(frozen=True)
class Compiled:
    launch: Launch
    shared_bytes: int
    ptx: str
    registers: int
    spilled_bytes: int


@cache
def parameters(kernel):
    """By parameter, whether Triton compiles in its value, its divisibility, or only its type."""
    plain = getattr(kernel, "do_not_specialize", getattr(kernel, "kwargs", {}).get("do_not_specialize")) or ()
    return {
        name: "value" if "constexpr" in str(each.annotation) else "type" if name in plain else "divisibility"
        for name, each in inspect.signature(kernel.fn).parameters.items()
    }


def representative(value, kind):
    """One value for all those that Triton compiles alike."""
    if hasattr(value, "storage_offset"):
        return Pointer(value.dtype, 2 * bool(value.storage_offset() * value.itemsize % 16))
    if kind == "value" or value is None:
        return value
    if type(value) is tuple:
        return tuple(representative(part, kind) for part in value)
    if type(value) is int:
        small = 2 if kind == "type" else 1 if value == 1 else 2 if value % 16 else 16
        return small + 2**32 * (abs(value) >= 2**31)
    if type(value) in (float, bool):
        return type(value)(1)
    raise TypeError(f"Triton takes no argument of {type(value)}.")


def launch_of(kernel, args, kwargs):
    kinds = parameters(kernel)
    named = dict(zip(kinds, args, strict=False)) | kwargs
    arguments = tuple(
        (name, representative(value, kinds.get(name, "value"))) for name, value in named.items()
    )
    return Launch(kernel.fn.__module__, kernel.fn.__name__, arguments)


def compile_all(launches, card):
    """Compiles down to machine code in a new process, since in this one Triton may be an interpreter."""
    code = f"from {__name__} import compile_from_stdin; compile_from_stdin()"
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps((list(launches), card.capability)),
        capture_output=True,
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    assert not done.returncode, done.stderr.decode()
    return pickle.loads(done.stdout)


def compile_from_stdin():
    import triton
    from triton.backends.compiler import GPUTarget

    launches, (major, minor) = pickle.load(sys.stdin.buffer)
    target = GPUTarget("cuda", 10 * major + minor, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    compiled = []
    for launch in launches:
        kernel = getattr(import_module(launch.module), launch.name)
        binary = kernel.run(grid=(1,), warmup=True, **dict(launch.arguments))
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(binary.asm["cubin"])
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
            )
        [sizes] = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
        compiled.append(Compiled(launch, binary.metadata.shared, binary.asm["ptx"], *map(int, sizes)))
    pickle.dump(compiled, sys.stdout.buffer)


def too_large(compiled, card):
    """The kernels that the card would refuse to launch, and for which the service has no alternative."""
    limit = card.shared_memory_per_block_optin
    return [each.launch for each in compiled if each.shared_bytes > limit and not each.launch.is_candidate]
