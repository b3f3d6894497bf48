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


def report_of(model, monkeypatch, capsys, *flags):
    monkeypatch.setattr("sys.argv", ["gpu_report.py", model, "--tiny", *flags])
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
    monkeypatch.setattr("chiasm_decoder.runner.sampling.device.uniforms", lambda pairs: [0.0] * len(pairs))
    status, rows = report_of("Qwen3-VL-8B", monkeypatch, capsys)
    checks = {what: result for part, what, result in rows if part == "check"}
    assert status == 1 and checks["the tower's attention"] == "agrees with the reference"
    assert checks["the sampler"].startswith("FAILED") and "ZeroDivisionError" in rows[-1][2]


def test_the_gpu_report_times_torchs_kernels_on_a_simulated_h100(monkeypatch, capsys):
    simulation = pytest.importorskip("tests.gpu.simulated")

    def fewer_layers(config):
        text = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 8}
        tower = config["vision_config"] | {"depth": 1}
        return config | {"text_config": config["text_config"] | text, "vision_config": tower}

    monkeypatch.setattr(gpu_report, "shrunk", fewer_layers)
    monkeypatch.setattr(
        gpu_report, "TINY_LOAD", gpu_report.Load(tokens=2, streams=(2,), prompts=(600,), photos=1, repeats=1)
    )
    monkeypatch.setattr(gpu_report, "check_sampler", lambda _: None)  # which needs values
    with simulation.simulated(simulation.H100, last_wins=True):
        status, rows = report_of("Qwen3.5-35B-A3B-FP8", monkeypatch, capsys, "--device", "cuda")
    assert status == 0, [row for row in rows if "FAILED" in row[2]]
    winners = " ".join(result.partition(",")[0] for part, _, result in rows if part == "kernel, us")
    assert all(name in winners for name in ("varlen_attn", "scaled_mm in blocks", "W8A8", "FlashAttention"))
    assert "Not trying fla-core" in str(rows) or "fla-core" in winners
