"""The routes under /v1/batches."""

import asyncio
import time
from typing import IO, Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from chiasm_core.batch_format import InvalidLine
from chiasm_core.errors import NotFound, Overloaded, RequestError, TooLarge, error_param
from chiasm_core.web.http import read_body
from chiasm_gateway.api.batches.lines import input_file, read_lines
from chiasm_gateway.api.batches.store import Activity, Batch, Progress, new_batch_id, owner_of
from chiasm_gateway.api.batches.worker import BatchWorker
from chiasm_gateway.api.common.body import parse_body, validated
from chiasm_gateway.api.common.fields import Fields
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.api.http import admit

WINDOW_SECONDS = 24 * 3600
MAX_UNFINISHED = 100  # batches of one tenant
MAX_BODY_BYTES = 2**17


class OutputExpiry(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=3600, le=30 * 86400)


class BatchRequest(Fields):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = (
        Field(None, max_length=16)
    )
    output_expires_after: OutputExpiry | None = None


class Listing(Fields):
    after: str = ""
    limit: int = Field(20, ge=1, le=100)


def batch_object(batch: Batch, activity: Activity | None) -> Json:
    """OpenAI's object. A batch is validated as it is created, and is `in_progress` from then on."""
    ending, lease = batch.ending, activity.lease if activity else None
    cancelling_at = ending.cancelling_at if ending else activity.cancelling_at if activity else None
    progress = ending.progress if ending else lease.progress if lease else Progress()
    times = dict.fromkeys(f"{s}_at" for s in ("finalizing", "completed", "failed", "expired", "cancelled"))
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": next(iter(batch.fingerprints)) if len(batch.fingerprints) == 1 else None,
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "status": ending.status if ending else "cancelling" if cancelling_at else "in_progress",
        "request_counts": {"total": batch.total, "completed": progress.completed, "failed": progress.failed},
        "output_file_id": ending and ending.output_file_id,
        "error_file_id": ending and ending.error_file_id,
        "errors": {"object": "list", "data": [ending.error]} if ending and ending.error else None,
        "usage": ending and ending.usage,
        "metadata": batch.metadata,
        "created_at": batch.created_at,
        "in_progress_at": batch.created_at,
        "expires_at": batch.expires_at,
        "cancelling_at": cancelling_at,
        **times,
        **({"finalizing_at": ending.at, f"{ending.status}_at": ending.at} if ending else {}),
    }


def plan_batch(worker: BatchWorker, tenant: str, body: BatchRequest, file: IO[bytes]) -> Batch:
    """Reads the whole input file, and refuses it if none of its lines could be answered."""
    default_model, _ = worker.gateway.resolve(None)
    total, fingerprints, first_fault = 0, {}, ""
    for line in read_lines(file, body.endpoint, worker.gateway.settings):
        total += 1
        if isinstance(line, InvalidLine):
            first_fault = first_fault or f" Line {line.number}: {line.reason}."
        elif fingerprint := worker.fingerprint(name := str(line.body.get("model") or default_model)):
            fingerprints[name] = fingerprint
        elif not first_fault:
            served = ", ".join(worker.gateway.pipelines)
            first_fault = f" Line {line.number}: {name[:200]!r} is not served here. This server has {served}."
    if not fingerprints:
        raise RequestError(f"the file has no request that can be answered.{first_fault}")
    now, expiry = int(time.time()), body.output_expires_after
    return Batch(
        id=new_batch_id(),
        owner=owner_of(tenant),
        endpoint=body.endpoint,
        input_file_id=body.input_file_id,
        created_at=now,
        expires_at=now + WINDOW_SECONDS,
        total=total,
        default_model=default_model,
        fingerprints=fingerprints,
        metadata=body.metadata,
        output_lifetime=expiry.seconds if expiry else None,
    )


