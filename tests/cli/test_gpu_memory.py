"""How many sequences published models run on common GPUs: `chiasm inspect` against the scheduler."""

import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks import published_shapes as published
from benchmarks.published_shapes import BLOCK_FP8, quantised
from chiasm import image_bound
from chiasm.flags import as_environment
from chiasm.inspection.command import inspect
from chiasm.inspection.memory import MemoryPlan, hypothetical_gpu
from chiasm.inspection.options import InspectSettings
from chiasm_core.checkpoint.compression import read_compression
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import DecoderSettings, ServeSettings
from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.scheduling.scheduler import Scheduler
from chiasm_decoder.startup.memory_share import usable_memory
from tests.decoder.test_pages import drain
from tests.decoder.test_scheduler import sequence_of
from tests.support.tiny import save_config

GIB = 2**30


@pytest.fixture(autouse=True)
def own_cache_folder(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("chiasm_core.loader.cache_folder", lambda: folder)


def settings_for(config, folder, **flags):
    return InspectSettings(model=save_config(config, folder), load_format="dummy", dtype="auto", **flags)


def plan_for(config, folder, gibibytes, **flags):
    settings = settings_for(config, folder, **flags)
    return MemoryPlan(open_checkpoint(settings), settings, hypothetical_gpu(settings, int(gibibytes * GIB)))


def scheduler_of(plan):
    windows = [group.window for group in plan.pools.shape.kv_cache_groups]
    return Scheduler(KVCacheManager.of(plan.capacity, windows), plan.capacity)


@pytest.mark.parametrize(
    ("config", "gibibytes", "wanted"),
    [
        (published.qwen3_5_9b(), 22, 8),
        (published.qwen3_5_9b(), 23.5, 16),
        (published.qwen3_5_35b_a3b(), 79, 32),
        (quantised(published.qwen3_5_35b_a3b(), BLOCK_FP8), 79, 192),
    ],
)
def test_qwen3_5_runs_as_many_sequences_as_inspect_says_with_no_preemption(
    config, gibibytes, wanted, tmp_path
):
    plan = plan_for(config, tmp_path, gibibytes)
    told, scheduler = plan.summary(), scheduler_of(plan)
    assert told["fits"] and told["context"] >= 8192 and told["sequences"] >= wanted
    sequences = [sequence_of([n] * 800, max_tokens=200) for n in range(told["sequences"] + 3)]
    assert drain(scheduler, sequences) == told["sequences"] and not scheduler.preemptions
    assert drain(scheduler, [sequence_of([0, 1] * (told["context"] // 2 - 1), max_tokens=2)]) == 1


@pytest.mark.parametrize("max_tokens", [300, 100_000], ids=["bounded", "ended by a stop token"])
def test_gemma4_31b_computes_its_tokens_about_once(max_tokens, tmp_path):
    plan = plan_for(published.gemma4_31b(), tmp_path, 79)
    scheduler, sequences = (
        scheduler_of(plan),
        [sequence_of([n] * 600, max_tokens=max_tokens) for n in range(64)],
    )
    update = scheduler.update

    def stop_at_900_tokens(output):
        update(output)
        for sequence in [each for each in scheduler.running if len(each.tokens) == 900]:
            scheduler.finish(sequence)

    scheduler.update = stop_at_900_tokens
    assert drain(scheduler, sequences) >= plan.summary()["sequences"] - 1 >= 9
    assert scheduler.computed_tokens <= 1.05 * 64 * 900 and plan.capacity.context >= 8192


@pytest.mark.parametrize(("memory", "fits"), [("22GiB", True), ("19GiB", False)])
def test_inspect_prints_json(memory, fits, tmp_path, capsys):
    inspect(settings_for(published.qwen3_5_9b(), tmp_path, memory=memory, json=True))
    told = json.loads(capsys.readouterr().out)
    assert (told["fits"], told["context"] > 0, told["sequences"] > 0, not told["error"]) == (fits,) * 4


def test_a_given_memory_fraction_is_kept_and_the_default_reaches_a_child_process_unset(monkeypatch):
    assert usable_memory(20 * GIB, 17 * GIB, DecoderSettings(memory_fraction=0.9), True) == 18 * GIB
    for name, value in as_environment(ServeSettings(), DecoderSettings).items():
        monkeypatch.setenv(name, value)
    assert usable_memory(20 * GIB, 16 * GIB, DecoderSettings(), True) == 19 * GIB
    assert usable_memory(20 * GIB, 2 * GIB, DecoderSettings(), True) == 18 * GIB


@pytest.mark.parametrize(
    ("gibibytes", "flags", "bound"),
    [
        (22, {}, {"max_pixels": 2048**2}),
        (79, {}, {}),
        (22, {"max_model_len": 2048}, {}),  # the encoder reserves only for an image that fits this context
        (22, {"mm_processor_kwargs": {"max_pixels": 4096**2}}, {}),
    ],
)
def test_the_largest_image_shrinks_only_by_default_and_on_a_small_gpu(
    gibibytes, flags, bound, tmp_path, monkeypatch
):
    settings = settings_for(published.qwen3_5_9b(), tmp_path, **flags)
    checkpoint, card = open_checkpoint(settings), SimpleNamespace(total_memory=gibibytes * GIB)
    monkeypatch.setattr(image_bound.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="[N/A]"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert image_bound.gpu_bound(checkpoint, settings) == bound


def test_inspect_counts_the_layers_that_gptq_leaves_unquantised(tmp_path):
    gptq, config = (
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        published.qwen3_5_9b(layers=4, depth=1),
    )
    dynamic = {"lm_head": {}, "-:.*self_attn.*": {}, "-:.*visual.*": {}}
    whole, partly = (
        plan_for(quantised(config, x), tmp_path, 79).text_bytes for x in (gptq, gptq | {"dynamic": dynamic})
    )
    attention = 4096 * 256 * (2 * 16 + 4 + 4 + 16)
    assert partly - whole == attention * (2 - 0.5 - 8 / 128)


def test_a_list_of_unquantised_modules_matches_whole_names():
    names = ["model.language_model.layers.1.mlp.gate", "linear_attn", "re:.*down_proj$"]
    quantises = read_compression(BLOCK_FP8 | {"modules_to_not_convert": names}).quantises
    layers = ["1.mlp.gate", "0.linear_attn.out_proj", "3.mlp.down_proj", "1.mlp.gate_proj", "11.mlp.gate"]
    assert [quantises(f"layers.{name}") for name in layers] == [False, False, False, True, True]
