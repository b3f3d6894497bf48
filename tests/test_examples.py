import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.requests import content, noise, picture, user

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(client, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setenv("CHIASM_URL", client.url)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out

    return run


def test_a_photo_is_described_whether_given_or_drawn(run, client, tmp_path):
    noise(60, 40).save(photo := tmp_path / "photo.png")
    question = user(picture(noise(60, 40), "low"), "Describe this picture in one sentence.")
    expected = content(client.chat(question, max_tokens=100, ignore_eos=False))
    assert run("describe_photo.py", photo) == expected + "\n"
    assert run("describe_photo.py").strip() not in ("", expected.strip())


def test_a_receipt_becomes_its_fields(run):
    receipt = json.loads(run("extract_receipt.py"))
    assert list(receipt) == ["shop", "date", "total"]
    assert re.fullmatch(r"\d+\.\d\d", receipt["total"])


def test_a_changing_screen_has_only_its_changes_encoded(run):
    first, *later = map(int, re.findall(r"(\d+) of \d+ tiles encoded", run("follow_screen.py")))
    assert len(later) == 2 and all(0 < encoded < first for encoded in later)
