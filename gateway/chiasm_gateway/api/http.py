"""Serves endpoints over HTTP: authentication, reading the body, streaming, and the OpenAPI document."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response

from chiasm_core.errors import RequestError
from chiasm_core.telemetry import current
from chiasm_core.web.http import Stream, error_response, read_body, while_connected
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.serving.gateway import Gateway

SCHEMAS = "#/components/schemas/"


def authenticate(gateway: Gateway, request: Request) -> str:
    """The request's tenant. OpenAI's clients send the key as a bearer token, and Anthropic's as x-api-key."""
    authorization = request.headers.get("authorization") or f"Bearer {request.headers.get('x-api-key', '')}"
    return gateway.admission.keys.tenant(authorization)


def admit(gateway: Gateway, request: Request) -> AbstractAsyncContextManager[RequestContext]:
    return gateway.admission.admit(authenticate(gateway, request))


async def respond(gateway: Gateway, endpoint: Endpoint[Any], request: Request) -> Response:
    """Admits, parses and handles a request. A stream takes over its resources, and frees them at its end."""
    settings = gateway.settings
    async with admit(gateway, request) as ctx:
        reading = read_body(
            request, settings.max_body_bytes, "--max-body-bytes", ctx.charge, settings.send_seconds
        )
        body = await endpoint.parse(gateway, await reading, ctx)  # the bytes are freed once parsed
        await gateway.look_for(body.model)
        ctx = gateway.admit_to_model(body.model, ctx, int(request.headers.get("content-length", 0)))
        result = await while_connected(request.receive, endpoint.handle(gateway, body, ctx))
        if not isinstance(result, dict | list):
            if body.stream:
                events = result.events()
                return Stream(events, "text/event-stream", settings.send_seconds, ctx.held.pop_all())
            result = await while_connected(request.receive, result.whole())
        return Response(msgspec.json.encode(result), media_type="application/json")


def add_endpoint(app: FastAPI, gateway: Gateway, endpoint: Endpoint[Any], documented: bool = True) -> None:
    """The route reads its own body, and not through FastAPI, so that the limits apply before parsing."""

    async def route(request: Request) -> Response:
        try:
            response = await respond(gateway, endpoint, request)
        except RequestError as error:
            response = error_response(error, endpoint.error_body(error))
        if endpoint.request_id_header and (record := current.get()):
            response.headers[endpoint.request_id_header] = record.id
        return response

    content = {"application/json": {"schema": {"$ref": SCHEMAS + endpoint.body.__name__}}}
    app.post(
        endpoint.path,
        name=endpoint.handler.__name__,
        description=endpoint.handler.__doc__,
        include_in_schema=documented,
        openapi_extra={"requestBody": {"required": True, "content": content}},
    )(route)


def document_bodies(app: FastAPI, endpoints: Iterable[Endpoint[Any]]) -> None:
    """Adds the bodies' schemas to the OpenAPI document, which this freezes: add all routes first."""
    schemas = app.openapi().setdefault("components", {}).setdefault("schemas", {})
    for body in {endpoint.body for endpoint in endpoints}:
        schema = body.model_json_schema(ref_template=SCHEMAS + "{model}")
        schemas |= {**schema.pop("$defs", {}), body.__name__: schema}
