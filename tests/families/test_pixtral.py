import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis.strategies import sampled_from

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import choose_backend
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of, load_geometry
from chiasm_core.protocol.messages import Tile
from chiasm_encoder.towers import Encoder
from chiasm_gateway.conversation import Message
from chiasm_gateway.prompt.prompter import load_prompter
from tests.support import tiny_pixtral
from tests.support.oracle import conversation
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise
from tests.support.stack import served
from tests.support.tiny_pixtral import CONTROLS, PixtralOracle, change, write

both = pytest.mark.parametrize("merge", [None, 2], ids=["pixtral", "mistral3"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {merge: tiny_pixtral.pixtral(tmp_path_factory.mktemp("pixtral"), merge) for merge in (None, 2)}


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """The published geometries, keyed by a token's side in pixels, from configs as sparse as theirs."""

    def geometry(patch, edge, **config):
        folder = tmp_path_factory.mktemp("published")
        vision = {"model_type": "pixtral", "image_size": edge, "patch_size": patch, "rope_theta": 10000.0}
        text = {"model_type": "mistral", "head_dim": 128, "rope_theta": 1e9, "sliding_window": None}
        config |= {"vision_config": vision, "text_config": text, "vision_feature_layer": -1}
        write(folder, "config.json", config)
        images = {"size": {"longest_edge": edge}, "patch_size": patch, "do_center_crop": None, "resample": 3}
        write(folder, "preprocessor_config.json", images)
        return load_geometry(Checkpoint.open(str(folder)), {})

    return {
        16: geometry(16, 1024, model_type="llava", vision_feature_select_strategy="full"),
        28: geometry(14, 1540, model_type="mistral3", spatial_merge_size=2),
    }


@both
@pytest.mark.parametrize("kernels", [True, False])
def test_answers_match_transformers(folders, merge, kernels):
    with served(folders[merge], kernels=kernels, step_tokens=23, max_batch_tiles=3) as client:
        oracle = PixtralOracle(folders[merge])
        oracle.check_all_paths(client)
        oracle.check(client, [("system", ["Be brief."]), *conversation(((1, 1), (3, 3), (22, 3)))])


@pytest.mark.parametrize(("tied", "published"), [(False, True), (True, True), (False, False)])
def test_ministral_3s_answers_match_transformers(tmp_path, tied, published):
    folder = tiny_pixtral.ministral3(tmp_path, tied, published=published)
    with served(folder, kernels=published, step_tokens=23) as client:
        PixtralOracle(folder).check_all_paths(client)


def test_the_longest_edge_can_be_lowered(folders):
    size = {"longest_edge": 20}
    with served(folders[2], mm_processor_kwargs={"size": size}) as client:
        reply = PixtralOracle(folders[2]).check(client, conversation(), size=size)
    assert reply["usage"]["image_tiles"]["total"] == 3


def test_a_checkpoint_in_both_formats_is_read_in_transformers_format(folders, tmp_path):
    shutil.copytree(folders[2], tiny_pixtral.mistral(tmp_path, 2), dirs_exist_ok=True)
    with served(tmp_path) as client:
        PixtralOracle(tmp_path).check(client, conversation())
    assert Checkpoint.open(str(tmp_path)).weight_files("text") == [tmp_path / "model.safetensors"]


@both
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1), ("float16", 0.02)])
def test_a_tile_has_the_same_embeddings_in_any_batch_and_dtype(folders, merge, dtype, tolerance):
    checkpoint = Checkpoint.open(str(folders[merge]))
    geometry = load_geometry(checkpoint, {})
    exact, other = (
        Encoder(checkpoint, geometry, choose_backend("cpu", d, False, 1)) for d in ("auto", dtype)
    )
    tiles = [Tile(*size, noise(*size).tobytes()) for size in [(8, 8), (48, 16), (16, 48), (8, 24)]]
    for tile, batched in zip(tiles, other(tiles), strict=True):
        [alone] = exact([tile])
        assert batched.dtype == getattr(torch, dtype)
        assert (batched - alone).norm() < tolerance * alone.norm()


