"""`chiasm verify` on pooling checkpoints, and the example that searches PDFs through one gateway."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.api.test_pdfs import page, pdf, rendered
from tests.cli.test_verify import run  # noqa: F401
from tests.support.requests import content, eventually, user
from tests.support.stack import Stack
from tests.support.tiny_search import IMAGE, QUERY_INSTRUCTION, embedding_prompt


@pytest.mark.parametrize("kind", ["embedder", "reranker", "colqwen"])
def test_verify_compares_vectors_or_scores(run, request, kind):  # noqa: F811
    status, output = run(request.getfixturevalue(kind).folder)
    assert status == 0 and output.count("largest difference") == 3, output


def test_verify_fails_for_other_vectors(run, embedder):  # noqa: F811
    status, output = run(embedder.folder, otherwise={"quantization": "int4"})
    assert status == 1 and "FAILED: unit vectors" in output


def test_the_example_answers_from_the_best_pages(
    embedder, reranker, tiny_model, tmp_path, monkeypatch, capsys
):
    (folder := tmp_path / "pdfs").mkdir()
    colours = [(n % 6 / 5, n % 2, n % 4 / 5) for n in range(10)]
    for name, own in (("a.pdf", colours[:4]), ("b.PDF", colours[4:])):
        (folder / name).write_bytes(pdf(*(page(b"%g %g %g" % colour) for colour in own)))
    labels = [f"a.pdf, page {n}" for n in range(1, 5)] + [f"b.PDF, page {n}" for n in range(1, 7)]
    images = [rendered(tuple(round(255 * level) for level in colour)) for colour in colours]
    query = embedder.vectors(embedding_prompt("Why?", QUERY_INSTRUCTION))[-1]
    nearest = np.argsort([-query @ embedder.vectors(embedding_prompt(IMAGE), x)[-1] for x in images])[:8]
    best = sorted(nearest, key=lambda n: -reranker.logit("Why?", IMAGE, images[n]))[:2]

    with Stack(tiny_model, pdf_dpi=72, max_model_len=1024, files_url=str(tmp_path / "files")) as stack:
        models = []
        for name, path in {"chat": tiny_model, "embed": embedder.folder, "rerank": reranker.folder}.items():
            encoder, decoder = stack.encoder(model=str(path)), stack.decoder(model=str(path))
            urls = {"encoder_urls": [encoder.url], "decoder_urls": [decoder.url]}
            models.append({"model": str(path), "served_model_name": [name]} | urls)
        client = stack.gateway(wait=False, models=models)
        eventually(lambda: (client.ready() or {}).get("decoders") == 3)
        monkeypatch.setenv("CHIASM_URL", client.url)
        monkeypatch.setattr(sys, "argv", ["ask_pdfs.py", str(folder), "Why?"])
        runpy.run_path(str(Path(__file__).parents[2] / "examples/ask_pdfs.py"))
        *found, answer = capsys.readouterr().out.split("\n", 2)
        expected = client.chat(user(*(images[n] for n in best), "Why?"), max_tokens=200, ignore_eos=False)
        refusal = client.http.post("/v1/embeddings", json={"model": "chat", "input": "Why?"})
    assert [line.split("  ")[1] for line in found] == [labels[n] for n in best]
    assert answer == content(expected) + "\n"
    assert refusal.status_code == 400 and "/v1/embeddings is served by embed" in refusal.text