def create_batch_router(worker: BatchWorker) -> APIRouter:
    gateway, store, router = worker.gateway, worker.store, APIRouter(prefix="/v1/batches")
    settings, files = gateway.settings, gateway.files
    schema = BatchRequest.model_json_schema()
    schema["properties"]["output_expires_after"] = schema.pop("$defs")[OutputExpiry.__name__]
    request_body = {"required": True, "content": {"application/json": {"schema": schema}}}
    fields = Listing.model_json_schema()["properties"]
    query = [{"name": name, "in": "query", "schema": field} for name, field in fields.items()]

    def find(tenant: str, batch_id: str) -> Batch:
        if not (batch := store.find(owner_of(tenant), batch_id)):
            raise NotFound(f"this API key has no batch {batch_id[:80]!r}.", "batch_id", "batch_not_found")
        return batch

    def describe(tenant: str, batch_id: str) -> Json:
        if (batch := find(tenant, batch_id)).ending:
            return batch_object(batch, None)
        activity = store.activity(batch)
        return batch_object(find(tenant, batch_id), activity)  # it may have ended, and taken its lease along

    async def check_room(tenant: str) -> None:
        if sum(owner == owner_of(tenant) for owner, _ in await files.call(store.active)) >= MAX_UNFINISHED:
            raise Overloaded(
                f"This API key has {MAX_UNFINISHED} unfinished batches. Wait for one, or cancel it."
            )
        if (used := sum((await files.sizes(tenant)).values())) >= settings.max_stored_bytes:
            raise TooLarge(
                f"This API key's files take {used} bytes, which leaves no room for results "
                "(--max-stored-bytes). Delete files that are done with.",
                code="storage_quota_exceeded",
            )

    @router.post("", openapi_extra={"requestBody": request_body})
    async def create_batch(request: Request) -> dict[str, Any]:
        async with admit(gateway, request) as ctx:
            raw = await read_body(request, MAX_BODY_BYTES, "for a batch", ctx.charge, settings.send_seconds)
            body = parse_body(raw, BatchRequest, settings)
            if body.endpoint not in worker.endpoints and f"/v1{body.endpoint}" in worker.endpoints:
                body.endpoint = f"/v1{body.endpoint}"  # as Azure's clients send it
            if body.endpoint not in worker.endpoints:
                raise RequestError(f"this must be one of {', '.join(worker.endpoints)}.", "endpoint")
            await check_room(ctx.tenant)
            for adapters in gateway.adapters.values():  # another gateway may just have loaded one
                await adapters.refresh()
            # A line may be as large as a large body, so one file is parsed at a time.
            async with (
                gateway.admission.large_body_lock,
                input_file(files, ctx.tenant, body.input_file_id) as file,
            ):
                with error_param("input_file_id"):
                    batch = await asyncio.to_thread(plan_batch, worker, ctx.tenant, body, file)
            await files.call(lambda: store.create(batch))
            worker.woken.set()
            return batch_object(batch, None)

    @router.get("", openapi_extra={"parameters": query})
    async def list_batches(request: Request) -> dict[str, Any]:
        def list_page() -> tuple[list[Json], bool]:
            owner = owner_of(ctx.tenant)
            ids = (name for name in store.ids(owner) if not asked.after or name < asked.after)
            existing = (name for name in ids if store.find(owner, name))  # and not just being created
            page = [describe(ctx.tenant, name) for _, name in zip(range(asked.limit), existing, strict=False)]
            return page, next(existing, None) is not None

        async with admit(gateway, request) as ctx:
            asked = validated(dict(request.query_params), Listing, settings)
            page, has_more = await files.call(list_page)
        ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
        return {"object": "list", "data": page, "has_more": has_more} | ends

    @router.get("/{batch_id}")
    async def get_batch(request: Request, batch_id: str) -> dict[str, Any]:
        async with admit(gateway, request) as ctx:
            return await files.call(lambda: describe(ctx.tenant, batch_id))

    @router.post("/{batch_id}/cancel")
    async def cancel_batch(request: Request, batch_id: str) -> dict[str, Any]:
        """Stops a batch, and keeps the results that it has. One that has ended stays as it is."""

        def cancel() -> Json:
            if describe(ctx.tenant, batch_id)["status"] == "in_progress":
                store.cancel(find(ctx.tenant, batch_id))
            return describe(ctx.tenant, batch_id)

        async with admit(gateway, request) as ctx:
            described = await files.call(cancel)
        worker.woken.set()
        return described

    return router
