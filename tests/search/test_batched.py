"""The search routes in the Batch API."""

import pytest

from tests.api.test_batches import api, line, results, submit
from tests.support.stack import served

TEXTS = ["A lighthouse on a cliff. " * 8, "A cat."]  # the first is longer than a background step's budget


@pytest.mark.parametrize(
    ("model", "url", "body", "field", "value"),
    [
        ("embedder", "/v1/embeddings", {"input": TEXTS}, "data", "embedding"),
        ("reranker", "/v1/rerank", {"query": "Which?", "documents": TEXTS}, "results", "relevance_score"),
    ],
)
def test_a_batch_gives_what_a_live_request_does(request, tmp_path, model, url, body, field, value):
    with served(request.getfixturevalue(model).folder, files_url=str(tmp_path)) as client, api(client) as own:
        batch, [record], _ = results(own, submit(own, [line("a", body, url)], url))
        live = client.http.post(url, json=body).json()
    for batched, expected in zip(record["response"]["body"][field], live[field], strict=True):
        assert batched[value] == pytest.approx(expected[value], abs=1e-5)
    assert batch.usage.total_tokens == live["usage"]["total_tokens"]
