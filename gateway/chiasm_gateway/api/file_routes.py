"""The routes under /v1/files."""

from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from chiasm_core.web.http import Stream, read_body
from chiasm_gateway.api.common.body import validated
from chiasm_gateway.api.common.fields import Fields
from chiasm_gateway.api.http import admit
from chiasm_gateway.api.uploads import UploadForm, read_upload
from chiasm_gateway.media.files import PIECE_BYTES, File
from chiasm_gateway.media.quota import Quota
from chiasm_gateway.serving.gateway import Gateway


class Listing(Fields):
    after: str = ""
    limit: int = Field(10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


def file_object(file: File) -> dict[str, Any]:
    return asdict(file) | {"object": "file", "status": "processed"}


def create_file_router(gateway: Gateway) -> APIRouter:
    settings, files = gateway.settings, gateway.files
    router, quota = APIRouter(prefix="/v1/files"), Quota(files, settings.max_stored_bytes)
    form = {"required": True, "content": {"multipart/form-data": {"schema": UploadForm.model_json_schema()}}}
    fields = Listing.model_json_schema()["properties"]
    query = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]

    @router.post("", openapi_extra={"requestBody": form})
    async def upload_file(request: Request) -> dict[str, Any]:
        async with (
            admit(gateway, request) as ctx,
            quota.upload(ctx.tenant) as make_room,
            read_upload(request, settings, make_room) as upload,
        ):
            file = await files.put(
                ctx.tenant, upload.filename, upload.purpose, upload.content, upload.lifetime
            )
            return file_object(file)

    @router.get("", openapi_extra={"parameters": query})
    async def list_files(request: Request) -> dict[str, Any]:
        async with admit(gateway, request) as ctx:
            asked = validated(dict(request.query_params), Listing, settings)
            found = await files.list(
                ctx.tenant, asked.order == "desc", asked.after, asked.purpose, asked.limit + 1
            )
        page = found[: asked.limit]
        return {
            "object": "list",
            "data": [file_object(file) for file in page],
            "first_id": page[0].id if page else None,
            "last_id": page[-1].id if page else None,
            "has_more": len(found) > len(page),
        }

    @router.get("/{file_id}")
    async def get_file(request: Request, file_id: str) -> dict[str, Any]:
        async with admit(gateway, request) as ctx:
            return file_object(await files.describe(ctx.tenant, file_id))

    @router.get("/{file_id}/content", response_class=Response)
    async def get_file_content(request: Request, file_id: str) -> Response:
        async def content() -> AsyncGenerator[bytes, None]:
            yield first
            async for piece in pieces:
                yield piece

        async with admit(gateway, request) as ctx:
            await read_body(request, 0, "a GET has no body", ctx.charge, settings.send_seconds)
            file = await files.describe(ctx.tenant, file_id)
            ctx.charge(min(file.bytes, 2 * PIECE_BYTES))
            pieces = files.pieces(ctx.tenant, file)
            first = await anext(pieces)  # read now, so that a damaged file gets an error status
            stream = Stream(content(), "application/octet-stream", settings.send_seconds, ctx.held.pop_all())
            stream.headers.update({"content-length": str(file.bytes), "x-content-type-options": "nosniff"})
            return stream

    @router.delete("/{file_id}")
    async def delete_file(request: Request, file_id: str) -> dict[str, Any]:
        async with admit(gateway, request) as ctx:
            await files.delete(ctx.tenant, file_id)
        return {"id": file_id, "object": "file", "deleted": True}

    return router
