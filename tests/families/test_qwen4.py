"""Qwen4 and its preview, served by all three services and compared with transformers."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.protocol.messages import Span
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.model import ngram_embedding
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.indexer import Indexer
from chiasm_decoder.model.residual_streams import HyperConnection
from chiasm_decoder.model.shapes import DeltaNetShape
from chiasm_decoder.parallel.sizes import check_divides
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.scheduling.sequence import Chunk
from chiasm_decoder.startup.loading import load_engine
from tests.support import steps, tiny_qwen
from tests.support.lora import adapter
from tests.support.oracle import Oracle, conversation
from tests.support.requests import noise, user
from tests.support.stack import served
from tests.support.text_proofs import (
    changing_the_batch,
    changing_the_shape,
    check_disagrees,
    check_drafts,
    check_every_path,
)
from tests.support.tiny_qwen4 import MODEL_TYPES, describe, qwen4
from tests.support.video_oracle import VideoOracle
from tests.support.videos import LOSSLESS, film, scenes


@pytest.fixture(scope="module")
def oracle_of(tmp_path_factory):
    return cache(lambda model_type: Oracle(qwen4(tmp_path_factory.mktemp(model_type), model_type)))


def engine_of(folder, **settings):
    settings = DecoderSettings(model=str(folder), device="cpu", max_model_len=256, **settings)
    return load_engine(Checkpoint.open(str(folder)), settings)


@pytest.mark.parametrize(
    ("model_type", "kernels"), [*((name, True) for name in MODEL_TYPES), ("qwen4_exp", False)]
)
def test_answers_match_transformers_cold_warm_chunked_forked_and_preempted(oracle_of, model_type, kernels):
    check_every_path(oracle_of(model_type), kernels)


def test_rejected_drafts_leave_no_trace_in_the_index_keys_or_the_ngrams(oracle_of):
    check_drafts(oracle_of("qwen4_exp"))


def test_ngrams_hash_a_videos_own_placeholder(oracle_of):
    branch = "'<|vision_start|><|video_pad|><|vision_end|>' if p.type == 'video' else p.text"
    template = tiny_qwen.TEMPLATE.replace("p.text", branch)
    oracle = VideoOracle(oracle_of("qwen4_exp").folder, template)
    barred = dict.fromkeys([oracle.model.config.image_token_id, oracle.model.config.video_token_id], -100)
    turns = [("user", [film(scenes(8), **LOSSLESS), "Compare\n", noise(30, 40)])]
    with served(oracle.folder, chat_template=template) as client:
        oracle.check(client, turns, {"logit_bias": barred}, fps=2)


def test_no_ngram_reaches_back_past_an_end_of_text(oracle_of):
    oracle = oracle_of("qwen4_exp")
    eos = oracle.model.config.text_config.eos_token_id
    prompt = [eos, 5, 6, eos, 7, eos, eos, 8, 9, 10]
    with served(oracle.folder) as client:
        body = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0}
        found = client.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"][
            "token_logprobs"
        ]
    expected = oracle.logprobs({"input_ids": torch.tensor([prompt[:1]])}, prompt[1:])[range(9), prompt[1:]]
    assert found[1:10] == pytest.approx(expected.tolist(), abs=1e-3)


def test_an_adapter_gives_pefts_answers_and_leaves_the_base_alone(oracle_of, tmp_path):
    base = oracle_of("qwen4_exp")
    adapted = adapter(base.folder, tmp_path, r".*language_model.*(_proj(_qkv|_z)?|weight_up|inject_weight)")
    with served(base.folder, lora=f"mine={tmp_path}") as client:
        adapted.check(client, conversation(), {"model": "mine"})
        base.check(client, conversation())


@torch.inference_mode()
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cpu_kernels_give_the_same_bits_however_a_prompt_is_chunked(oracle_of, dtype):
    engine = engine_of(oracle_of("qwen4_exp").folder, dtype=dtype)
    model, random, results = engine.model, np.random.default_rng(0), []
    for cuts in ([], *(np.sort(random.choice(np.arange(1, 150), 12, replace=False)) for _ in range(3))):
        sequence = steps.sequence(
            model, 150, random.permutation(10).tolist(), spans=[Span(9, "tile", 0, 30, grid=(5, 6))]
        )
        sequence.embeddings.tiles["tile"] = model.embed(torch.arange(30))
        edges = [0, *map(int, cuts), 150]
        for step in range(len(edges) - 1):
            chunk = Chunk(
                sequence, *edges[step : step + 2], state_in=step % 2 if step else -1, state_out=1 - step % 2
            )
            logits = engine.runner.forward(build_batch(model, [chunk]))
        results.append(logits)
    if not model.backend.kernels:
        pytest.skip("this CPU has no kernels for this dtype")
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_an_fp8_ngram_table_is_scaled_and_takes_no_memory(oracle_of, tmp_path):
    engines = [engine_of(oracle_of("qwen4_exp").folder), engine_of(qwen4(tmp_path, fp8_scale=1 / 8))]
    expected, found = (steps.logits(each.model, each.runner.forward) for each in engines)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "flags", [{"quantization": "int8"}, {"quantization": "int4"}, {"load_format": "dummy"}]
)
def test_quantised_and_dummy_weights_are_served(oracle_of, flags):
    with served(oracle_of("qwen4_exp").folder, **flags) as client:
        reply = client.chat(user(noise(70, 40), "Hello"), max_tokens=4, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 4


def with_silu_gates(shape):
    def changed(mixer):
        return replace(mixer, sigmoid_gate=False) if isinstance(mixer, DeltaNetShape) else mixer

    return replace(shape, layers=[replace(layer, mixer=changed(layer.mixer)) for layer in shape.layers])


def without_earlier_taps(patch):
    find = ngram_embedding.find_taps

    def only_the_last(own, batch):
        taps = find(own, batch)
        taps.before_start[:, :-1] = True
        return taps

    patch.setattr(ngram_embedding, "find_taps", only_the_last)


SWITCHES = {
    "selection": lambda patch: patch.setattr(Indexer, "__call__", lambda *_: None),
    "the-mean-of-a-group": lambda patch: patch.setattr(
        Indexer, "_group_keys", lambda self, x, ops: x[:, -1, : self.own.head_dim]
    ),
    "write-gates": lambda patch: patch.setattr(
        HyperConnection, "write", lambda _, streams, x, *__: streams + x[:, None]
    ),
    "the-sigmoid-gate": changing_the_shape(with_silu_gates),
    "ngrams": lambda patch: patch.setattr(
        ngram_embedding.NgramEmbedding, "__call__", lambda _, streams, *__: streams
    ),
    "the-placeholder-in-ngrams": changing_the_batch(tokens=lambda x: np.maximum(x, -1)),
    "the-convolution": without_earlier_taps,
}


@pytest.mark.parametrize("feature", SWITCHES)
def test_the_comparison_with_transformers_fails_when_a_feature_is_disabled(oracle_of, feature, monkeypatch):
    SWITCHES[feature](monkeypatch)
    check_disagrees(oracle_of("qwen4_exp"))


def config_of(**text):
    return transformers.AutoConfig.for_model(**describe("qwen4_exp", tiny_qwen.qwen_tokenizer(), text))


def test_what_is_not_supported_is_refused_by_name(oracle_of):
    with pytest.raises(SetupError, match="indexer_compress_ratio"):
        read_architecture(config_of(indexer_compress_ratio=3))
    with pytest.raises(SetupError, match=r"--pipeline-parallel-size.*residual streams"):
        check_divides(config_of().text_config, 1, 2)
    with pytest.raises(SetupError, match="--draft-head"):
        engine_of(oracle_of("qwen4_exp").folder, draft_head="mtp")
