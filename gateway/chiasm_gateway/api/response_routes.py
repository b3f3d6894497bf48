"""The routes that retrieve and delete a stored response, and the one by which sibling gateways share them."""

import hmac
from typing import Any

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from chiasm_core.errors import RequestError, Unauthorized
from chiasm_core.protocol.wire import SECRET_HEADER
from chiasm_core.settings import GatewaySettings
from chiasm_gateway.api.http import admit
from chiasm_gateway.api.openai import stored_responses
from chiasm_gateway.serving.gateway import Gateway
from chiasm_gateway.serving.response_store import SIBLING_PATH, SiblingCall


def create_response_router(gateway: Gateway, settings: GatewaySettings) -> APIRouter:
    router, store = APIRouter(), gateway.responses

    @router.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str) -> dict[str, Any]:
        async with admit(gateway, request) as ctx:
            if request.query_params.get("stream", "false") != "false":
                raise RequestError("a stored response cannot be streamed again.", "stream")
            return await stored_responses.retrieve(store, ctx, response_id)

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> dict[str, Any]:
        async with admit(gateway, request) as ctx:
            return await stored_responses.delete(store, ctx, response_id)

    @router.post(SIBLING_PATH, include_in_schema=False)
    async def answer_sibling(request: Request) -> Response:
        if not settings.secret or request.scope["server"][1] != settings.own_port:
            raise HTTPException(404)
        if not hmac.compare_digest(request.headers.get(SECRET_HEADER, "").encode(), settings.secret.encode()):
            raise Unauthorized("The caller's --secret is not this gateway's.")
        found = await store.answer(msgspec.msgpack.decode(await request.body(), type=SiblingCall))
        return Response(msgspec.msgpack.encode(found), media_type="application/msgpack")

    return router
