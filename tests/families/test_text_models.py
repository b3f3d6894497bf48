"""The text side of the families: their architectures, tokenizers and templates."""

from functools import partial

import pytest
import transformers

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import choose_backend
from chiasm_core.errors import SetupError
from chiasm_core.families import load_geometry
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.rotary import Rotary
from chiasm_gateway.conversation import Message
from chiasm_gateway.prompt.prompter import load_prompter
from tests.support.oracle import Oracle, conversation
from tests.support.requests import noise
from tests.support.stack import served
from tests.support.tiny_gemma3 import gemma3
from tests.support.tiny_idefics2 import idefics2
from tests.support.tiny_llava_next import llava_next

STRETCH = {"factor": 32.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
LONG = {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64, **STRETCH}
# Each has grouped queries unless it says otherwise.
ARCHITECTURES = {
    "ungrouped-biases-linear-rope": {
        "release": "vicuna",
        "text": {
            "num_key_value_heads": 4,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 4.0},
        },
    },
    "tied-head-size-32-llama3-rope": {
        "release": "llama3",
        "text": {"head_dim": 32, "rope_parameters": LLAMA3},
        "config": {"tie_word_embeddings": True},
    },
    "one-group-head-size-22-window-yarn-rope": {
        "text": {
            "num_key_value_heads": 1,
            "head_dim": 22,
            "sliding_window": 19,
            "rope_parameters": {"rope_type": "yarn", **STRETCH},
        }
    },
}
RELEASES = {"idefics2": idefics2, "gemma3": gemma3} | {
    f"llava-{release}": partial(llava_next, release=release)
    for release in ("mistral", "vicuna", "yi", "llama3")
}
AWKWARD = " two  spaces,\n\n\nthe <table>, naïve 猫 🐈 <"


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_answers_match_transformers(tmp_path, architecture, kernels):
    folder = llava_next(tmp_path, **ARCHITECTURES[architecture])
    with served(folder, kernels=kernels, step_tokens=23) as client:
        Oracle(folder).check(client, conversation())


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ({"model_type": "phi3"}, "phi3"),
        ({"rope_scaling": {"rope_type": "longrope", **LONG}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 32}, "layer_types"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(text, name):
    with pytest.raises(SetupError, match=name):
        read_architecture(transformers.LlavaNextConfig(text_config={"model_type": "llama"} | text))


def test_a_sparse_published_config_gets_its_defaults():
    text = {
        "num_hidden_layers": 34,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    shape = read_architecture(transformers.Gemma3Config(text_config=text))
    sliding, full = shape.kv_cache_groups
    assert (sliding.window, full.window, full.rope.dims, shape.tied) == (1024, None, 256, True)
    assert [index for index, layer in enumerate(shape.layers) if layer.mixer.group] == [5, 11, 17, 23, 29]
    sliding, full = (Rotary(kind.rope, choose_backend("cpu", threads=1)) for kind in shape.kv_cache_groups)
    assert sliding.frequencies[64].item() == pytest.approx(1e4**-0.5)
    assert full.frequencies[64].item() == pytest.approx(1e6**-0.5 / 8)


class Prompts:
    def __init__(self, folder):
        checkpoint = Checkpoint.open(str(folder))
        self.geometry = load_geometry(checkpoint, {})
        self.prompter = load_prompter(checkpoint, self.geometry, None)
        self.oracle = Oracle(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def ids(self, turns):
        def part(item):
            return item if isinstance(item, str) else self.geometry.plan(item.size, "auto", None)

        return self.prompter.encode([Message(role, [*map(part, parts)]) for role, parts in turns], 4096)

    def text(self, turns):
        """The prompt as it is spelled, without its control tokens."""
        words = [token for token in self.ids(turns) if not self.prompter.is_special(token)]
        return b"".join(map(self.prompter.bytes_of, words)).decode()


@pytest.fixture(scope="module", params=RELEASES)
def prompts(request, tmp_path_factory):
    return Prompts(RELEASES[request.param](tmp_path_factory.mktemp("prompts")))


def test_ids_match_transformers_with_a_system_message_and_awkward_text(prompts):
    turns = [("system", ["Be brief."]), *conversation()[:2], ("user", [AWKWARD, noise(9, 9), "the end\n"])]
    ids = prompts.ids(turns)
    assert ids == prompts.oracle.inputs(turns)["input_ids"][0].tolist()
    assert prompts.tokenizer.bos_token_id not in ids[1:]


def test_tokens_decode_to_the_original_text(prompts):
    assert AWKWARD.strip() in prompts.text([("user", [AWKWARD])])


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_typed_control_token_is_text(prompts, role):
    added = {token: word.content for token, word in prompts.tokenizer.added_tokens_decoder.items()}
    controls = {token: word for token, word in added.items() if word.strip() and word != "<table>"}

    def saying(text):
        turns = [(r, [text if r == role else "Hello"]) for r in ("system", "user", "assistant")]
        return [*turns, ("user", [noise(9, 9), "Go on."])]

    typed = "".join(controls.values())
    found, usual = ([t for t in prompts.ids(saying(text)) if t in controls] for text in (typed, "Hello"))
    assert found == usual
    assert typed in prompts.text(saying(typed))


@pytest.mark.parametrize(
    "roles",
    [
        "user user",
        "system system user",
        "assistant user",
        "user system user",
        "user assistant assistant user",
    ],
)
def test_every_message_is_in_the_prompt_whatever_the_order_of_roles(prompts, roles):
    turns = [(role, [f"word{n}"]) for n, role in enumerate(roles.split())]
    text = prompts.text(turns)
    places = [text.index(f"word{n}") for n in range(len(turns))]
    assert places == sorted(places)


def test_every_part_of_a_message_is_in_the_prompt(prompts):
    turns = [(role, [f"{role}1", f"{role}2"]) for role in ("system", "user", "assistant")]
    text = prompts.text([*turns, ("user", ["Go on."])])
    assert [part for _, parts in turns for part in parts if part not in text] == []


def test_an_answer_stops_at_the_end_of_its_turn(prompts):
    ends = {"</s>", "<eos>", "<end_of_utterance>", "<end_of_turn>", "<|im_end|>", "<|eot_id|>"}
    ids = {token for word, token in prompts.tokenizer.get_vocab().items() if word in ends}
    assert ids <= set(prompts.prompter.stop_tokens)
