"""Checks that a machine can run the GPU kernels, with messages that say what to install."""

import logging
import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from chiasm_core.errors import SetupError
from chiasm_core.machine import cache_folder

log = logging.getLogger(__name__)

OLDEST_CAPABILITY = (8, 0)  # that Triton supports


def why_no_cuda() -> str:
    """Why torch sees no GPU although the machine has NVIDIA's driver, or an empty string."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    if not torch.version.cuda:
        return "This build of torch has no CUDA. Install one that has."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"This torch needs a driver for CUDA {torch.version.cuda}. Update the driver, or install a build "
            f"of torch for the CUDA that nvidia-smi shows. torch says: {error}"
        )
    return ""


def runs_triton(device: torch.device) -> bool:
    """False if the GPU is too old for Triton. Raises if something that can be installed is missing."""
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_CAPABILITY:
        log.warning(
            "Using plain torch, which is slower: the GPU's kernels need compute capability %d.%d, "
            "and %s has %d.%d.",
            *(*OLDEST_CAPABILITY, device, *capability),
        )
        return False
    header = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    needs = {
        "Triton": find_spec("triton"),
        "a C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        f"{header} (python3-dev on Debian and Ubuntu)": header.exists(),
    }
    if lacking := [name for name, found in needs.items() if not found]:
        raise SetupError(
            f"The GPU's kernels need {' and '.join(lacking)}. Install that, or select plain torch with "
            "--no-kernels."
        )
    keep_compiled_kernels()
    return True


def keep_compiled_kernels() -> None:
    """Moves Triton's cache out of HOME, which is a new folder at each start of a local Ray."""
    if not (os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME")):
        os.environ["TRITON_CACHE_DIR"] = str(cache_folder() / "triton")
