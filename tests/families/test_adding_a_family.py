"""A family is added with one description, one tower and one line in FAMILIES, using only public names."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from chiasm_core import families
from chiasm_core.checkpoint import Checkpoint
from chiasm_encoder import towers
from tests.support.oracle import Oracle
from tests.support.stack import served
from tests.support.tiny_llava import llava

OUTSIDE = Path(__file__).with_name("outside")
PUBLIC = {
    "chiasm_core.checkpoint": "Checkpoint",
    "chiasm_core.errors": "RequestError SetupError",
    "chiasm_core.families": "FAMILIES Family StandIns",
    "chiasm_core.families.video": "Clip VideoForm VideoLayout VideoMarks whole_frames",
    "chiasm_core.families.geometry": "WHOLE Box Detail Geometry Layout Piece Region Size "
    "load_processor region require",
    "chiasm_core.compute.attention": "attend_within",
    "chiasm_core.compute.linear": "Linear",
    "chiasm_core.compute.weights": "Weights",
    "chiasm_encoder.towers": "Tower",
    "chiasm_encoder.towers.vit": "Block Embedding Features LayerNorm RmsNorm Siglip "
    "bucketed_positions patches",
}


@pytest.fixture(scope="module")
def llava15(tmp_path_factory):
    return llava(tmp_path_factory.mktemp("llava15"))


@pytest.mark.parametrize("fixed_shape", [True, False])
def test_a_description_a_tower_and_a_line_in_the_table_serve_a_new_family(llava15, fixed_shape, monkeypatch):
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(OUTSIDE / "families")])
    monkeypatch.setattr(towers, "__path__", [*towers.__path__, str(OUTSIDE / "towers")])
    monkeypatch.setitem(families.FAMILIES, "llava+clip_vision_model", "llava15")
    monkeypatch.setattr(import_module("chiasm_encoder.towers.llava15").Tower, "fixed_shape", fixed_shape)
    with served(llava15) as client:
        Oracle(llava15).check_all_paths(client)


@pytest.mark.parametrize(
    ("config", "tower"),
    [
        ({"vision_config": {"model_type": "siglip_vision_model"}}, "llava_next"),
        ({"vision_config": {"model_type": "pixtral"}}, "pixtral"),
        ({"vision_config": {"model_type": "pixtral"}, "architectures": ["Other"]}, "gemma3"),
    ],
)
def test_families_that_share_a_model_type_are_told_apart(config, tower, tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "llava", "llava_next")
    monkeypatch.setitem(families.FAMILIES, "Other", "gemma3")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava"} | config))
    assert families.family_of(Checkpoint.open(str(tmp_path))).tower == tower


def test_every_description_loads_without_the_packages_that_some_service_lacks_or_avoids():
    code = (
        "import importlib, sys; sys.modules.update(transformers=None, torch=None, num2words=None)\n"
        "from chiasm_core.families import FAMILIES\n"
        "for name in FAMILIES.values(): importlib.import_module(f'chiasm_core.families.{name}').FAMILY"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_stay_where_they_were(module):
    assert set(PUBLIC[module].split()) <= set(dir(import_module(module)))