@settings(max_examples=25)
@given(sizes, sampled_from([16, 28]), sampled_from(["low", "auto", "high"]))
@example((1, 1), 28, "auto")
@example((3, 3), 16, "auto")
@example((22, 3), 16, "auto")
@example((4000, 4000), 28, "high")
@example((4000, 1), 16, "auto")
@example((1, 4000), 28, "low")
def test_tokens_and_pixels_match_transformers(full_size, size, step, detail):
    geometry, image = full_size[step], noise(*size)
    edge = 512 if detail == "low" else {16: 1024, 28: 1540}[step]
    layout = geometry.plan(size, detail, 1)
    [tile] = geometry.cut(image, layout)
    processor = transformers.PixtralImageProcessorPil(size={"longest_edge": edge}, patch_size=step)
    if min(size) * edge < max(size):  # transformers would shrink it to nothing, and fail
        assert min(tile.size) == step
        assert edge - 1 <= max(tile.size) < edge + step
    else:
        assert np.array_equal(normalized(tile, geometry.processor), processor(image)["pixel_values"][0])
    columns, rows = tile.width // step, tile.height // step
    assert layout.text.removesuffix("[IMG_END]").split("[IMG_BREAK]") == ["[IMG]" * columns] * rows
    assert [piece.count for piece in layout.pieces] == [columns] * rows
    assert geometry.accepts(tile.size)


@pytest.mark.parametrize("tile", [(0, 28), (14, 28), (28, 30), (1568, 28)])
def test_a_tile_size_that_preprocessing_cannot_produce_is_rejected(full_size, tile):
    assert not full_size[28].accepts(tile)


@both
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_typed_control_tokens_stay_text(folders, merge, role):
    checkpoint = Checkpoint.open(str(folders[merge]))
    prompter = load_prompter(checkpoint, load_geometry(checkpoint, {}), None)

    def encode(text):
        return prompter.encode([Message(role, [text]), Message("user", ["Well?"])], 2048)

    typed = "".join(CONTROLS.values())
    assert list(filter(prompter.is_special, encode(typed))) == list(filter(prompter.is_special, encode("a")))
    assert typed.encode() in b"".join(map(prompter.bytes_of, encode(typed)))


@pytest.mark.parametrize("vision", [{"model_type": "siglip_vision_model"}, {}, None])
def test_llava_with_another_tower_is_refused_without_its_weights(tmp_path, vision):
    write(tmp_path, "config.json", {"model_type": "llava", "vision_config": vision})
    with pytest.raises(SetupError, match=r"'llava'.*not supported.*llava\+pixtral"):
        family_of(Checkpoint.open(str(tmp_path)))


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "vision_feature_layer", -2),
        ("config.json", "vision_feature_select_strategy", "default"),
        ("preprocessor_config.json", "do_resize", False),
        ("preprocessor_config.json", "do_center_crop", True),
        ("processor_config.json", "spatial_merge_size", 2),
        ("processor_config.json", "image_end_token", "[END]"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(folders, tmp_path, file, name, value):
    change(shutil.copytree(folders[None], tmp_path / "model"), file, **{name: value})
    with pytest.raises(SetupError, match=name):
        load_geometry(Checkpoint.open(str(tmp_path / "model")), {})


@pytest.mark.parametrize(
    "overrides",
    [
        {"patch_size": 8},
        *({"size": size} for size in (32, None, {"height": 8, "width": 8})),
        *({"size": {"longest_edge": edge}} for edge in (0, 49, "32", 1.5, True)),
    ],
    ids=str,
)
def test_bad_processor_kwargs_are_refused_at_start(folders, overrides):
    with pytest.raises(SetupError, match=f"--mm-processor-kwargs .*{next(iter(overrides))}"):
        load_geometry(Checkpoint.open(str(folders[None])), overrides)
