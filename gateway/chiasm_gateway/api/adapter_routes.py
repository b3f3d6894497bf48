"""vLLM's two routes that load and unload LoRA adapters while serving, for the operator's key alone."""

from typing import TypeVar

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import Field

from chiasm_core.errors import Forbidden, NotFound, RequestError, Unauthorized
from chiasm_core.web.http import read_body
from chiasm_gateway.api.common.body import parse_body
from chiasm_gateway.api.common.fields import Fields
from chiasm_gateway.serving.adapters import AdapterManager
from chiasm_gateway.serving.gateway import Gateway

MAX_BODY_BYTES = 2**14


class UnloadRequest(Fields):
    lora_name: str = Field(min_length=1, max_length=200, pattern=r"^\S(.*\S)?$")


class LoadRequest(UnloadRequest):
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False  # replace the adapter that has this name
    base_model_name: str | None = None  # needed if several models take adapters


Body = TypeVar("Body", bound=UnloadRequest)


async def read_as_operator(gateway: Gateway, request: Request, kind: type[Body]) -> Body:
    if not gateway.adapters:
        raise Forbidden("Adapters load while serving only with --allowed-lora-path and --operator-key.")
    if not gateway.admission.keys.is_operator(request.headers.get("authorization", "")):
        raise Unauthorized("This route needs the --operator-key, as `Authorization: Bearer KEY`.")
    seconds = gateway.settings.send_seconds
    raw = await read_body(request, MAX_BODY_BYTES, "this route's own", lambda _: None, seconds)
    return parse_body(raw, kind, gateway.settings)


def manager_for(gateway: Gateway, base: str | None) -> AdapterManager:
    name = gateway.resolve(base)[1].name if base else next(iter(gateway.adapters))
    if name not in gateway.adapters or (not base and len(gateway.adapters) > 1):
        known = ", ".join(gateway.adapters)
        raise RequestError(f"name the adapter's model, which must be one of {known}.", "base_model_name")
    return gateway.adapters[name]


def create_adapter_router(gateway: Gateway) -> APIRouter:
    router = APIRouter(default_response_class=PlainTextResponse)

    def documented(kind: type[Fields]) -> dict[str, object]:
        return {"requestBody": {"content": {"application/json": {"schema": kind.model_json_schema()}}}}

    @router.post("/v1/load_lora_adapter", openapi_extra=documented(LoadRequest))
    async def load_lora_adapter(request: Request) -> str:
        """Loads an adapter from --allowed-lora-path on every replica. Requests name it as their `model`."""
        body = await read_as_operator(gateway, request, LoadRequest)
        manager, name = manager_for(gateway, body.base_model_name), body.lora_name
        await gateway.look_for(name)
        if name in gateway.pipelines and gateway.pipelines[name] is not manager.pipelines.get(name):
            raise RequestError(f"{name!r} already names a model or another model's adapter.", "lora_name")
        await manager.load(name, body.lora_path, body.load_inplace)
        return f"Success: LoRA adapter '{name}' added successfully."

    @router.post("/v1/unload_lora_adapter", openapi_extra=documented(UnloadRequest))
    async def unload_lora_adapter(request: Request) -> str:
        """Unloads an adapter that was loaded while serving. Running requests finish with it."""
        name = (await read_as_operator(gateway, request, UnloadRequest)).lora_name
        await gateway.look_for(name)
        managers = [manager for manager in gateway.adapters.values() if name in manager.loaded]
        if not managers:
            raise NotFound(f"no adapter was loaded as {name!r} while serving.", "lora_name")
        for manager in managers:
            await manager.unload(name)
        return f"Success: LoRA adapter '{name}' removed successfully."

    return router
