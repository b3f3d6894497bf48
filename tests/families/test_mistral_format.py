import json
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis.strategies import lists, sampled_from
from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.image import ImageConfig, ImageEncoder, SpecialImageIDs
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image
from safetensors.torch import load_file, save_file

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families import family_of, load_geometry
from chiasm_gateway.conversation import Call, Message, Schema, TemplateOptions, Tool
from chiasm_gateway.prompt.prompter import load_prompter
from tests.support import tiny_pixtral
from tests.support.oracle import Oracle, conversation
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise, turn
from tests.support.stack import served
from tests.support.tiny_pixtral import CONTROLS, change, describe_as_mistral, write

both = pytest.mark.parametrize("merge", [None, 2], ids=["pixtral", "mistral3"])
# mistral_common's pixels are fractions after a resize, and a tile's are bytes. These sizes need none.
UNRESIZED = ((48, 24), (16, 40), (8, 8))


def encoded(tokenizer, turns):
    messages = [
        {
            "role": role,
            "content": [TextChunk(text=p) if isinstance(p, str) else ImageChunk(image=p) for p in ps],
        }
        for role, ps in turns
    ]
    return tokenizer.encode_chat_completion(ChatCompletionRequest(messages=messages))


class MistralCommonOracle(Oracle):
    def inputs(self, turns):
        prompt = encoded(MistralTokenizer.from_file(self.folder / "tekken.json"), turns)
        pixels = [F.pad(torch.tensor(i), (0, 48 - i.shape[2], 0, 48 - i.shape[1])) for i in prompt.images]
        return {
            "input_ids": torch.tensor([prompt.tokens]),
            "pixel_values": torch.stack(pixels),
            "image_sizes": torch.tensor([image.shape[1:] for image in prompt.images]),
        }


class ComplexOracle(MistralCommonOracle):
    """The model under Mistral's names, with adjacent dimensions of a head as one complex number."""

    def __init__(self, folder, merge):
        self.folder, self.merge = folder, merge
        self.weights = load_file(folder / "consolidated.safetensors")
        self.model, self.config, self.image_token_id = self, self, 10

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], 1e-5)

    def layers(self, prefix, x, angles, causal):
        def rotated(heads):
            pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

        for name in (f"{prefix}layers.0", f"{prefix}layers.1"):
            y, dim = self.norm(f"{name}.attention_norm", x), 2 * angles.shape[1]
            q, k, v = (
                self.linear(f"{name}.attention.w{n}", y).view(len(x), -1, dim).transpose(0, 1) for n in "qkv"
            )
            y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=causal, enable_gqa=True)
            x = x + self.linear(f"{name}.attention.wo", y.transpose(0, 1).flatten(1))
            y = self.norm(f"{name}.ffn_norm", x)
            y = F.silu(self.linear(f"{name}.feed_forward.w1", y)) * self.linear(f"{name}.feed_forward.w3", y)
            x = x + self.linear(f"{name}.feed_forward.w2", y)
        return x

    def embeddings(self, image):
        grid = F.conv2d(image, self.weights["vision_encoder.patch_conv.weight"], stride=4)
        speeds = 100.0 ** -(torch.arange(10) / 10)
        angles = [torch.cat([y * speeds[::2], x * speeds[1::2]]) for y, x in np.ndindex(grid.shape[1:])]
        x = self.norm("vision_encoder.ln_pre", grid.flatten(1).T)
        x = self.layers("vision_encoder.transformer.", x, torch.stack(angles), causal=False)
        if self.merge:
            grid = self.norm("pre_mm_projector_norm", x).T.reshape(grid.shape)
            x = self.linear("patch_merger.merging_layer", F.unfold(grid, self.merge, stride=self.merge).T)
        x = F.gelu(self.linear("vision_language_adapter.w_in", x))
        return self.linear("vision_language_adapter.w_out", x)

    def logprobs(self, inputs, answer):
        tokens = torch.tensor([*inputs["input_ids"][0].tolist(), *answer[:-1]])
        images = zip(inputs["pixel_values"], inputs["image_sizes"], strict=True)
        x = self.weights["tok_embeddings.weight"][tokens]
        x[tokens == 10] = torch.cat(
            [self.embeddings(image[:, :height, :width]) for image, (height, width) in images]
        )
        x = self.layers("", x, torch.arange(len(x))[:, None] * 1000.0 ** -(torch.arange(8) / 8), causal=True)
        return self.linear("output", self.norm("norm", x[-len(answer) :])).log_softmax(-1)


