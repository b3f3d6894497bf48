"""Text-only checkpoints give transformers' prompt and answer, with no encoder."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from chiasm import LLM
from chiasm.verify.reference import Reference
from chiasm_core.compute.backend import Backend
from chiasm_core.errors import SetupError
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import EncoderSettings, ServeSettings
from chiasm_encoder.loading import load_towers
from chiasm_gateway.conversation import Message
from tests.support.tiny_text import text_model

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is a lighthouse?"}]
LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
HYBRID = LINEAR | {
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "linear_num_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
}
CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "ministral3": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 8},
    "gemma4_text": {
        "vocab_size_per_layer_input": 260,
        "hidden_size_per_layer_input": 16,
        "global_head_dim": 32,
    },
    "qwen3_5_text": HYBRID,
    "qwen4_text": HYBRID | {"indexer_head_dim": 32, "indexer_budget": 8, "hc_lowrank": 8},
    "qwen3_5_moe_text": HYBRID
    | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
}


def check_against_transformers(folder, tokens=6):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    greedy = {"do_sample": False, "eos_token_id": None, "max_new_tokens": tokens}
    output = model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
    expected = torch.cat(output.logits).log_softmax(-1).amax(-1)
    with LLM(folder, device="cpu", dtype="float32", threads=1, max_model_len=256) as llm:
        reply = llm.chat(MESSAGES, max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=True).raw
    assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    found = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_text_only_checkpoint_answers_as_transformers_does(tmp_path, model_type):
    check_against_transformers(text_model(tmp_path, model_type, **CONFIGS[model_type]))


def test_a_config_alone_is_served_with_dummy_weights(tmp_path):
    config = (text_model(tmp_path / "whole") / "config.json").read_text()
    (tmp_path / "config.json").write_text(json.dumps(json.loads(config) | {"vocab_size": 512}))
    with LLM(tmp_path, load_format="dummy", device="cpu", threads=1) as llm:
        assert llm.chat("Hello", max_tokens=4, ignore_eos=True).usage["completion_tokens"] == 4


def test_an_encoder_and_a_classifier_are_refused(tmp_path):
    path = text_model(tmp_path) / "config.json"
    with pytest.raises(SetupError, match="needs no encoder"):
        load_towers(EncoderSettings(model=str(tmp_path)))
    path.write_text(path.read_text().replace("ForCausalLM", "ForTokenClassification"))
    with pytest.raises(SetupError, match="does not generate text"):
        LLM(tmp_path)


def test_the_real_smollm2_answers_as_transformers_does():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not isinstance(weights := try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not in the Hugging Face cache")
    check_against_transformers(Path(weights).parent, tokens=12)


def test_verifys_reference_tokenizes_and_loads_a_text_only_checkpoint(tmp_path):
    settings = ServeSettings(model=str(text_model(tmp_path)))
    reference = Reference(open_checkpoint(settings), settings)
    ids = reference.inputs(["Hello"])["input_ids"]
    assert ids[0].tolist() == reference.prompter.encode([Message("user", ["Hello"])], 256)
    assert reference.load(Backend(torch.device("cpu"), torch.float32))(ids).logits.shape[:2] == ids.shape
