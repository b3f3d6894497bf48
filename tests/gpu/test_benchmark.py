from benchmarks import engine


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
