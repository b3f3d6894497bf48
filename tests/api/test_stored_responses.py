"""Stored responses: `previous_response_id`, `item_reference`, retrieval and deletion."""

import json
import time
from functools import cache

import openai
import pytest

from chiasm.launcher import free_ports
from chiasm_gateway.serving.response_store import SIBLING_PATH
from tests.support.requests import noise, picture, saved
from tests.support.script import scripted
from tests.support.stack import served
from tests.support.thinking import TEMPLATES, xml_call

SHORT = {"model": "tiny", "temperature": 0, "max_output_tokens": 4}
SCORED = SHORT | {"include": ["message.output_text.logprobs"], "reasoning": {"effort": "none"}}
AGAIN = [{"role": "user", "content": "Again."}]


@pytest.fixture(scope="module")
def stack(thinking_model):
    with served(thinking_model, chat_template=TEMPLATES["xml"], served_model_name=["tiny"]) as client:
        client.stack.default = client
        yield client.stack


@cache
def api(client, key="A"):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=key, max_retries=0).responses


def shown(url):
    parts = [
        {"type": "input_image", "image_url": url, "detail": "low"},
        {"type": "input_text", "text": "What?"},
    ]
    return [{"role": "user", "content": parts}]


def screenshot(seed):
    return shown(picture(noise(40, 40, seed))["image_url"]["url"])


def essence(response):
    return response.usage.input_tokens, response.output[-1].content[0].logprobs


def miss(responses, previous, words="is not stored"):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        responses.create(input=AGAIN, previous_response_id=previous.id, **SHORT)
    assert caught.value.code == "previous_response_not_found"


def test_a_chain_of_responses_equals_the_whole_history_without_earlier_instructions(stack):
    responses, history, previous = api(stack.default), [], None
    for seed in range(4):
        fields = SCORED | {"instructions": f"Turn {seed}.", "extra_body": {"keep_images": 2}}
        previous = responses.create(
            input=screenshot(seed), previous_response_id=previous and previous.id, **fields
        )
        whole = responses.create(input=history + screenshot(seed), store=False, **fields)
        assert essence(previous) == essence(whole)
        history += [*screenshot(seed), *previous.output]
    miss(responses, whole)


def test_streamed_reasoning_and_calls_can_be_referred_to_as_soon_as_the_response_completes(stack):
    responses = api(stack.default)
    fields = SHORT | {"tools": [{"type": "function", "name": "ping", "parameters": {}}]}
    with scripted(stack.default, "Hm.</think>Well." + xml_call("ping")):
        stream = responses.create(input=AGAIN, stream=True, **fields | {"max_output_tokens": 80})
        first = next(event.response for event in stream if event.type == "response.completed")
    assert responses.retrieve(first.id) == first and len(first.output) == 3
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "pong"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output[:2]]
    forms = [
        {"input": [*AGAIN, *first.output, result]},
        {"input": [*AGAIN, *references, {"id": first.output[2].id}, result]},
        {"input": [result], "previous_response_id": first.id},
    ]
    prompts = []
    for form in forms:
        responses.create(**form, **fields)
        prompts.append(stack.sequences[-1].request.prompt)
    assert prompts[0] == prompts[1] == prompts[2]


def test_an_image_by_url_is_kept_as_it_was_read(stack, tmp_path):
    responses, path = api(stack.gateway(allowed_media_path=tmp_path)), tmp_path / "screen.png"
    path.write_bytes(saved(noise(40, 40, 0)))
    first = responses.create(input=shown(path.as_uri()), **SCORED)
    path.write_bytes(saved(noise(40, 40, 1)))
    second = responses.create(input=AGAIN, previous_response_id=first.id, **SCORED)
    assert essence(second) == essence(
        responses.create(input=[*screenshot(0), *first.output, *AGAIN], **SCORED)
    )


@pytest.fixture(params=["redis", "siblings"])
def two_gateways(request, stack):
    keys = {"api_key": ["a:A", "b:B"]}
    if request.param == "redis":
        return [stack.gateway(redis_url=request.getfixturevalue("redis_server").url, **keys) for _ in "12"]
    ports = list(free_ports(2))
    return [stack.gateway(own_port=port, sibling_ports=ports, secret="s", **keys) for port in ports]


def test_a_conversation_goes_on_through_any_gateway_and_for_its_tenant_alone(two_gateways):
    one, two = map(api, two_gateways)
    first = one.create(input=screenshot(0), **SCORED)
    second = two.create(input=AGAIN, previous_response_id=first.id, **SCORED)
    third = one.create(input=AGAIN, previous_response_id=second.id, **SCORED)
    whole = [*screenshot(0), *first.output, *AGAIN, *second.output, *AGAIN]
    assert essence(third) == essence(two.create(input=whole, **SCORED))
    stranger = api(two_gateways[0], "B")
    miss(stranger, first)
    for attempt in (stranger.retrieve, stranger.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    with pytest.raises(openai.BadRequestError, match="store: false"):
        stranger.create(input=[{"id": first.output[0].id}], **SHORT)
    assert two_gateways[0].http.post(SIBLING_PATH).status_code in (401, 404)
    assert two.retrieve(first.id) == first
    two.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        one.retrieve(first.id)
    miss(one, third, f"{first.id}', which is part of this conversation")


def test_redis_keeps_a_conversation_for_an_hour_after_its_last_use_and_an_outage_is_no_miss(
    stack, redis_server
):
    responses, redis = api(stack.gateway(redis_url=redis_server.url)), redis_server.client
    responses.create(input=AGAIN, store=False, **SHORT)
    assert not redis.keys()
    first = responses.create(input=AGAIN, **SHORT)
    for key in redis.keys():  # noqa: SIM118
        redis.expire(key, 100)
    responses.create(input=AGAIN, previous_response_id=first.id, store=False, **SHORT)
    assert [3500 < redis.ttl(key) <= 3600 for key in redis.keys()] == [True, True]  # noqa: SIM118
    redis_server.kill()
    for attempt in (responses.retrieve, responses.delete):
        with pytest.raises(openai.InternalServerError, match="Redis"):
            attempt(first.id)


def test_a_response_in_memory_expires_and_a_history_has_the_limits_of_a_request(stack):
    responses = api(stack.gateway(stored_response_seconds=1))
    first = responses.create(input=AGAIN, **SHORT)
    time.sleep(1.1)
    miss(responses, first, "not been used for 1 s")
    responses = api(stack.gateway(max_messages=4, max_body_bytes=len(json.dumps(screenshot(0))) + 200))
    for turn, flag in ((AGAIN, "--max-messages"), (screenshot(0), "--max-body-bytes")):
        second = responses.create(
            input=turn, previous_response_id=responses.create(input=turn, **SHORT).id, **SHORT
        )
        with pytest.raises(openai.APIStatusError, match=flag):
            responses.create(input=AGAIN, previous_response_id=second.id, **SHORT)


def test_a_flag_stores_nothing(stack, redis_server):
    responses = api(stack.gateway(store_responses=False, redis_url=redis_server.url))
    first = responses.create(input=AGAIN, store=True, **SHORT)
    assert first.store is False and not redis_server.client.keys()
    miss(responses, first, "--no-store-responses")
