"""Workers are real processes that talk through gloo. test_together.py has them as Ray's actors."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import transformers

from chiasm_core.errors import SetupError
from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.parallel.executor import common_capacity
from chiasm_decoder.parallel.sizes import check_divides
from chiasm_decoder.startup.loading import load_engine
from tests.decoder.test_request_fields import PROMPT, assert_scored, ids, run
from tests.support import steps, tiny
from tests.support.compressed import compressed
from tests.support.lora import adapter
from tests.support.oracle import Oracle, conversation
from tests.support.requests import user
from tests.support.stack import Stack
from tests.support.tiny_deepseek import deepseek_ocr2
from tests.support.tiny_gemma3 import gemma3
from tests.support.tiny_gemma4 import gemma4
from tests.support.tiny_glm_ocr import glm_ocr
from tests.support.tiny_internvl import internvl
from tests.support.tiny_llava_next import llava_next
from tests.support.tiny_pixtral import ministral3
from tests.support.tiny_qwen import MODEL_TYPES, qwen
from tests.support.tiny_qwen4 import qwen4
from tests.support.workers import Workers, held

BUILDERS = {
    "llama": partial(tiny.idefics3, text={"attention_bias": True, "mlp_bias": True}),
    "mistral-one-kv-head": partial(llava_next, text={"num_key_value_heads": 1, "sliding_window": 19}),
    "gemma": partial(gemma3, text={"num_hidden_layers": 2}),  # its second stage has no sliding layer
}


@pytest.fixture(scope="module")
def workers():
    workers = Workers(3)
    yield workers
    workers.close()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in BUILDERS.items()}


def start(load, folder, tensor=1, pipeline=1, **more):
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    settings = DecoderSettings(model=str(folder), device="cpu", threads=1, max_model_len=128, **sizes, **more)
    return load(open_checkpoint(settings), settings)


def logits(engine):
    return steps.logits(engine.model, engine.runner.forward)


def compare(workers, folder, tensor, pipeline, **more):
    expected = logits(start(load_engine, folder, **more))
    with workers.loader() as load:
        found = logits(start(load, folder, tensor, pipeline, **more))
    assert len(found) == 4
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2), (2, 2), (4, 1)])
@pytest.mark.parametrize("name", BUILDERS)
def test_workers_give_the_single_processs_logits(workers, folders, name, tensor, pipeline):
    compare(workers, folders[name], tensor, pipeline)


@pytest.mark.parametrize("name", BUILDERS)
def test_workers_give_the_single_processs_logits_in_plain_torch(workers, folders, name):
    compare(workers, folders[name], 2, 2, kernels=False)


def test_workers_give_the_same_tokens_when_steps_overlap_and_verify_drafts(workers, folders):
    samplings = [SamplingParams(24, temperature=t, logit_bias={7: 40.0, 8: 39.0}) for t in (0, 1)]
    requests = [GenerateRequest("", [7] * 20, [], sampling) for sampling in samplings]
    expected = list(map(ids, run(start(load_engine, folders["llama"]), *requests)))
    with workers.loader() as load:
        engine = start(load, folders["llama"], 2, 2, speculate=3)
        engine.runner.overlaps = True
        assert list(map(ids, run(engine, *requests))) == expected
    assert engine.scheduler.accepted_tokens


def test_workers_score_a_prompt_as_transformers_does(workers, folders):
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folders["gemma"], dtype="float32")
    with workers.loader() as load:
        engine = start(load, folders["gemma"], 2, 2)
        [updates] = run(engine, GenerateRequest("", PROMPT[:100], [], SamplingParams(2), prompt_logprobs=2))
    assert_scored(updates, PROMPT[:100], reference, 2)


@pytest.mark.parametrize(("format", "kernels"), [("int8", False), ("int4", True)])
def test_workers_give_the_single_processs_logits_quantised_and_with_an_adapter(
    workers, tmp_path, format, kernels
):
    base = tiny.idefics3(tmp_path / "base", {"intermediate_size": 192})  # the cut goes through a group
    adapter(base, tmp_path / "a")
    compare(workers, base, 2, 2, quantization=format, kernels=kernels, lora=f"a={tmp_path / 'a'}")


def test_an_adapter_that_is_loaded_while_serving_reaches_every_worker(workers, folders, tmp_path):
    oracle = adapter(folders["llama"], tmp_path / "a")
    live = {"allowed_lora_path": tmp_path, "operator_key": "o", "files_url": str(tmp_path / "files")}
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with workers.loader() as load, Stack(folders["llama"], **live, **sizes) as stack:
        stack.encoder(), stack.decoder(load)
        client, body = stack.gateway(), {"lora_name": "a", "lora_path": "a"}
        assert client.http.post(
            "/v1/load_lora_adapter", json=body, headers={"authorization": "Bearer o"}
        ).is_success
        oracle.check(client, conversation(), {"model": "a", "max_tokens": 3})


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_qwen_line_on_four_workers_gives_transformers_answers(workers, tmp_path, model_type):
    oracle = Oracle(qwen(tmp_path, model_type))
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with workers.loader() as load, Stack(tmp_path, step_tokens=100, **sizes) as stack:
        stack.encoder(), stack.decoder(load)
        oracle.check(stack.gateway(), conversation(), {"max_tokens": 3})


@pytest.mark.parametrize(("build", "pipeline"), [(qwen4, 1), (deepseek_ocr2, 2)])
def test_qwen4_and_deepseek_ocr2_on_several_workers_give_the_single_processs_logits(
    workers, tmp_path, build, pipeline
):
    compare(workers, build(tmp_path), 2, pipeline)


@pytest.mark.parametrize(("tensor", "pipeline", "kernels"), [(2, 1, False), (1, 4, True)])
def test_a_quantised_and_adapted_hybrid_divides_even_into_stages_of_one_mixer(
    workers, tmp_path, tensor, pipeline, kernels
):
    base = qwen(tmp_path / "base", "qwen3_5_moe")
    adapter(base, tmp_path / "a", r".*language_model.*_proj(_qkv|_z|_a|_b)?")
    format = "int8" if tensor == 1 else "int4"  # int8 rounds activations in groups, which a cut would move
    compare(workers, base, tensor, pipeline, quantization=format, kernels=kernels, lora=f"a={tmp_path / 'a'}")


@pytest.mark.parametrize(
    ("build", "tensor", "pipeline"),
    [
        (partial(gemma4, kind="small"), 4, 1),
        (partial(gemma4, kind="experts"), 2, 2),
        (glm_ocr, 2, 2),
        (ministral3, 2, 2),
        (internvl, 2, 2),
    ],
    ids=["gemma4-small", "gemma4-experts", "glm-ocr", "ministral3", "internvl"],
)
def test_workers_give_the_single_processs_logits_for_each_other_text_model(
    workers, tmp_path, build, tensor, pipeline
):
    base = build(tmp_path / "base")
    adapter(base, tmp_path / "a", r".*language_model.*(_proj|per_layer_input_gate|per_layer.*_projection)")
    compare(workers, base, tensor, pipeline, quantization="int4", lora=f"a={tmp_path / 'a'}")


def test_a_replica_has_room_for_what_each_of_its_workers_has():
    offers = [
        Capacity(64, 8, 9, [7, 4]),
        Capacity(64, 8, 3, [5, 6], 0, 11),
        Capacity(64, 8, 4, [9, 9], 0, 12),
    ]
    assert common_capacity(offers) == Capacity(64, 8, 3, [5, 4], 0, 11)


def test_a_compressed_checkpoint_on_four_workers_answers_as_its_weights_do(workers, folders, tmp_path):
    oracle = compressed(folders["llama"], tmp_path, {"num_bits": 4, "strategy": "group", "group_size": 24})
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with workers.loader() as load, Stack(tmp_path, speculate=4, step_tokens=64, **sizes) as stack:
        stack.encoder(), stack.decoder(load)
        client = stack.gateway()
        oracle.check_all_paths(client)
        schema = {"type": "object", "properties": {"n": {"enum": ["a" * 30]}}, "required": ["n"]}
        wanted = {
            "type": "json_schema",
            "json_schema": {"name": "n", "schema": schema | {"additionalProperties": False}},
        }
        reply = client.chat(user("a" * 30), response_format=wanted, max_tokens=200)
        assert json.loads(reply["choices"][0]["message"]["content"]) == {"n": "a" * 30}
        assert stack.decoders[0].engine.scheduler.accepted_tokens > 10


def test_each_worker_holds_only_its_part(workers, tmp_path):
    folder = tiny.idefics3(tmp_path, {"hidden_size": 512, "intermediate_size": 2048})
    whole = (folder / "model.safetensors").stat().st_size
    for tensor, pipeline in [(2, 1), (1, 2), (2, 2)]:
        others = workers.pools[: tensor * pipeline - 1]
        before = [pool.submit(held).result() for pool in others]
        with workers.loader() as load:
            start(load, folder, tensor, pipeline, kv_cache_tokens=128)
            after = [pool.submit(held).result() for pool in others]
        assert np.subtract(after, before) == pytest.approx(whole / tensor / pipeline, rel=0.1)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((2, 1), r"tensor-parallel-size 2 .* 9 heads.* do: 1, 3\."),
        ((3, 4), "pipeline-parallel-size 4 .* 30 layers"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused(sizes, message):
    shape = {
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "intermediate_size": 1536,
        "hidden_size": 576,
    }
    with pytest.raises(SetupError, match=message):
        check_divides(transformers.LlamaConfig(num_hidden_layers=30, **shape), *sizes)


def test_a_delta_nets_heads_limit_the_workers():
    with pytest.raises(SetupError, match=r"size 8 .* 4 delta-net key heads.* do: 1, 2, 4\."):
        check_divides(transformers.Qwen3_5TextConfig(linear_num_key_heads=4), 8, 1)


@pytest.mark.parametrize("text", [{}, {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 6}])
def test_layers_that_read_earlier_ones_are_not_put_in_stages(text):
    with pytest.raises(SetupError, match="--pipeline-parallel-size cannot divide"):
        check_divides(transformers.Gemma4TextConfig(**text), 1, 2)


def test_the_launcher_can_check_sizes_without_importing_torch():
    code = "import sys, chiasm_decoder.parallel.sizes; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
