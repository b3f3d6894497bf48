import json
import logging
import re
import shutil
import subprocess
import sys

import pytest

from chiasm.inspection.command import inspect
from chiasm.inspection.options import InspectSettings
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native
from chiasm_core.errors import SetupError
from tests.support.requests import noise, user
from tests.support.stack import served
from tests.support.tiny_pixtral import change
from tests.support.tiny_qwen import qwen


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return qwen(tmp_path_factory.mktemp("qwen"), "qwen3_5_moe")


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "small", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def report(folder, capsys):
    def report(**settings):
        inspect(InspectSettings(model=str(folder), **{"device": "cpu", "threads": 1} | settings))
        return {line[:10].strip(): line[11:] for line in capsys.readouterr().out.splitlines()}

    return report


def test_inspect_predicts_the_tokens_and_memory_that_the_services_report(whole, report, tmp_path, caplog):
    photo = noise(70, 40)
    exif = photo.getexif()
    exif[0x0112] = 6  # shown on its side
    photo.save(tmp_path / "my photo.jpg", exif=exif)
    told = report(image=[str(tmp_path / "my photo.jpg")], quantization="int8")
    with caplog.at_level(logging.INFO), served(whole, quantization="int8") as client:
        with_it, without = (
            client.chat(user(*x, "?"))["usage"]["prompt_tokens"] for x in ([noise(40, 70)], [])
        )
    assert told["40x70"].startswith(f"{with_it - without} tokens; 1 tile of 40x72")
    assert told["Weights"].startswith(re.search(r"Loaded (\S+ MiB) of the text model", caplog.text)[1])
    assert f"a KV pool of {int(re.search(r'KV pool holds ([0-9]+)', caplog.text)[1]):,} " in told["Fits"]
    assert told["Text"] == "4 layers of width 64, 2 recurrent, 3 of 8 experts for each token, M-RoPE"
    size = 1 if native.library().multiplies_bfloat16() else 2  # where it can, int8 attends in bfloat16
    assert told["A token"].startswith(f"{size} KiB")  # 2 layers, keys and values, 2 heads of 64


def test_inspect_plans_for_a_hypothetical_gpu(report, folder, monkeypatch):
    monkeypatch.delattr(Backend, "free_memory")
    monkeypatch.delenv("CHIASM_DTYPE")
    change(folder, "config.json", "text_config", max_position_embeddings=2**22)
    told = report(device="auto", memory="4GiB", memory_fraction=1, max_sequences=1)
    assert told["On"] == "a GPU in bfloat16, with 4.00 GiB"
    assert 2**20 < int(re.search(r"context of ([\d,]+)", told["Fits"])[1].replace(",", "")) < 3 * 2**20
    assert report(device="auto", memory="500KiB")["Fits"].startswith("no. The weights need")
    assert (
        "Lower or leave out --max-model-len"
        in report(device="auto", memory="4GiB", max_model_len=2**22, max_sequences=1)["Fits"]
    )
    halved = report(device="auto", memory="4GiB", tensor_parallel_size=2, quantization="fp8")
    assert halved["A token"].startswith("0.5 KiB")


def test_inspect_reports_a_missing_tokenizer_and_image_settings(report, folder, monkeypatch, tmp_path):
    monkeypatch.setattr("chiasm_core.loader.cache_folder", lambda: tmp_path / "cache")
    complete = report()
    for name in ("tokenizer.json", "preprocessor_config.json"):
        (folder / name).unlink()
    told = report()
    assert "Missing" not in complete
    assert told["Missing"].startswith("its tokenizer and image settings")
    assert told["Weights"] == complete["Weights"]


@pytest.mark.parametrize("picture", ["no-such.png", "0x10", __file__])
def test_an_unreadable_image_argument_is_named_in_the_error(report, picture):
    with pytest.raises(SetupError, match=f"--image .*{re.escape(picture)}"):
        report(image=[picture])


def test_a_model_that_is_not_supported_fails_with_the_reason(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "fuyu"}))
    done = subprocess.run(
        [sys.executable, "-m", "chiasm", "inspect", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "'fuyu', which is not supported" in done.stderr
