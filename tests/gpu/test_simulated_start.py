"""The services' real start and real steps on simulated GPUs, at the widths of published models."""

import logging
from dataclasses import replace

import pytest

pytest.importorskip("triton")

from benchmarks import published_shapes as published
from benchmarks.published_shapes import BLOCK_FP8, quantised
from chiasm.inspection.memory import MemoryPlan, hypothetical_gpu
from chiasm_core.compute.gpu import triton_fused
from chiasm_core.loader import open_checkpoint
from chiasm_decoder.startup import sizing
from chiasm_decoder.startup.loading import load_engine
from chiasm_decoder.startup.memory_share import lasting_share
from tests.gpu.simulated import A100, H100, L4, RTX_4090, Faults, simulated
from tests.gpu.simulated.cards import GIB, Memory
from tests.gpu.simulated.services import generate, serve_a_mixed_load, settings_for, start

FP8_EXPERTS = quantised(published.qwen3_5_35b_a3b(layers=4, depth=1, experts=8), BLOCK_FP8)
CASES = {
    "Qwen3-VL-8B on an RTX 4090": (published.qwen3_vl_8b(layers=2, depth=2), RTX_4090, None),
    "Qwen3.5-35B-A3B-FP8 on an H100": (FP8_EXPERTS, H100, 16),
    "gemma-4-31B on an A100": (published.gemma4_31b(layers=2, depth=1), A100, 16),
    "Qwen3.8-Flash-Next on an H100": (published.qwen3_8_flash_next(layers=4, depth=1, experts=16), H100, 16),
    "DeepSeek-OCR 2 on an L4": (published.deepseek_ocr2(layers=2, depth=3, experts=8), L4, 16),
}


def plan_for(settings, card):
    return MemoryPlan(open_checkpoint(settings), settings, hypothetical_gpu(settings, card.total_memory))


@pytest.fixture
def measured(monkeypatch):
    """The working memory that each start's profile finds."""
    found, peak_bytes = [], sizing.peak_bytes
    monkeypatch.setattr(sizing, "peak_bytes", lambda *given: found.append(peak_bytes(*given)) or found[-1])
    return found


@pytest.mark.parametrize("case", CASES)
def test_a_published_model_serves_with_no_fault_in_the_memory_that_inspect_expects(case, tmp_path, measured):
    config, card, max_sequences = CASES[case]
    flags = {"max_sequences": max_sequences} if max_sequences else {}  # each CUDA graph takes time
    with simulated(card, last_wins=True) as gpu:  # the last candidates are the libraries' kernels
        plan = plan_for(settings := settings_for(config, tmp_path, **flags), card)
        services = start(gpu, settings)
        serve_a_mixed_load(services)
    assert measured[0] <= plan.step_bytes <= 2 * measured[0]
    least = 0.5 if "DeepSeek" in case else 0.7  # that tower encodes one tile of a batch at a time
    assert least * plan.batch_bytes <= services.encoder_bytes - plan.tower_bytes <= plan.batch_bytes


def test_all_of_qwen3_5_9b_starts_on_an_l4_with_what_inspect_says(tmp_path, caplog):
    with simulated(L4) as gpu, caplog.at_level(logging.INFO):
        plan = plan_for(settings_for(published.qwen3_5_9b(), tmp_path), L4)
        settings = settings_for(published.qwen3_5_9b(), tmp_path, mm_processor_kwargs=plan.image_bound)
        engine = start(gpu, settings).engine
        generate(engine, [995] * 8)
        assert gpu.memory.free > GIB / 2
    told, sequences = plan.summary(), plan.pools.concurrent(engine.capacity)
    assert 8 <= told["sequences"] <= sequences <= told["sequences"] + 1 and not engine.scheduler.preemptions
    assert 8192 <= told["context"] <= engine.capacity.context <= 1.1 * told["context"]
    assert (
        f"{sequences} sequences of 1000 tokens" in caplog.text and "--memory-fraction is 0.96" in caplog.text
    )


def test_the_fallback_to_plain_torch_starts_at_a_long_context_and_says_what_runs(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.delattr(triton_fused, "rotate_and_store")
    with (
        pytest.raises(Faults, match="silent fallback"),
        simulated(A100) as gpu,
        caplog.at_level(logging.INFO),
    ):
        settings = settings_for(published.qwen3_vl_8b(layers=1), tmp_path)
        engine = load_engine(open_checkpoint(settings), settings)
        generate(engine, [5000, 20])
    assert len(gpu.faults) == 1 and engine.capacity.context == 262_144
    assert "text model (cuda:0, bfloat16, plain torch)" in caplog.text


SMALL = {"max_model_len": 65536, "max_sequences": 1, "step_tokens": 64}


def test_the_host_waits_for_each_chunk_of_a_long_prompt_so_that_the_watchdog_sees_progress(tmp_path):
    with simulated(L4) as gpu:
        settings = settings_for(published.qwen3_vl_8b(layers=1), tmp_path, **SMALL)
        engine, gpu.waits = load_engine(open_checkpoint(settings), settings), 0
        generate(engine, [640], max_tokens=1)
    assert gpu.waits == engine.steps == 10


def test_a_replica_that_starts_later_or_again_gets_the_same_share_of_a_gpu(tmp_path):
    def replica():
        settings = settings_for(published.qwen3_vl_8b(layers=4), tmp_path, **SMALL | {"max_model_len": None})
        return load_engine(open_checkpoint(settings), settings, lasting_share("cuda", 2, tmp_path))

    card = replace(L4, total_memory=12 * GIB)
    with simulated(card) as gpu:
        first = replica()
        gpu.new_process()
        held_by_first = gpu.memory.others
        second = replica()
        gpu.memory = Memory(card.total_memory, others=held_by_first)  # the second has died
        assert first.capacity == second.capacity == replica().capacity
    assert first.capacity.context < 262_144  # so that memory is what limits it