def loaded(folder):
    checkpoint = Checkpoint.open(str(folder))
    geometry = load_geometry(checkpoint, {})
    return geometry, load_prompter(checkpoint, geometry, None)


def prompt(folder, turns, context=4096, model=None):
    geometry, prompter = model or loaded(folder)
    messages = [
        Message(role, [p if isinstance(p, str) else geometry.plan(p.size, "auto", None) for p in parts])
        for role, parts in turns
    ]
    return prompter.encode(messages, context)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {merge: tiny_pixtral.mistral(tmp_path_factory.mktemp("mistral"), merge) for merge in (None, 2)}


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return {
        shape: loaded(describe_as_mistral(tmp_path_factory.mktemp("published"), *shape))
        for shape in [(None, 16, 1024), (2, 14, 1540)]
    }


@both
@pytest.mark.parametrize("kernels", [True, False])
def test_answers_match_a_reference_with_mistrals_complex_rope(folders, merge, kernels):
    with served(folders[merge], kernels=kernels, step_tokens=23, max_model_len=1024) as client:
        ComplexOracle(folders[merge], merge).check_all_paths(client, UNRESIZED)


def test_transformers_weights_with_only_mistrals_tokenizer_are_served(tmp_path):
    tiny_pixtral.pixtral(describe_as_mistral(tmp_path, 2), 2)
    for pattern in ("tokenizer*", "*processor_config.json", "chat_template*"):
        for path in tmp_path.glob(pattern):
            path.unlink()
    change(tmp_path, "config.json", image_token_index=10)
    with served(tmp_path) as client:
        MistralCommonOracle(tmp_path).check_all_paths(client, UNRESIZED)


def test_a_folder_with_both_configs_and_only_mistrals_weights_is_read_in_mistrals_format(folders, tmp_path):
    folder = shutil.copytree(folders[2], tmp_path / "model")
    write(folder, "config.json", {"model_type": "mistral3"})
    write(folder, "model.safetensors.index.json", {"weight_map": {"lm_head.weight": "model-1.safetensors"}})
    assert Checkpoint.open(str(folder)).weight_files("text") == [folder / "consolidated.safetensors"]


def test_each_service_needs_only_its_own_consolidated_shards(tmp_path):
    index = {"output.weight": "a", "layers.0.ffn_norm.weight": "b", "patch_merger.merging_layer.weight": "c"}
    write(describe_as_mistral(tmp_path), "consolidated.safetensors.index.json", {"weight_map": index})
    (tmp_path / "c").touch()
    assert Checkpoint.open(str(tmp_path)).weight_files("vision") == [tmp_path / "c"]


@settings(max_examples=20)
@given(sizes, sampled_from([(None, 16, 1024), (2, 14, 1540)]))
@example((1, 1), (None, 16, 1024))
@example((22, 3), (2, 14, 1540))
@example((4000, 4000), (None, 16, 1024))
@example((4000, 1), (2, 14, 1540))
@example((2048, 35), (None, 16, 1024))
@example((2048, 33), (None, 16, 1024))
@example((3072, 50), (None, 16, 1024))  # transformers, which rounds down, has one row of tokens fewer
def test_tokens_and_rounded_pixels_match_mistral_common(full_size, size, shape):
    (merge, patch, edge), (geometry, _) = shape, full_size[shape]
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    encoder = ImageEncoder(ImageConfig(patch, edge, merge or 1), SpecialImageIDs(10, 12, 13))
    expected = encoder(ImageChunk(image=image))
    assert prompt(None, [("user", [image])], 10**5, full_size[shape]) == [1, 3, *expected.tokens, 4]
    [tile] = geometry.cut(image, geometry.plan(size, "auto", None))
    black, white = (normalized(np.full((1, 1, 3), level), geometry.processor) for level in (0, 255))
    error = normalized(tile, geometry.processor) - expected.image.clip(black, white)
    assert abs(error / (white - black) * 255).max() < 0.6


