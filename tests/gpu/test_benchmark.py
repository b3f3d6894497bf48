import pytest

from benchmarks import engine, gpu_report


def test_the_engine_benchmark_reports_each_target(monkeypatch, capsys):
    small = "--requests 3 --tokens 16 --tiles 2 --repeats 1 --bandwidth 1"
    small += " --batches 1 2 --context 20 --prompts 8 --quantization int4"
    monkeypatch.setattr("sys.argv", ["engine.py", "tiny", *small.split()])
    engine.main()
    rows = [
        line.split(" | ")[1] for line in capsys.readouterr().out.splitlines() if line.startswith("| tiny")
    ]
    assert rows == [
        "tower, 2 tiles a batch, tiles/s",
        "one stream, tokens/s",
        "one stream, % of 1 GB/s",
        "3 mixed requests, tokens/s",
        *["1 decodes", "2 decodes", "a prompt of 8", "2 decodes and a prompt of 8"] * 2,
    ]


def report_of(model, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpu_report.py", model, "--tiny"])
    status = gpu_report.main()
    return status, [line.strip("| ").split(" | ")[1:] for line in capsys.readouterr().out.splitlines()[2:]]


@pytest.mark.parametrize("model", gpu_report.MODELS)
def test_the_gpu_report_times_each_models_tower_and_engine(model, monkeypatch, capsys):
    status, rows = report_of(model, monkeypatch, capsys)
    assert status == 0, rows
    assert [part for part, _, result in rows if "tokens/s" in result] == ["tower"] * 3 + ["engine"] * 5


def test_the_gpu_report_shows_a_wrong_kernel_and_goes_on(fast, monkeypatch, capsys):
    monkeypatch.setattr(gpu_report, "choose_backend", lambda *_, **__: fast)
    monkeypatch.setattr(gpu_report, "seconds", lambda *_: 1)
    monkeypatch.setattr(
        gpu_report, "check_kernels", lambda _: None
    )  # which tests/gpu has already, and is slow
    monkeypatch.setattr(gpu_report.Decoder, "start_engine", lambda _: 1 / 0)
    monkeypatch.setattr("chiasm_decoder.runner.sampling.device.uniform", lambda seed, position: 0.0)
    status, rows = report_of("Qwen3-VL-8B", monkeypatch, capsys)
    checks = {what: result for part, what, result in rows if part == "check"}
    assert status == 1 and checks["the tower's attention"] == "agrees with the reference"
    assert checks["the sampler"].startswith("FAILED") and "ZeroDivisionError" in rows[-1][2]
