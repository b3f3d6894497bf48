"""Machines that cannot run the GPU kernels, simulated by patching torch."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.gpu_requirements import keep_compiled_kernels
from chiasm_core.errors import SetupError
from chiasm_decoder.local_ray import home_in

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.fixture
def card(driver, monkeypatch):
    answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_capability": (9, 0)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def test_a_driver_that_is_too_old_is_named(driver, monkeypatch, caplog):
    def init():
        raise RuntimeError(TOO_OLD)

    monkeypatch.setattr(torch.cuda, "init", init)
    assert choose_backend("auto", threads=1).device.type == "cpu"
    assert "driver for CUDA 13.0" in caplog.text and TOO_OLD in caplog.text
    with pytest.raises(SetupError, match=r"sees 0 GPUs.*too old"):
        choose_backend("cuda")


def test_a_cpu_build_of_torch_beside_a_driver_is_named_unless_the_cpu_was_asked_for(
    driver, monkeypatch, caplog
):
    monkeypatch.setattr(torch.version, "cuda", None)
    choose_backend("cpu", threads=1)
    assert not caplog.text
    choose_backend("auto", threads=1)
    assert "torch has no CUDA" in caplog.text


def test_a_gpu_too_old_for_triton_runs_plain_torch_with_a_warning(card, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert not choose_backend("auto", "float32", threads=1).triton
    assert "compute capability 8.0, and cuda:0 has 7.5" in caplog.text


def test_missing_python_headers_stop_the_start_unless_no_kernels_are_wanted(card, monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_config_var", lambda _: str(tmp_path))
    with pytest.raises(SetupError, match=r"Python\.h \(python3-dev.*--no-kernels"):
        choose_backend("auto", "float32", threads=1)
    assert not choose_backend("auto", "float32", kernels=False, threads=1).triton


@pytest.mark.parametrize("given", [None, "TRITON_CACHE_DIR", "TRITON_HOME"])
def test_tritons_cache_moves_out_of_home_unless_the_user_set_its_folder(given, tmp_path):
    knobs = pytest.importorskip("triton").knobs
    (rays_home := tmp_path / "ray").mkdir()
    mine = {given: str(tmp_path / "mine")} if given else {}
    with mock.patch.dict(os.environ, {"HOME": str(tmp_path), **mine}, clear=True), home_in(str(rays_home)):
        keep_compiled_kernels()
        folder = Path(knobs.cache.dir)
    assert folder.is_relative_to(tmp_path / ("mine" if given else ".cache/chiasm"))
