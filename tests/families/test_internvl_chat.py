"""InternVL's original releases. The oracle is transformers, on the same weights in the `-hf` form."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from chiasm.verify import command
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of
from chiasm_core.settings import ServeSettings
from tests.support import tiny_internvl
from tests.support.oracle import Oracle
from tests.support.stack import served
from tests.support.tiny import VISION
from tests.support.tiny_ocr import publish, renamed
from tests.support.tiny_pixtral import write
from tests.support.video_oracle import VideoOracle
from tests.support.videos import LOSSLESS, film, scenes

NAMES = [
    (r"^vision_tower", "vision_model"),
    (r"cls_token", "class_embedding"),
    (r"position_embeddings", "position_embedding"),
    (r"patch_embeddings\.projection", "patch_embedding"),
    (r"encoder\.layer\.", "encoder.layers."),
    (r"\.attention\.", ".attn."),
    (r"projection_layer", "proj"),
    (r"lambda_", "ls"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"multi_modal_projector\.layer_norm", "mlp1.0"),
    (r"multi_modal_projector\.linear_1", "mlp1.1"),
    (r"multi_modal_projector\.linear_2", "mlp1.3"),
]
PARTS_TEMPLATE = tiny_internvl.TEMPLATE.replace("<IMG_CONTEXT>", "<image>")
STRING_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def describe(text, large=False):
    tower = {"model_type": "intern_vit_6b", "image_size": tiny_internvl.SIDE, "patch_size": 4}
    tower |= {"qkv_bias": not large, "qk_normalization": large, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    return {
        "architectures": ["InternVLChatModel"],
        "auto_map": {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"},
        "model_type": "internvl_chat",
        "transformers_version": None,
        "llm_config": text,
        "vision_config": VISION | tower | {"norm_type": "rms_norm" if large else "layer_norm"},
        **{"downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1, "use_thumbnail": True},
        **{"dynamic_image_size": True, "min_dynamic_patch": 1, "max_dynamic_patch": 6},
    }


def as_original(converted, folder, template, large):
    weights = renamed(load_file(converted / "model.safetensors"), NAMES)
    for name in [name for name in weights if ".attn.q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        weights[name.replace("q_proj", "qkv")] = torch.cat(parts)
    assert {name.partition(".")[0] for name in weights} == {"vision_model", "mlp1", "language_model"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(converted)
    tokenizer.chat_template = template
    config = describe(json.loads((converted / "config.json").read_text())["text_config"], large)
    unused = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 24, "do_center_crop": True}
    publish(folder, weights, tokenizer, config=config, preprocessor_config=unused)
    (folder / "remote.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    return folder


@pytest.mark.parametrize(
    ("release", "template", "large"),
    [("3", STRING_TEMPLATE, False), ("3.5", PARTS_TEMPLATE, True)],
    ids=["3", "3.5-large-tower"],
)
def test_answers_match_the_converted_release(tmp_path, release, template, large):
    tower = tiny_internvl.LARGE_TOWER if large else {}
    converted = tiny_internvl.internvl(tmp_path / "hf", release, vision=tower)
    folder, oracle = as_original(converted, tmp_path / "original", template, large), Oracle(converted)
    with served(folder, step_tokens=23, max_batch_tiles=3) as client:
        check = oracle.check
        if template == STRING_TEMPLATE:  # a newline that follows an image is not doubled there
            oracle.check = lambda client, turns: check(
                client, [(r, list(map(stripped, p))) for r, p in turns]
            )
        oracle.check_all_paths(client)
        with_videos = tiny_internvl.TEMPLATE.replace("p.text", "'<video>\n' if p.type == 'video' else p.text")
        turns = [("user", [film(scenes(9), **LOSSLESS), "What happens?"])]
        barred = {oracle.model.config.image_token_id: -100}
        fields = {"logit_bias": barred, "media_io_kwargs": {"video": {"num_frames": 3}}}
        VideoOracle(converted, with_videos).check(client, turns, fields, num_frames=3)
    assert Checkpoint.open(str(folder)).config.image_token_id == oracle.model.config.image_token_id
    assert not (folder / "ran").exists()


def test_verify_refuses_an_original_release_and_names_the_converted_one(tmp_path, monkeypatch):
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    write(tmp_path, "config.json", describe({"model_type": "qwen2"}))
    with pytest.raises(SetupError, match="Verify the -hf release"):
        command.verify(ServeSettings(model=str(tmp_path)))


def stripped(part):
    return part.lstrip() if isinstance(part, str) else part


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"llm_config": {"model_type": "internlm2"}}, "internlm2"),
        ({"ps_version": "v1"}, "ps_version"),
        ({"select_layer": -4}, "select_layer"),
        ({"use_thumbnail": False}, "use_thumbnail"),
        ({"force_image_size": 48}, "force_image_size"),
    ],
)
def test_a_setting_that_the_converted_form_lacks_is_refused_by_name(tmp_path, setting, named):
    write(tmp_path, "config.json", describe({"model_type": "qwen2"}) | setting)
    with pytest.raises(SetupError, match=named):
        family_of(Checkpoint.open(str(tmp_path)))
