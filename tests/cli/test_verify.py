import os
import re
import subprocess
import sys
import uuid
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest
from safetensors.torch import load_file, save_file

from chiasm.verify import command as verify
from chiasm_core.errors import SetupError
from chiasm_core.settings import ServeSettings
from tests.support import (
    tiny,
    tiny_gemma3,
    tiny_gemma4,
    tiny_glm_ocr,
    tiny_idefics2,
    tiny_internvl,
    tiny_llava_next,
    tiny_ocr,
    tiny_pixtral,
    tiny_qwen,
)
from tests.support.stack import served

FAMILIES = {
    "idefics3": tiny.idefics3,
    "idefics2": tiny_idefics2.idefics2,
    "llava_next": tiny_llava_next.llava_next,
    "gemma3": tiny_gemma3.gemma3,
    "pixtral": tiny_pixtral.pixtral,
    "mistral3": lambda folder: tiny_pixtral.pixtral(folder, 2),
    "pixtral in mistral's format": tiny_pixtral.mistral,
    "mistral3 in mistral's format": lambda folder: tiny_pixtral.mistral(folder, 2),
    **{name: partial(tiny_qwen.qwen, model_type=name) for name in tiny_qwen.MODEL_TYPES},
    "gemma4": partial(tiny_gemma4.gemma4, kind="small"),
    "gemma4_unified": partial(tiny_gemma4.gemma4, kind="unified"),
    "internvl": tiny_internvl.internvl,
    "glm_ocr": tiny_glm_ocr.glm_ocr,
    "ministral3": tiny_pixtral.ministral3,
    "lighton_ocr": tiny_ocr.lighton_ocr,
    "paddleocr_vl": tiny_ocr.paddleocr_vl,
}


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs verify on in-process services, whose settings `otherwise` alters. Returns status and output."""

    def run(folder, otherwise=None, **settings):
        @contextmanager
        def serving(_, max_model_len, **__):
            actual = {"folder": folder, "max_model_len": max_model_len} | settings | (otherwise or {})
            with served(**actual) as client:
                yield urlsplit(client.url).port

        monkeypatch.setattr(verify, "serving", serving)
        monkeypatch.setattr(verify.signal, "signal", lambda *_: None)
        try:
            verify.verify(ServeSettings(model=str(folder), device="cpu", threads=1, **settings))
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_verify_passes_for_every_family(run, tmp_path, family):
    status, output = run(FAMILIES[family](tmp_path))
    assert status == 0, output
    assert len(re.findall("largest difference", output)) == 3
    assert ("conversion is not checked" in output) == family.endswith("format")


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("mistral3", {"size": {"longest_edge": 20}}),
        ("mistral3 in mistral's format", {"size": {"longest_edge": 20}}),
        ("qwen2_5_vl", {"size": {"longest_edge": 2000}}),
        ("glm_ocr", {"max_pixels": 2000}),
        ("qwen3_vl", {"min_pixels": 50000, "max_pixels": 60000}),
    ],
)
def test_the_reference_gets_the_processor_kwargs_too(run, tmp_path, family, overrides):
    status, output = run(FAMILIES[family](tmp_path), mm_processor_kwargs=overrides)
    assert status == 0, output


@pytest.mark.parametrize("kernels", [True, False])
def test_the_16_bit_tolerance_follows_transformers_own_drift_from_float32(run, tiny_model, kernels):
    status, output = run(tiny_model, dtype="bfloat16", kernels=kernels)
    assert status == 0, output
    found = re.search(r"own in bfloat16 differ by (\S+)\. The tolerance in bfloat16 is (\S+)\.", output)
    drift, tolerance = map(float, found.groups())
    assert 1e-3 < drift < 0.25
    assert tolerance == pytest.approx(2 * drift, rel=0.06)


def test_int4_weights_fail_the_16_bit_tolerance(run, tiny_model):
    status, output = run(tiny_model, {"quantization": "int4"}, dtype="bfloat16")
    assert status == 1, output


def test_verify_reports_that_the_float32_reference_does_not_fit(run, tiny_model, monkeypatch):
    monkeypatch.setattr("chiasm.verify.comparison.WORKING_ROOM", 1e12)
    with pytest.raises(SetupError, match=r"needs .* in float32"):
        run(tiny_model, dtype="bfloat16")


def test_a_wrong_tower_fails_on_the_prompts_with_images(run, tiny_model, tmp_path):
    weights = load_file(tiny.idefics3(tmp_path) / "model.safetensors")
    wrong = {name: weight * 1.05 if "connector" in name else weight for name, weight in weights.items()}
    save_file(wrong, tmp_path / "model.safetensors")
    status, output = run(tiny_model, {"folder": tmp_path})
    differences = [float(found) for found in re.findall(r"largest difference (\S+)", output)]
    assert [found > 1e-3 for found in differences] == [False, True, True]
    assert status == 1
    assert "FAILED" in output


def test_a_prompt_of_another_length_fails(run, tiny_model):
    status, output = run(tiny_model, {"mm_processor_kwargs": {"do_image_splitting": False}})
    assert status == 1
    assert "but the reference has" in output


def test_verify_reports_that_transformers_cannot_prepare_a_prompt(run, tmp_path):
    tiny_pixtral.change(tiny.idefics3(tmp_path), "processor_config.json", image_seq_len="many")
    with pytest.raises(SetupError, match="Nothing was compared"):
        run(tmp_path)


def test_random_weights_are_refused(run, tiny_model):
    with pytest.raises(SetupError, match="dummy cannot be verified"):
        run(tiny_model, load_format="dummy")


def test_the_command_passes_through_real_services_and_leaves_no_process(tmp_path):
    mark = uuid.uuid4().hex
    folder = tiny_pixtral.mistral(tmp_path, 2)
    result = subprocess.run(
        [sys.executable, "-m", "chiasm", "verify", str(folder), "--device", "cpu", "--threads", "1"],
        env=os.environ | {"VERIFY_TEST": mark},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.match(r"text .*\none image .*\ntwo images .*\nPASSED", result.stdout)
    processes = psutil.process_iter(["environ"], ad_value={})
    assert not [p for p in processes if (p.info["environ"] or {}).get("VERIFY_TEST") == mark]
