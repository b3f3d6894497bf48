"""The GET routes that describe the server and its models."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request

from chiasm_gateway.api.http import authenticate
from chiasm_gateway.serving.gateway import Gateway


def create_info_router(gateway: Gateway) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def describe(name: str) -> dict[str, Any]:
        name, pipeline = gateway.resolve(name)
        adapter = pipeline.model.adapters.get(name)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "chiasm",
            "max_model_len": pipeline.max_model_len,
            "parent": pipeline.name if adapter else None,
            "root": pipeline.model.root,
            "architecture": pipeline.model.architecture,
            "task": pipeline.model.task,
            "fingerprint": pipeline.model.fingerprint + (f"+{adapter.fingerprint}" if adapter else ""),
        }

    @router.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        authenticate(gateway, request)
        return {"object": "list", "data": [describe(name) for name in gateway.pipelines]}

    @router.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> dict[str, Any]:
        authenticate(gateway, request)
        return describe(name)

    @router.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str | None = None) -> dict[str, str | None]:
        """The tokenizer's named special tokens and the chat template, as vLLM gives them to lm-eval."""
        authenticate(gateway, request)
        return gateway.resolve(model)[1].model.prompter.tokenizer_info

    @router.get("/version")
    async def get_version(request: Request) -> dict[str, str]:
        authenticate(gateway, request)
        return {"version": version("chiasm")}

    return router