@both
@pytest.mark.parametrize(
    "turns",
    [
        conversation(),
        [("system", ["Be brief."]), *conversation()],
        [("user", ["This comes", "after the image.", noise(9, 9)])],
        [("user", ["One"]), ("user", ["Two"]), ("assistant", ["Three  "]), ("user", [""])],
        [("system", ["Alone"])],
    ],
)
def test_prompts_match_mistral_common(folders, merge, turns):
    tokenizer = MistralTokenizer.from_file(folders[merge] / "tekken.json")
    assert prompt(folders[merge], turns) == encoded(tokenizer, turns).tokens


def test_prompts_match_mistral_common_with_pixtrals_real_tokenizer(tmp_path):
    tokenizer = MistralTokenizer.v3(is_tekken=True, is_mm=True)
    describe_as_mistral(tmp_path, None, 16, 1024)
    shutil.copy(tokenizer.instruct_tokenizer.tokenizer.file_path, tmp_path / "tekken.json")
    turns = [("system", ["Réponds en 日本語 [IMG] 🙂"]), *conversation()]
    assert prompt(tmp_path, turns) == encoded(tokenizer, turns).tokens


@both
@pytest.mark.parametrize(
    "turns",
    [
        [("assistant", ["a"]), ("system", ["b"]), ("assistant", ["c"])],
        [("user", ["a"]), ("assistant", [""]), ("user", ["b", "c"])],
        [("system", ["a", noise(8, 8), "b"]), ("user", ["c"])],
    ],
)
def test_conversations_that_mistral_common_refuses_are_merged_into_valid_turns(folders, merge, turns):
    _, prompter = model = loaded(folders[merge])
    words = [prompter.bytes_of(token) for token in prompt(None, turns, model=model)]
    assert [word for word in words if word.islower() and len(word) == 1] == [b"a", b"b", b"c"]


def test_a_continued_message_has_no_eos_and_a_raw_prompt_parses_special_tokens(folders):
    _, prompter = loaded(folders[2])
    messages = [Message("user", ["Hi"]), Message("assistant", ["It is"])]
    tokens = prompter.encode(messages, 4096, options=TemplateOptions(ending="open"))
    assert prompter.detokenize(tokens) == "<s>[INST]Hi[/INST]It is"
    assert prompter.tokenize("[INST]Hi[/INST]It is", add_special_tokens=True) == tokens


def test_an_image_from_the_assistant_is_a_bad_request(folders):
    with served(folders[2], max_model_len=256) as client:
        reply = client.post(turn("user", "Draw."), turn("assistant", noise(8, 8)), turn("user", "Again."))
    assert reply.status_code == 400
    assert "no image in an assistant message" in reply.text


def test_a_text_far_past_the_context_is_refused_before_tokenizing(folders):
    with pytest.raises(RequestError, match=r"at least \d{5} "):
        prompt(folders[2], [("user", ["word " * 10**6])])


@both
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_typed_control_tokens_stay_text(folders, merge, role):
    _, prompter = model = loaded(folders[merge])
    typed = "".join(CONTROLS.values())
    tokens, plain = (
        prompt(None, [(role, [text]), ("user", ["Well?"])], model=model) for text in (typed, "a")
    )
    assert list(filter(prompter.is_special, tokens)) == list(filter(prompter.is_special, plain))
    assert typed.encode() in b"".join(map(prompter.bytes_of, tokens))


@pytest.mark.parametrize(
    ("path", "values", "named"),
    [
        ((), {"moe": {"num_experts": 8}}, "moe"),
        ((), {"yarn": {"factor": 16}}, "yarn"),
        ((), {"quantization": {"qformat_weight": "fp8_e4m3"}}, "quantization"),
        ((), {"vision_encoder": None}, "lacks vision_encoder"),
        (("vision_encoder",), {"add_pre_mm_projector_layer_norm": False}, "mm_projector_id"),
        (("vision_encoder",), {"mm_projector_id": ""}, "add_pre_mm_projector_layer_norm"),
    ],
)
def test_params_that_are_not_implemented_are_refused_by_name(tmp_path, path, values, named):
    change(describe_as_mistral(tmp_path, 2), "params.json", *path, **values)
    with pytest.raises(SetupError, match=named):
        family_of(Checkpoint.open(str(tmp_path)))


