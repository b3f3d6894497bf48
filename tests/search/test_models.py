"""Each kind of checkpoint against transformers, through `LLM`, and the pooler under a crowded scheduler."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from chiasm import LLM, EmbedStage, RequestError, ScoreStage, SetupError
from chiasm.verify.pooling_reference import PoolingReference
from chiasm_core.compute.backend import Backend
from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.messages import GenerateRequest, PoolingParams, SamplingParams
from chiasm_core.settings import DecoderSettings, ServeSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine
from tests.support import tiny_search
from tests.support.requests import noise
from tests.support.tiny_qwen import qwen
from tests.support.tiny_search import IMAGE, embedding_prompt, write_json
from tests.support.tiny_text import text_model

PHOTO = noise(70, 40)
SMALL = {"failover_seconds": 2, "threads": 1, "device": "cpu", "max_model_len": 512, "step_tokens": 40}
QWEN_PAGE = f"<|im_start|>user\n{IMAGE}Describe the image.<|im_end|><|endoftext|>"
SMOL_PAGE = "<|im_start|>User:<image>Describe the image.<end_of_utterance>\nAssistant:"


def close(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def reference_output(folder, prompt, **more):
    """What `chiasm verify` compares the server with."""
    given = ServeSettings(model=str(folder), **more)
    reference = PoolingReference(open_checkpoint(given), given)
    return reference.output(
        reference.load(Backend(torch.device("cpu"), torch.float32)), reference.inputs(prompt)
    )


def check_late_interaction(folder, oracle, page=QWEN_PAGE, padding="<|endoftext|>"):
    query, document = oracle.vectors("Why?" + padding * 10), oracle.vectors(page, PHOTO)
    with LLM(folder, **SMALL) as llm:
        for _ in range(2):  # the second time, the prefix cache holds these prompts
            found = llm.embed(["Why?", PHOTO])
            assert found[0].vector == close(query) and found[1].vector == close(document)
        [score] = llm.rerank("Why?", [PHOTO])
        assert score.score == pytest.approx((query @ document.T).max(1).sum(), abs=1e-3)
        with pytest.raises(RequestError, match="/pooling"):
            llm.chat("Why?")
    assert reference_output(folder, [PHOTO]).numpy() == close(document)


@pytest.mark.parametrize("architecture", ["ColQwen2_5", "ColQwen3_5"])
def test_colqwen_gives_colpali_engines_vectors(tmp_path, architecture):
    check_late_interaction(tmp_path, tiny_search.late_interaction(tmp_path, architecture))


def test_a_model_that_is_not_causal_attends_both_ways(tmp_path):
    oracle = tiny_search.late_interaction(tmp_path, "ColQwen3_5", text={"is_causal": False})
    assert np.abs(oracle.vectors("AB")[0] - oracle.vectors("AC")[0]).max() > 0.01
    check_late_interaction(tmp_path, oracle)


def test_colsmol_is_served_from_its_adapter(tmp_path):
    oracle, folder = tiny_search.late_interaction(tmp_path / "base", "ColIdefics3"), tmp_path / "adapter"
    shutil.copytree(oracle.folder, folder, ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    layers = {"linear": oracle.projection}
    layers["model.text_model.layers.0.mlp.up_proj"] = oracle.model.model.text_model.layers[0].mlp.up_proj
    weights = {}
    for name, layer in layers.items():
        a, b = 0.2 * torch.randn(4, layer.in_features), 0.2 * torch.randn(layer.out_features, 4)
        weights |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        layer.weight.data += 6 / 4 * b @ a
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "base_model_name_or_path": str(oracle.folder)}
    write_json(folder / "adapter_config.json", config)
    check_late_interaction(folder, oracle, SMOL_PAGE, "<end_of_utterance>")


def test_mean_pooling_covers_a_cached_prefix_too(tmp_path):
    oracle = tiny_search.embedder(tmp_path, "mean")
    mean = oracle.hidden(embedding_prompt(f"{IMAGE}Why?"), PHOTO).mean(0)
    with LLM(tmp_path, **SMALL) as llm:
        for _ in range(2):
            assert llm.embed({"content": [PHOTO, "Why?"]}).vector == close(mean / mean.norm())
        assert llm.embed({"content": [PHOTO, "Why?"]}, normalize=False).vector == close(mean)


def test_runner_pooling_makes_an_embedder_of_a_generative_model(tmp_path):
    oracle = tiny_search.reranker(tmp_path)
    (tmp_path / "modules.json").unlink()
    expected = oracle.vectors(f"<|im_start|>user\n{IMAGE}<|im_end|>\n<|im_start|>assistant\n", PHOTO)[-1]
    with LLM(tmp_path, runner="pooling", **SMALL) as llm:
        assert llm.embed(PHOTO).vector == close(expected)
    assert reference_output(tmp_path, [PHOTO], runner="pooling").numpy() == close(expected)


def test_a_text_embedder_takes_its_prompt_as_a_prefix(tmp_path):
    """Qwen3-Embedding has the older files, which name no chat template."""
    model = transformers.AutoModel.from_pretrained(text_model(tmp_path))
    model.save_pretrained(tmp_path)
    tiny_search.add_modules(tmp_path, {"Pooling": {"pooling_mode_lasttoken": True}}, {"query": "Query: "})
    (tmp_path / "sentence_bert_config.json").unlink()
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)("Query: Why?", return_tensors="pt").input_ids
    with LLM(tmp_path, **SMALL) as llm:
        assert llm.embed("Why?", input_type="query").vector == close(model(ids)[0][0, -1].detach())


def test_vllms_score_template_with_string_contents_gives_the_same_score(reranker):
    said = "{{ messages | selectattr('role', 'eq', 'ROLE') | map(attribute='content') | first }}"
    system, query, document = (said.replace("ROLE", role) for role in ("system", "query", "document"))
    turn = f"<Instruct>: {system}<Query>:{query}\n<Document>:{document}"
    template = f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\n\n"
    with LLM(reranker.folder, chat_template=template, **SMALL) as llm:
        [found] = llm.score([("Why?", PHOTO)], use_activation=False)
    assert found.score == close(reranker.logit("Why?", IMAGE, PHOTO))


def test_the_stages_add_columns_and_keep_failed_rows(embedder, reranker):
    batch = {"item": [PHOTO, b"no picture", "A cat"]}
    stage = EmbedStage(str(embedder.folder), lambda row: row["item"], SMALL)
    with stage.llm:
        found = stage(batch)
    assert found["embedding"][0] == close(embedder.vectors(embedding_prompt(IMAGE), PHOTO)[-1])
    assert [len(x) for x in found["embedding"]] == [64, 0, 64] and [*map(bool, found["error"])] == [0, 1, 0]
    stage = ScoreStage(str(reranker.folder), lambda row: ("Why?", row["item"]), SMALL, use_activation=False)
    with stage.llm:
        first, failed, last = stage(batch)["score"]
        ranked = stage.llm.rerank("Why?", [PHOTO, "A cat"])
    assert [first, last] == close([reranker.logit("Why?", IMAGE, PHOTO), reranker.logit("Why?", "A cat")])
    assert np.isnan(failed) and [x.index for x in ranked] == ([0, 1] if first > last else [1, 0])


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ({"Pooling": {"pooling_mode": "mean"}, "Dense": {}}, "the modules Transformer, Pooling, Dense"),
        ({"Pooling": {"pooling_mode_cls_token": True, "pooling_mode_lasttoken": False}}, "mode cls_token,"),
        ({"Pooling": {}}, "has no 1_Pooling/config.json"),
    ],
)
def test_pooling_that_cannot_be_followed_is_refused_at_start(embedder, tmp_path, steps, words):
    shutil.copy(embedder.folder / "config.json", tmp_path)
    with pytest.raises(SetupError, match=words):
        open_checkpoint(ServeSettings(model=str(tiny_search.add_modules(tmp_path, steps, {}))))


def test_the_pooling_file_is_part_of_the_fingerprint(embedder, tmp_path):
    given = ServeSettings(model=str(shutil.copytree(embedder.folder, tmp_path / "copy")))
    before = open_checkpoint(given)
    (tmp_path / "copy/1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    after = open_checkpoint(given)
    assert (before.pooling.method, after.pooling.method) == ("last", "mean")
    assert before.fingerprint != after.fingerprint


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = str(qwen(tmp_path_factory.mktemp("hybrid"), "qwen3_5"))
    options = DecoderSettings(model=folder, runner="pooling", device="cpu", threads=1, max_model_len=64)
    return load_engine(open_checkpoint(options), options).model


def pooled(model, capacity, requests, overlaps=False, preempt_at=()):
    engine, found = Engine(model, capacity), {}
    engine.runner.overlaps, sequences = overlaps, [Sequence(request) for request in requests]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while engine.busy:
        found |= {sequence: np.frombuffer(output.pooled, "<f4") for sequence, output in engine.step()}
        if engine.steps in preempt_at and engine.scheduler.running and not engine.in_flight:
            engine.scheduler._preempt(engine.scheduler.running[0])
    return [found[sequence] for sequence in sequences]


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(1, 64), st.sampled_from(["last", "mean", "all"])), min_size=1, max_size=4),
    st.integers(1, 40),
    st.booleans(),
    st.sets(st.integers(1, 9), max_size=3),
)
def test_chunks_overlap_preemption_and_shared_prefixes_change_no_vector(
    hybrid, asked, step, overlaps, preempt_at
):
    base = GenerateRequest("", [], [], SamplingParams(0))
    requests = [replace(base, prompt=[*range(n)], pooling=PoolingParams(method)) for n, method in asked]
    crowded = pooled(hybrid, Capacity(64, step, 3, [6], 0, 9), requests, overlaps, preempt_at)
    whole = [replace(base, prompt=[*range(64)], pooling=PoolingParams("all"))]
    [hidden] = pooled(hybrid, Capacity(64, 64, 1, [4], 0, 9), whole)
    for (length, method), found in zip(asked, crowded, strict=True):
        rows = hidden.reshape(64, -1)[:length]
        assert found == close({"last": rows[-1], "mean": rows.mean(0), "all": rows.ravel()}[method])
