"""Tests that need a real GPU, and are skipped without one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.gpu.download import Downloads
from chiasm_core.compute.gpu.graphs import Recorder
from chiasm_core.compute.gpu.tuning import fastest
from chiasm_core.compute.memory import peak_bytes
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.startup.loading import load_engine
from chiasm_encoder.towers.gpu_checks import record_and_check
from tests.decoder.test_engine import run, sequence_of
from tests.gpu.test_towers import encoders, tiles_of
from tests.support import tiny_gemma3

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAST = f"cuda:{torch.cuda.device_count() - 1}"  # not a new thread's default, if there are several


def in_a_thread(work, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *args).result()


@pytest.fixture(autouse=True)
def current_device_restored():
    with torch.cuda.device(0):
        yield


def test_a_decoder_passes_its_checks_and_answers_from_another_thread(tmp_path, caplog):
    settings = DecoderSettings(
        device=LAST, dtype="auto", max_model_len=512, kv_cache_tokens=4096, max_sequences=6
    )
    engine = load_engine(Checkpoint.open(str(tiny_gemma3.gemma3(tmp_path))), settings)
    assert engine.model.backend.triton, "it fell back to plain torch"
    assert not [record for record in caplog.records if "failed" in record.getMessage()]
    answers = in_a_thread(run, engine, [sequence_of(engine.model, number) for number in range(5)])
    assert [len(answer) for answer in answers] == [40] * 5


def test_a_tower_replays_from_another_thread(tiny_model):
    size, encoder = encoders(tiny_model, choose_backend(LAST))
    record_and_check(encoder, size, 4)
    tiles = tiles_of([size] * 4)
    torch.testing.assert_close(in_a_thread(encoder, tiles), encoder.without_graph(tiles))


def test_a_cuda_graphs_idle_memory_counts_toward_the_peak(fast):
    def scratch():
        return torch.ones(2**26, device=fast.device).sum()

    def work():
        replay = Recorder(fast).record(scratch)
        return scratch(), replay

    assert peak_bytes(fast, work) >= 2 * 2**28


def test_a_download_is_intact_although_later_work_wants_its_device_memory(fast):
    downloads, waits = Downloads(fast), []
    for number in range(8):
        waits.append(downloads.start([torch.full((2**24,), number, device=fast.device)]))
    for number, wait in enumerate(waits):
        [rows] = wait()
        assert rows.is_pinned() and (rows == number).all()


def test_the_autotuner_picks_the_kernel_that_does_less_work(fast, monkeypatch, tmp_path):
    monkeypatch.setattr("chiasm_core.compute.gpu.tuning.choices_folder", lambda _: tmp_path)
    x = torch.ones(4, 2**24, device=fast.device)
    candidates = {"all": lambda: x.mean(1, keepdim=True), "one": lambda: x[:, :1].clone()}
    assert fastest(fast, "a test", candidates, x[:, :1]) == "one"
