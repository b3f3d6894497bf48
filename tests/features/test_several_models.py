"""One gateway in front of a vision-language model and a text-only one."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from chiasm_core.errors import SetupError
from chiasm_core.settings import GatewaySettings
from chiasm_gateway.app import create_app
from tests.support.requests import content, eventually, noise, user
from tests.support.stack import Stack
from tests.support.tiny_text import text_model

ALICE, OPERATOR = ({"authorization": f"Bearer {key}"} for key in ("key-a", "key-o"))


@pytest.fixture(scope="module")
def text_folder(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def stack(tiny_model, text_folder):
    with Stack(tiny_model) as stack:
        stack.encoder(), stack.decoder(), stack.decoder(model=str(text_folder))
        stack.entries = [
            {
                "model": str(tiny_model),
                "served-model-name": "eyes seer",
                "decoder_urls": [stack.decoders[0].url],
            },
            {
                "model": str(text_folder),
                "served_model_name": ["words"],
                "decoder_urls": stack.decoders[1].url,
            },
        ]
        yield stack


def gateway(stack, text=None, **settings):
    client = stack.gateway(wait=False, models=[stack.entries[0], stack.entries[1] | (text or {})], **settings)
    eventually(client.ready)
    return client


@pytest.fixture(scope="module")
def both(stack):
    client = gateway(stack, api_key=["alice:key-a", "key-b"], operator_key="key-o", replica_metrics=True)
    client.http.headers.update(ALICE)
    eventually(lambda: (client.ready()["encoders"], client.ready()["decoders"]) == (1, 2))
    return client


def test_each_model_answers_under_its_own_names_as_it_does_alone(stack, both, text_folder):
    listed = both.http.get("/v1/models").json()["data"]
    assert [(entry["id"], entry["architecture"]) for entry in listed] == [
        ("eyes", "Idefics3ForConditionalGeneration"),
        ("seer", "Idefics3ForConditionalGeneration"),
        ("words", "LlamaForCausalLM"),
    ]
    assert listed[2]["root"] == text_folder.name
    alone = stack.gateway(wait=False, model=str(text_folder), decoder_urls=[stack.decoders[1].url])
    answers = {
        name: content(both.chat(user("Hello"), model=name)) for name in ("eyes", "seer", "words", None)
    }
    assert answers["eyes"] == answers["seer"] == answers[None] != answers["words"]
    assert answers["words"] == content(alone.chat(user("Hello")))
    assert both.chat(user(noise(40, 40), "What?"), model="eyes")["model"] == "eyes"
    assert "eyes, seer, words" in both.post(user("Hello"), model="other").json()["error"]["message"]
    assert both.ready()["models"]["words"] == alone.ready() == {"encoders": 0, "decoders": 1}


def test_a_text_only_model_refuses_an_image_and_names_the_part(both):
    reply = both.post(user("What?", noise(40, 40)), model="words")
    assert reply.status_code == 400 and "reads only text" in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"].startswith("messages[0].content[1]")


def test_requests_for_a_model_that_is_down_cannot_starve_the_other(stack):
    gone = stack.decoder()
    gone.stop()
    stack.decoders.remove(gone)
    client = gateway(stack, {"decoder_urls": [gone.url], "failover_seconds": 3}, max_requests=8)
    assert client.http.get("/ready?model=words").status_code == 503
    assert client.http.get("/ready?model=seer").json() == {"encoders": 1, "decoders": 1}
    with ThreadPoolExecutor(8) as threads:
        waiting = [threads.submit(client.post, user("Hello"), model="words") for _ in range(8)]
        eventually(lambda: sum(request.done() for request in waiting) >= 2)
        assert client.chat(user("Hello"), model="eyes")["choices"]
    assert sorted(request.result().status_code for request in waiting) == [429] * 2 + [503] * 6


def test_usage_is_counted_by_key_and_model_and_only_the_operator_sees_key_names(both, caplog):
    def report(headers):
        return both.http.get("/metrics", headers=headers).text

    def counts():
        samples = [s for family in text_string_to_metric_families(report(OPERATOR)) for s in family.samples]

        def counted(name, **labels):
            return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

        return [
            counted("chiasm_key_tokens_total", kind="completion", key="alice", model="eyes"),
            counted("chiasm_key_tiles_total", kind="encoded", key="alice", model="eyes"),
            counted("chiasm_key_tokens_total", kind="completion", key="unnamed-2", model="words"),
            counted("chiasm_tokens_total", kind="completion", model="words"),
        ]

    before = counts()
    with caplog.at_level(logging.INFO, "chiasm_core"):
        both.chat(user(noise(20, 20, seed=7)), model="seer", max_tokens=3)
        both.chat(user("Hello"), model="words", max_tokens=5, headers={"authorization": "Bearer key-b"})
        eventually(lambda: "key=unnamed-2 model=words" in caplog.text)
    assert "key=alice model=eyes" in caplog.text
    grown = [after - earlier for after, earlier in zip(counts(), before, strict=True)]
    assert grown[0] == 3 and grown[1] > 0 and grown[2:] == [5, 5]
    assert "alice" not in report(ALICE) + report({"authorization": ""})
    assert both.post(user("Hello"), headers=OPERATOR).status_code == 401


def test_the_gateways_metrics_include_each_models_replicas(both):
    both.chat(user("Hello"), model="words")
    assert both.metric("chiasm_decoder_steps_total", model="words", service="decoder", replica="0") > 0
    text = both.http.get("/metrics").text
    assert 'chiasm_encoder_batches_total{model="eyes",replica="0",service="encoder"}' in text
    assert 'ready_replicas{model="words",service="encoder"' not in text  # or an alert would fire
    assert not both.metric("gen_ai_server_request_duration_seconds_count", service="decoder")


def test_the_operators_defaults_apply_to_their_model_unless_a_request_overrides_them(stack):
    defaults = {
        "override_generation_config": {"max_new_tokens": 3, "temperature": 0},
        "default_chat_template_kwargs": {"greeting": "Well,"},
    }
    client = gateway(stack, defaults)

    def usage(**fields):
        body = {"messages": [user("Hello")], "model": "words", "ignore_eos": True} | fields
        return client.http.post("/v1/chat/completions", json=body).json()["usage"]

    plain = usage(chat_template_kwargs={"greeting": ""}, max_tokens=5)
    assert (usage()["completion_tokens"], plain["completion_tokens"]) == (3, 5)
    assert stack.sequences[-1].sampling.temperature == 0
    assert usage()["prompt_tokens"] == plain["prompt_tokens"] + len("Well,")
    usage(model="eyes", max_tokens=1)
    assert stack.sequences[-1].sampling.temperature == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"override_generation_config": {"max_tokens": 5}}, "cannot set max_tokens.*max_new_tokens"),
        ({"override_generation_config": {"temperature": 9}}, "--override-generation-config sets temperature"),
        ({"default_chat_template_kwargs": {"enable_thinking": "false"}}, "must be true or false"),
        ({"default_chat_template_kwargs": {"messages": []}}, "the server sets this itself"),
        ({"api_key": "alice:same", "operator_key": "same"}, "a key of its own"),
    ],
)
def test_an_operators_setting_that_cannot_work_is_refused_at_start(text_folder, settings, words):
    with pytest.raises(SetupError, match=words):
        create_app(GatewaySettings(model=str(text_folder), **settings))
