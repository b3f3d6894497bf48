"""Each family's video form against transformers: the frames, the prompt and the answer."""

import json
import re
from functools import partial

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis.strategies import integers, none, sampled_from, tuples
from transformers.video_utils import VideoMetadata

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import load_geometry
from chiasm_core.families.video import Clip, load_video_form
from tests.support import tiny, tiny_gemma4, tiny_internvl, tiny_pixtral, tiny_qwen
from tests.support.requests import noise, picture, tiles, user
from tests.support.stack import served
from tests.support.tiny_llava_next import llava_next
from tests.support.tiny_pixtral import change, write
from tests.support.video_oracle import VideoOracle, video_processor_class
from tests.support.videos import LOSSLESS, film, scenes, video


def smolvlm(folder):
    tiny.idefics3(folder)
    change(folder, "config.json", model_type="smolvlm")
    change(folder, "config.json", "vision_config", model_type="smolvlm_vision")
    images = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    change(folder, "processor_config.json", "image_processor", image_processor_type="SmolVLMImageProcessor")
    sampling = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 32}}
    own = {name: images[name] for name in ("size", "max_image_size", "resample")}
    write(folder, "preprocessor_config.json", own | {"video_sampling": sampling})
    return folder


def qwen(folder, model_type):
    tiny_qwen.qwen(folder, model_type, vision={"tokens_per_second": 25} if model_type == "qwen2_5_vl" else {})
    if model_type != "qwen2_5_vl":
        size = {"shortest_edge": 256, "longest_edge": 8000}
        write(folder, "video_preprocessor_config.json", {"size": size, "patch_size": tiny_qwen.PATCH})
    return folder


def gemma4(folder, kind):
    tiny_gemma4.gemma4(folder, kind)
    images = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    patches = {name: images[name] for name in tiny_gemma4.PATCHES}
    change(folder, "processor_config.json", "video_processor", num_frames=5, **patches)
    return folder