def test_a_tekken_json_with_another_merge_size_is_refused(tmp_path):
    tiny_pixtral.tekken(describe_as_mistral(tmp_path, 2), merge=None)
    with pytest.raises(SetupError, match="spatial_merge_size"):
        loaded(tmp_path)


def test_a_chat_template_is_refused_and_not_ignored(folders):
    checkpoint = Checkpoint.open(str(folders[2]))
    with pytest.raises(SetupError, match="--chat-template"):
        load_prompter(checkpoint, load_geometry(checkpoint, {}), "{{ messages }}")


def test_a_misshapen_weight_fails_by_mistrals_name(folders, tmp_path):
    file = shutil.copytree(folders[2], tmp_path / "model") / "consolidated.safetensors"
    save_file(load_file(folders[2] / file.name) | {"layers.1.attention.wk.weight": torch.ones(30, 48)}, file)
    with pytest.raises(SetupError, match=r"layers\.1\.attention\.wk\.weight"), served(file.parent):
        pass


def written(folder, messages, tools):
    _, prompter = loaded(folder)
    return b"".join(map(prompter.bytes_of, prompter.encode(messages, 4096, tools))).decode()


@pytest.mark.parametrize("merge", [None, 2])
@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("files.read", {}),
        ("n" * 128, {}),
        ("f", {"properties": {"n": {"type": "number", "minimum": 0, "exclusiveMinimum": True}}}),
        ("f", {"properties": {"n": {"type": "int", "required": True}}}),
    ],
    ids=["a dot", "a long name", "draft 4", "a schema that is not valid"],
)
def test_tools_that_our_api_allows_are_written_in_mistrals_format(folders, merge, name, schema):
    messages = [
        Message("user", ["Go."]),
        Message("assistant", [""], [Call("1", name, "{}")]),
        Message("tool", ["Done."], call_id="1"),
    ]
    text = written(folders[merge], messages, [Tool(name, "", Schema(schema, ""))])
    assert f'[TOOL_CALLS][{{"name": "{name}"' in text and json.dumps(schema) in text


@pytest.mark.parametrize("merge", [None, 2])
def test_a_turn_with_text_and_a_call_is_written_as_the_model_would_write_it(folders, merge):
    messages = [Message("user", ["Go."])]
    for number, said in enumerate(["Looking.", "", "Once more."]):
        messages.append(Message("assistant", [said], [Call(f"{number}", "f", "{}")]))
        messages.append(Message("tool", ["Done."], call_id=f"{number}"))
    text = written(folders[merge], [*messages, Message("user", ["Thanks."])], [Tool("f", "", Schema({}, ""))])
    assert re.findall(r"([^\]]*)\[TOOL_CALLS\]", text) == ["Looking.", "", "Once more."]


@pytest.mark.parametrize("merge", [None, 2])
def test_a_call_whose_result_never_came_stays_in_mistrals_format(folders, merge):
    calls = [Call("1", "f", "{}"), Call("2", "f", "{}")]
    messages = [
        Message("user", ["Go."]),
        Message("assistant", [""], calls),
        Message("tool", ["Done."], call_id="1"),
        Message("assistant", ["Half of it."]),
        Message("user", ["Thanks."]),
    ]
    assert "<tool_call>" not in written(folders[merge], messages, [Tool("f", "", Schema({}, ""))])


@pytest.mark.parametrize("merge", [None, 2])
@given(lists(sampled_from(["system", "user", "assistant", "call", "tool"]), min_size=1, max_size=5))
def test_turns_in_any_order_all_reach_the_prompt(folders, merge, roles):
    messages = [
        Message("assistant", [f"word{n}"], [Call("1", "f", "{")])
        if role == "call"
        else Message(role, [f"word{n}"], call_id="1")
        for n, role in enumerate(roles)
    ]
    text = written(folders[merge], messages, [Tool("f", "", Schema({}, ""))])
    assert [n for n in range(len(roles)) if f"word{n}" not in text] == []
