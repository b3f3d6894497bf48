import logging
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from chiasm_core.telemetry import add_request_id, start_tracing
from chiasm_decoder import autoscaling
from tests.deploy.files import ROOT, alerts, dashboard_queries, scaler_query
from tests.support.requests import eventually, noise, user
from tests.support.stack import served

METRIC = r"\b(?:chiasm|gen_ai_server|process)_[a-z_]+"


@pytest.fixture(scope="module")
def spans():
    """What a collector has been sent over OTLP/HTTP."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            batch = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            received.extend(s for r in batch.resource_spans for scope in r.scope_spans for s in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        patch.setenv("NO_PROXY", "127.0.0.1")
        # A process can set its provider only once, and other tests must not inherit this one.
        patch.setattr(
            trace, "set_tracer_provider", lambda made: patch.setattr(trace, "_TRACER_PROVIDER", made)
        )
        patch.setattr("chiasm_core.telemetry.tracer", trace.get_tracer("chiasm"))
        start_tracing("test")
        yield received
        trace.get_tracer_provider().shutdown()
        server.shutdown()


@pytest.fixture(scope="module")
def client(tiny_model, spans):
    with served(tiny_model, operator_key="operator") as client:
        client.chat(user(noise(70, 40), "Hello"))
        yield client


def exported(client):
    urls = [client.url, client.stack.encoders[0].url, client.stack.decoders[0].url]
    pages = [
        httpx.get(f"{url}/metrics", headers={"authorization": "Bearer operator"}, trust_env=False).text
        for url in urls
    ]
    return [sample for page in pages for f in text_string_to_metric_families(page) for sample in f.samples]


def test_every_metric_and_label_that_is_queried_is_exported(client):
    samples = exported(client)
    for query in [scaler_query(), *dashboard_queries(), *(rule["expr"] for rule in alerts())]:
        labels = {"namespace", "job", "pod"}  # Prometheus adds these
        for name in re.findall(METRIC, query):
            found = [sample for sample in samples if sample.name == name]
            assert found, name
            labels.update(*(sample.labels for sample in found))
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert {*grouped, *re.findall(r"(\w+)!?=", query)} <= labels, query


def test_every_metric_in_the_manual_is_exported(client):
    names = {sample.name.removesuffix("_bucket") for sample in exported(client)}
    assert set(re.findall(f"`({METRIC})`", (ROOT / "docs/observability.md").read_text())) - names == set()


def test_one_trace_spans_the_three_services_and_continues_the_callers(client, spans):
    trace_id, parent = "ab" * 16, "cd" * 8
    client.chat(user(noise(70, 40, 1), "A secret"), headers={"traceparent": f"00-{trace_id}-{parent}-01"})

    def mine():
        return {span.name: span for span in spans if span.trace_id.hex() == trace_id}

    names = {"POST /v1/chat/completions", "encode", "POST /encode", "POST /generate"}
    eventually(lambda: names <= mine().keys())
    found = mine()
    assert found["POST /v1/chat/completions"].parent_span_id.hex() == parent
    assert found["POST /encode"].parent_span_id in {s.span_id for s in spans if s.name == "encode"}
    assert "A secret" not in str(found)


def test_every_reply_has_a_request_id_of_its_own(client):
    replies = [
        client.post(user("Hello")),
        client.post(user("Hello"), stream=True),
        client.post(),
        *(client.http.get(path) for path in ("/v1/models", "/health", "/ready", "/metrics", "/nowhere")),
    ]
    assert {reply.status_code for reply in replies} == {200, 400, 404}
    assert len({reply.headers["x-request-id"] for reply in replies}) == len(replies)


def test_a_callers_request_id_comes_back_and_is_in_all_three_services_log_lines(client, caplog):
    caplog.set_level(logging.DEBUG, "chiasm_core")
    caplog.handler.addFilter(add_request_id)
    reply = client.post(user(noise(70, 40, 2), "Hello"), headers={"x-request-id": "mine-1"})
    assert reply.headers["x-request-id"] == "mine-1"

    def paths():
        # An earlier request's line may have come before the filter, and has no id.
        mine = [record for record in caplog.records if getattr(record, "request_id", None) == "mine-1"]
        return {record.getMessage().split()[0] for record in mine}

    eventually(lambda: paths() >= {"/v1/chat/completions", "/encode", "/generate"})
    caplog.handler.removeFilter(add_request_id)


def test_server_timing_names_the_stages_that_a_request_went_through(client):
    def stages(*parts):
        return set(re.findall(r"(\w+);dur=[\d.]+", client.post(user(*parts)).headers["server-timing"]))

    assert stages(noise(70, 40, 3)) == {"read", "tokenize", "cut", "encode", "prefill", "decode", "total"}
    assert "encode" not in stages("Hello")


def test_a_decoder_reports_no_load_once_its_answers_have_ended(client):
    thread = client.stack.decoders[0].decoder.engine_thread
    assert eventually(lambda: autoscaling.load(thread) == {"sequences": 0, "kv_usage": 0})