# How to make it, how its template writes a video, and what transformers must be told of Chiasm's default.
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
FAMILIES = {
    "smolvlm": (smolvlm, "<video>", {}),
    "qwen2_5_vl": (partial(qwen, model_type="qwen2_5_vl"), QWEN_VIDEO, {"fps": 2}),
    "qwen3_vl": (partial(qwen, model_type="qwen3_vl"), QWEN_VIDEO, {}),
    "qwen3_5": (partial(qwen, model_type="qwen3_5"), QWEN_VIDEO, {}),
    "gemma4": (partial(gemma4, kind=tiny_gemma4.KINDS[0]), "<|video|>", {}),
    "gemma4_unified": (partial(gemma4, kind="unified"), "<|video|>", {}),
    "internvl": (tiny_internvl.internvl, "<video>\n", {"num_frames": 32}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make(tmp_path_factory.mktemp(name)) for name, (make, _, _) in FAMILIES.items()}


def with_videos(folder, written):
    template = (folder / "chat_template.jinja").read_text()
    return re.sub(r"(?<=else) (?=p\.text)", lambda _: f" '{written}' if p.type == 'video' else ", template)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prompt_and_the_answer_equal_transformers(family, folders):
    folder, (_, written, default) = folders[family], FAMILIES[family]
    template = with_videos(folder, written)
    oracle = VideoOracle(folder, template)
    first = film(scenes(37), **LOSSLESS)
    second = film(scenes(30, first=40), rate=9, **LOSSLESS) if family == "qwen2_5_vl" else first
    config = oracle.model.config
    barred = {getattr(config, f"{kind}_token_id", config.image_token_id): -100 for kind in ("image", "video")}
    # In transformers, SmolVLM takes no image beside a video.
    middle = [] if family == "smolvlm" else [noise(30, 40)]
    turns = [("user", [first, "Compare\n", *middle]), ("assistant", ["Yes."]), ("user", ["And", second])]
    with served(folder, step_tokens=71, max_batch_tiles=3, chat_template=template) as client:
        oracle.check(client, turns, {"logit_bias": barred}, **default)
        if family not in ("smolvlm", "qwen3_vl", "internvl"):
            return
        # The checkpoint's own template has no branch for videos.
        plain, turns = client.stack.gateway(chat_template=None), [("user", [first, "What happens?"])]
        fields = {"logit_bias": barred, "media_io_kwargs": {"video": {"num_frames": 3}}}
        oracle.check(plain, turns, fields, num_frames=3)


RATES = sampled_from([1, 10, 24, 25, 30000 / 1001, 30, 60])
ASKED = tuples(sampled_from([0.2, 1, 2, 3.5]), none()) | tuples(none(), integers(2, 90))


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma4", "internvl"])
def test_the_frames_chosen_equal_transformers(family, folders):
    form = load_video_form(Checkpoint.open(str(folders[family])))
    processor = video_processor_class(family).from_pretrained(folders[family])
    if family == "gemma4":
        processor.num_frames = None  # or it would ignore fps

    @settings(max_examples=40)
    @given(integers(90, 400) | integers(400, 25_000), RATES, ASKED)
    def check(total, rate, asked):
        fps, count = asked
        if family in ("gemma4", "internvl") and fps and not 1 <= total / rate * fps <= total:
            return  # transformers refuses
        facts = VideoMetadata(total, rate, duration=total / rate)
        expected = np.asarray(processor.sample_frames(facts, fps=fps, num_frames=count))
        # torch.arange may round its way past the last frame, and its last bit depends on the processor.
        errors = np.abs(list(form.sample(total, rate, fps, count)) - expected[expected < total])
        assert errors.sum() <= (len(errors) // 100 if family in ("qwen2_5_vl", "internvl") else 0)

    check()


def test_qwen3s_frames_share_one_budget_as_in_transformers(tmp_path):
    vision = {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2}
    transformers.Qwen3VLConfig(vision_config=vision).save_pretrained(tmp_path)
    images = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    write(tmp_path, "preprocessor_config.json", images)
    for capped in (False, True):
        own = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}, "cap_pixels_per_frame": capped}
        write(tmp_path, "video_preprocessor_config.json", own)
        checkpoint = Checkpoint("qwen", tmp_path, None, "")
        form, geometry = load_video_form(checkpoint), load_geometry(checkpoint, {})
        processor = video_processor_class("qwen3_vl").from_pretrained(tmp_path)
        for size in [(1920, 1080), (1080, 1920), (3840, 2160), (640, 360), (20, 30), (400, 10)]:
            for count in (2, 5, 20, 121, 768):
                plan = form.plan(Clip(size, tuple(range(count)), count, 1), geometry, "auto", None)
                rows = sum(piece.count for piece in plan.layout.pieces)
                assert 4 * rows == processor.get_num_of_video_patches(count, *size[::-1])


def test_qwens_pairs_and_sizes_agree_between_windows_on_fixed_times(folders):
    data = film(scenes(40), rate=2, **LOSSLESS)
    with served(folders["qwen3_vl"]) as client:

        def window(start, end):
            return tiles(client.chat(user(video(data, start=start, end=end, fixed_times=True)), max_tokens=1))

        assert window(0, 8) == (8, 8)
        assert window(2, 13) == (5, 11)
        assert window(2.5, 13) == (1, 11)  # the first frame has lost its partner


@pytest.mark.parametrize("make", [llava_next, tiny_pixtral.mistral], ids=["llava_next", "mistral"])
def test_a_family_with_no_video_form_gets_frames_as_images_after_their_times(make, tmp_path):
    frames = scenes(3)
    data = film([frame for frame in frames for _ in range(4)], rate=4, **LOSSLESS)
    parts = [[f"Frame at 00:0{time}:", picture(frame, "low"), "\n"] for time, frame in enumerate(frames)]
    with served(make(tmp_path)) as client:
        as_video = client.chat(user(video(data), "What happens?"), logprobs=True)
        as_images = client.chat(
            user(*(part for own in parts for part in own), "What happens?"), logprobs=True
        )
        first, second = client.stack.sequences
    assert (first.tokens, first.spans) == (second.tokens, second.spans)
    assert tiles(as_video)[0] >= 3
    assert tiles(as_images) == (0, tiles(as_video)[1])
