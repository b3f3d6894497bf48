import datetime
import enum
import json
import time
import uuid
from typing import Literal

import pytest
from openai import OpenAI
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from tests.support.requests import content, noise, tiles, user
from tests.support.stack import served


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model, decoders=2, max_schema_bytes=400_000) as client:
        yield client


@pytest.fixture(scope="module")
def favour(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    return lambda text, bias=100: dict.fromkeys(tokenizer.encode(text, add_special_tokens=False), bias)


def shaped(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema} | fields}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def ask(client, schema, *parts, **fields):
    return client.chat(user(*parts, "Go."), **{"response_format": shaped(schema), "max_tokens": 900} | fields)


def streamed(events):
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events if event)


WORDS = record(a={"type": "string", "minLength": 60, "maxLength": 60})


class Colour(enum.Enum):
    red = "red"


class Cat(BaseModel):
    kind: Literal["cat"]
    colour: Colour = Field(Colour.red, description="Its fur.")


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str | None = Field(max_length=3)


class Pet(BaseModel):
    id: uuid.UUID
    born: datetime.date = Field(json_schema_extra={"pattern": "^2020-01-"})
    animal: Cat | Dog = Field(discriminator="kind")


def test_openais_client_parses_a_pydantic_model(client):
    with OpenAI(base_url=f"{client.url}/v1", api_key="none") as openai:
        reply = openai.chat.completions.parse(model="", messages=[user("Go.")], response_format=Pet, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Pet)


def test_a_schema_as_zod_writes_it_is_enforced(client):
    mail = {"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$", "maxLength": 9}
    counts = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False}
    key = {"type": "string", "format": "cuid", "const": "k", "default": "k"}
    schema = record(mail=mail, counts=counts, format=key) | {
        "$schema": "http://json-schema.org/draft-07/schema#"
    }
    answer = json.loads(content(ask(client, schema)))
    assert "@" in answer.pop("mail")
    assert answer == {"counts": {}, "format": "k"}


def test_json_object_gives_an_object(client, favour):
    reply = client.chat(user("Go."), response_format={"type": "json_object"}, logit_bias=favour("}"))
    assert (json.loads(content(reply)), reply["choices"][0]["finish_reason"]) == ({}, "stop")


def test_merged_objects_keep_each_others_properties(client, favour):
    schema = {"allOf": [record(a={"const": 1}), record(b={"const": 2})]}
    assert json.loads(content(ask(client, schema, logit_bias=favour("}")))) == {"a": 1, "b": 2}


@pytest.mark.parametrize("space", [" ", "\n", "\n \t"])
def test_json_finishes_even_if_the_model_prefers_whitespace(client, favour, space):
    reply = ask(client, record(a={"const": 1}, b={"const": [2]}), logit_bias=favour(space))
    assert json.loads(content(reply)) == {"a": 1, "b": [2]}
    assert content(reply).startswith("{")


def test_stop_strings_and_ignore_eos_leave_json_whole(client, favour):
    fields = {"stop": ['"', "}"], "ignore_eos": True, "logit_bias": favour("<end_of_utterance>")}
    assert json.loads(content(ask(client, record(a={"const": "b"}), **fields))) == {"a": "b"}
    assert json.loads(content(ask(client, {"type": "integer", "minimum": 100}, **fields))) >= 100


def test_split_characters_and_typed_control_tokens_stream_as_text(client):
    value = "🦊 東京 <image><end_of_utterance>"
    events = client.events(user("Go."), response_format=shaped({"enum": [value]}), max_tokens=200)
    assert json.loads(streamed(events)) == value


def test_each_choice_follows_the_schema_on_its_own(client):
    reply = ask(client, WORDS, n=3, temperature=1, top_k=20, top_p=0.9, seed=3)
    answers = {json.loads(choice["message"]["content"])["a"] for choice in reply["choices"]}
    assert [len(answer) for answer in answers] == [60] * 3


def test_truncated_json_finishes_with_length(client):
    assert ask(client, WORDS, max_tokens=5)["choices"][0]["finish_reason"] == "length"


def test_an_answer_goes_on_unchanged_when_its_decoder_is_lost(tiny_model):
    with served(tiny_model, decoders=2) as client:
        expected, lost = content(ask(client, WORDS, temperature=1, seed=5)), []

        def die_midway(engine, step):
            running = engine.scheduler.running
            if not lost and running and len(running[0].tokens) - running[0].prompt_length == 20:
                lost.append(engine)
                raise RuntimeError("lost")
            return step()

        for decoder in client.stack.decoders:
            decoder.engine.step = lambda e=decoder.engine, step=decoder.engine.step: die_midway(e, step)
        assert content(ask(client, WORDS, temperature=1, seed=5)) == expected
        assert lost


def test_failed_steps_and_preemption_do_not_disturb_a_grammar(tiny_model):
    with served(tiny_model, max_model_len=256, kv_cache_tokens=256) as client:
        engine, schema = client.stack.decoders[0].engine, {"const": "abcdefghij" * 12}
        forward, failures = engine.runner.forward, []

        def fail_in_company(batch):
            time.sleep(0.002)  # so that the other choices join the first
            failures.append(len(batch.state_in) > 1)
            if failures[-1]:
                raise MemoryError
            return forward(batch)

        engine.runner.forward = fail_in_company
        reply = ask(client, schema, n=3, temperature=1, seed=1)
    assert [json.loads(choice["message"]["content"]) for choice in reply["choices"]] == [schema["const"]] * 3
    assert any(failures) and engine.scheduler.preemptions


CHAIN = {f"a{n}": {"items": {"$ref": f"#/$defs/a{n + 1}"}} for n in range(5000)} | {"a5000": {}}


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "thing", "properties": 3, "required": [{}], "format": []}, "cannot be enforced"),
        ({"$ref": "#"}, "no JSON can meet it"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"description": "x" * 400_000}, "--max-schema-bytes"),
        ({"$defs": CHAIN, "$ref": "#/$defs/a0"}, "too deeply nested"),
        (None, "needs this field"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_image_is_encoded(client, schema, why):
    image = noise(30, 30)
    reply = client.post(user(image, "Go."), response_format=shaped(schema, strict=True), cache_salt=why)
    assert reply.status_code == 400
    assert why in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"] == "response_format.json_schema.schema"
    encoded, total = tiles(client.chat(user(image, "Go."), cache_salt=why))
    assert encoded == total


def test_an_unenforceable_union_option_is_dropped(client):
    price = {"anyOf": [{"const": 1.5}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}, {"not": {}}]}
    assert json.loads(content(ask(client, record(price=price)))) == {"price": 1.5}
