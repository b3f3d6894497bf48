import json
import re

import pytest
from transformers import GenerationConfig as TransformersConfig

from chiasm_core.errors import SetupError
from chiasm_core.settings import Api
from chiasm_gateway.serving.generation_config import UNSUPPORTED, GenerationConfig
from chiasm_gateway.serving.model import load_model
from tests.support import tiny
from tests.support.requests import user
from tests.support.stack import served


def recommending(folder, **settings):
    file = tiny.idefics3(folder) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def test_the_checkpoints_settings_hold_where_a_request_is_silent(tmp_path):
    def sampling(client, route="chat/completions", **fields):
        body = {"messages": [user("Go.")], "max_tokens": 1, "input": "Go.", "max_output_tokens": 1} | fields
        assert client.http.post(f"/v1/{route}", json=body).status_code == 200
        used = client.stack.sequences[-1].sampling
        return used.temperature, used.top_k, used.top_p, used.repetition_penalty

    with served(
        recommending(tmp_path, temperature=0.6, top_k=20, top_p=None, repetition_penalty=1.05)
    ) as client:
        assert sampling(client) == sampling(client, "responses", temperature=None) == (0.6, 20, 1, 1.05)
        assert sampling(client, temperature=1, top_k=0) == (1, 0, 1, 1.05)
        assert sampling(client.stack.gateway(generation_config="none")) == (1, 0, 1, 1)


def test_do_sample_false_makes_greedy_decoding_the_default(tmp_path):
    with served(recommending(tmp_path, do_sample=False, temperature=0.7, presence_penalty=1.5)) as client:
        client.chat(user("Go."), temperature=None)
        client.chat(user("Go."), temperature=0.5)
        used = [(s.sampling.temperature, s.sampling.presence_penalty) for s in client.stack.sequences]
        assert used == [(0, 1.5), (0.5, 1.5)]


def test_suppressed_tokens_are_never_sampled_and_max_new_tokens_ends_the_answer(tmp_path):
    def answer(client, **fields):
        reply = client.chat(user("Go."), logprobs=True, **fields)
        return [bytes(entry["bytes"]) for entry in reply["choices"][0]["logprobs"]["content"]]

    with served(recommending(tmp_path, max_new_tokens=3)) as client:
        assert [len(answer(client, max_tokens=limit)) for limit in (None, 2, 5)] == [3, 2, 5]
        first = answer(client)[0]
    model = load_model(Api(model=str(tmp_path)))
    ids = [token for token in range(model.vocabulary) if model.prompter.bytes_of(token) == first]
    with served(recommending(tmp_path, suppress_tokens=[*ids, 10**7])) as client:
        assert first not in answer(client, max_tokens=12)
        assert answer(client, max_tokens=1, allowed_token_ids=ids) == [first]


@pytest.mark.parametrize(
    ("fields", "limits"),
    [
        ({}, (0, None)),
        ({"max_length": 20, "min_length": 0}, (0, None)),
        ({"max_length": 50, "min_length": 15}, (5, 40)),
        ({"max_length": 50, "max_new_tokens": 7, "min_length": 15, "min_new_tokens": 2}, (2, 7)),
        ({"max_length": 8}, (0, None)),
    ],
)
def test_length_limits_of_a_ten_token_prompt(fields, limits):
    config = GenerationConfig.model_validate(fields)
    assert (config.min_tokens(10), config.max_tokens(10)) == limits


def test_bad_words_ids_ban_sequences_but_never_the_end_of_text():
    config = GenerationConfig(bad_words_ids=[[2], [5], [2, 6]], suppress_tokens=[7])
    assert config.bad_words([2], 100) == [[5], [2, 6], [7]]


@pytest.mark.parametrize(
    "field", [{"top_p": 7}, {"num_beams": 4}, {"no_repeat_ngram_size": 30}, {"forced_bos_token_id": 0}]
)
def test_a_field_that_cannot_be_followed_is_refused_at_start(tmp_path, field):
    [(name, value)] = field.items()
    with pytest.raises(SetupError, match=rf"{name} to {value}.*--generation-config none"):
        load_model(Api(model=str(recommending(tmp_path, **field))))


def test_a_file_that_spells_out_all_of_transformers_defaults_is_accepted(tmp_path):
    defaults = TransformersConfig._get_default_generation_params()
    config = load_model(Api(model=str(recommending(tmp_path, **defaults)))).generation_config
    assert (config.max_tokens(5), config.request_defaults["temperature"]) == (None, 0)


def test_every_field_that_transformers_knows_is_followed_refused_or_harmless():
    """This fails when a new version of transformers adds a field, so that somebody decides about it."""
    about_speed = "assistant|cache|compile|lookbehind|lookup|matching|mtp|speculation|batching|memory|chunk"
    about_outputs = "^output_|^return_|num_return|renormalize|remove_invalid|version|^_"
    only_with_beams = "early_stopping|length_penalty$|diversity|beam_groups"
    harmless = re.compile(f"{about_speed}|{about_outputs}|{only_with_beams}|^(bos|eos|pad|decoder_start)_")
    decided = {*UNSUPPORTED, *GenerationConfig.model_fields, "stop_strings"}
    assert [
        name for name in vars(TransformersConfig()) if name not in decided and not harmless.search(name)
    ] == []
