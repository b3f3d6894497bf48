"""The C kernels compiled for Arm and run under qemu, against this CPU's, which are tested against torch."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from chiasm_core.compute.cpu import native

DRIVER = Path(__file__).with_name("c") / "every_kernel.c"
ARM_COMPILER = os.environ.get("ARM_CC", "aarch64-linux-gnu-gcc").split()


def results(*command):
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    found = {}
    for name, *values in map(str.split, lines):
        found.setdefault(name, []).extend(map(float, values))
    return found


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER[0]) and shutil.which("qemu-aarch64")),
    reason="it needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)
def test_the_arm_neon_kernels_match_this_processors_kernels(tmp_path):
    here, arm, include = tmp_path / "here", tmp_path / "arm", f"-I{native.SOURCES}"
    subprocess.run(
        ["cc", *native.FLAGS, "-O1", include, DRIVER, native.build(), "-lm", "-o", here], check=True
    )
    sources = [path for path in native.SOURCES.glob("*.c") if path.name != "delta_net.c"]  # the driver has it
    flags = [*native.PORTABLE_FLAGS, "-O1", "-march=armv8.2-a+dotprod", "-static", include]
    subprocess.run([*ARM_COMPILER, *flags, DRIVER, *sources, "-lm", "-o", arm], check=True)
    expected, found = results(here), results("qemu-aarch64", arm)
    assert found.keys() >= {
        "float16",
        "integer",
        "grouped",
        "attention",
        "int8_attention",
        "delta_net",
        "experts",
        *expected,
    }
    assert found["grouped"] == expected["grouped"]  # to the bit, so that both have one precision string
    for name, values in expected.items():
        assert np.std(values) > 0.01
        within = 5e-3 if name == "int8_attention" else 2e-5  # a weight may round to the next level
        np.testing.assert_allclose(found[name], values, atol=within, rtol=1e-4, equal_nan=False, err_msg=name)
