"""Stored responses: `previous_response_id`, `item_reference`, retrieval and deletion.

A response is stored as two entries. Its *record* has the response object. Its *turn* has the items that it
added to the conversation, images included. A client that resends its input and refers only to output items
never reads a turn, so those large entries are the first to be evicted.
"""

import asyncio
import re
from dataclasses import dataclass
from typing import Any

import msgspec
import pybase64

from chiasm_core.errors import NotFound, RequestError, TooLarge
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.parts import InputPart
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.api.openai.responses_request import InputItem, ResponsesRequest
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.media.sources import data_urls
from chiasm_gateway.serving.response_store import ResponseStore

# An output item's id is a prefix, its response's random digits, and a counter.
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")
NO_REFERENCES = (
    "Send the items themselves, as clients do when `store` is false. In the Vercel AI SDK, set "
    "providerOptions: { openai: { store: false } }."
)


@dataclass(frozen=True)
class Record:
    response: Json
    turn_sizes: dict[str, int]  # the bytes of each turn of the conversation so far, by response id, in order


@dataclass(frozen=True)
class Conversation:
    """A request's items, with all that it refers to filled in."""

    history: list[InputItem]
    input: list[InputItem]
    turn_sizes: dict[str, int]  # of the history


def record_name(response_id: str) -> str:
    return f"record/{response_id}"


def turn_name(response_id: str) -> str:
    return f"turn/{response_id}"


def why_missing(store: ResponseStore) -> str:
    if not store.settings.store_responses:
        return "This server stores no responses (--no-store-responses)."
    return (
        "It was made with `store: false` or another API key, was deleted, has not been used for "
        f"{store.settings.stored_response_seconds} s, or was lost for lack of room or in a restart."
    )


async def find_records(store: ResponseStore, ctx: RequestContext, ids: list[str]) -> dict[str, Record]:
    found = await store.get(ctx.tenant, [*map(record_name, ids)]) if store.settings.store_responses else {}
    ctx.charge(sum(map(len, found.values())))
    entries = {response_id: found.get(record_name(response_id)) for response_id in ids}
    return {key: msgspec.json.decode(entry, type=Record) for key, entry in entries.items() if entry}


async def retrieve(store: ResponseStore, ctx: RequestContext, response_id: str) -> Json:
    if not (record := (await find_records(store, ctx, [response_id])).get(response_id)):
        reason = f"there is no response {response_id[:80]!r}. {why_missing(store)}"
        raise NotFound(reason, "response_id", "response_not_found")
    await store.get(ctx.tenant, [turn_name(response_id)])  # which renews it
    return record.response


async def delete(store: ResponseStore, ctx: RequestContext, response_id: str) -> Json:
    try:
        await retrieve(store, ctx, response_id)
    finally:  # the turn may have outlived the record
        await store.delete(ctx.tenant, [turn_name(response_id), record_name(response_id)])
    return {"id": response_id, "object": "response", "deleted": True}


async def load_conversation(
    store: ResponseStore, body: ResponsesRequest, ctx: RequestContext
) -> Conversation:
    items = await resolve_references(store, body.input, ctx)
    if not (previous := body.previous_response_id):
        return Conversation([], items, {})

    def missing(what: str) -> RequestError:
        reason = f"{what} is not stored. {why_missing(store)} Send the whole conversation in `input`."
        return RequestError(reason, "previous_response_id", "previous_response_not_found")

    if not (record := (await find_records(store, ctx, [previous])).get(previous)):
        raise missing(f"the response {previous[:80]!r}")
    settings, size = store.settings, sum(record.turn_sizes.values())
    if size > settings.max_body_bytes:
        limit = f"the limit is {settings.max_body_bytes} (--max-body-bytes)"
        raise TooLarge(f"the conversation has {size} bytes, and {limit}.", "previous_response_id")
    ctx.charge(size)
    names = [name(response_id) for response_id in record.turn_sizes for name in (turn_name, record_name)]
    found = await store.get(ctx.tenant, names)  # the records too, since their responses are in use
    if lost := [response_id for response_id in record.turn_sizes if turn_name(response_id) not in found]:
        raise missing(f"the response {lost[0]!r}, which is part of this conversation,")
    turns = (msgspec.json.decode(found[turn_name(response_id)]) for response_id in record.turn_sizes)
    history = await asyncio.to_thread(
        list, (InputItem.model_validate(item) for turn in turns for item in turn)
    )
    if (count := len(history) + len(items)) > settings.max_messages:
        limit = f"the limit is {settings.max_messages} (--max-messages)"
        raise RequestError(f"the conversation has {count} items, and {limit}.", "previous_response_id")
    return Conversation(history, items, record.turn_sizes)


async def resolve_references(
    store: ResponseStore, items: list[InputItem], ctx: RequestContext
) -> list[InputItem]:
    references = {i: item.id for i, item in enumerate(items) if item.type == "item_reference"}
    if not references:
        return items
    ids = {f"resp_{found[1]}" for found in map(ITEM_ID.fullmatch, references.values()) if found}
    records = await find_records(store, ctx, list(ids))
    outputs = {item["id"]: item for record in records.values() for item in record.response["output"]}
    resolved = list(items)
    for i, item_id in references.items():
        if item_id not in outputs:
            reason = f"no stored response has the output item {item_id[:80]!r}. {why_missing(store)}"
            raise RequestError(f"{reason} {NO_REFERENCES}", f"input[{i}]", "item_not_found")
        resolved[i] = InputItem.model_validate(outputs[item_id])
    return resolved


def stored_part(part: InputPart, data: bytes | None) -> Json:
    """The part with the file that was read for it, since a URL or a uuid may later stand for another."""
    fields = part.model_dump(exclude_defaults=True, exclude={"uuid"} if data else None)
    name = {"input_image": "image_url", "input_file": "file_url"}.get(part.type, "")
    if data and fields.get(name) and not data_urls.HEADER.match(fields[name]):
        fields[name] = "data:;base64," + pybase64.b64encode_as_string(data)
    return fields


def stored_turn(items: list[InputItem], images: list[PlannedImage], output: list[Json]) -> bytes:
    files = {image.where: image.data for image in images}
    turn: list[dict[str, Any]] = []
    for i, item in enumerate(items):
        turn.append(
            {"type": item.type} | item.model_dump(exclude_defaults=True, exclude={"content", "output"})
        )
        for name, parts in (("content", item.content), ("output", item.output)):
            turn[-1][name] = [
                stored_part(part, files.get(f"input[{i}].{name}[{p}]")) for p, part in enumerate(parts)
            ]
    return msgspec.json.encode(turn + output)


async def save(
    store: ResponseStore, tenant: str, conversation: Conversation, images: list[PlannedImage], response: Json
) -> None:
    turn = await asyncio.to_thread(stored_turn, conversation.input, images, response["output"])
    record = msgspec.json.encode(Record(response, conversation.turn_sizes | {response["id"]: len(turn)}))
    await store.put(tenant, {turn_name(response["id"]): turn, record_name(response["id"]): record})
