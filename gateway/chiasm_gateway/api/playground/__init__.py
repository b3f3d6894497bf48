"""Serves the playground's static files. They need no API key, although the page's requests do."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # so that an upgrade never mixes old modules with new ones
}


def create_playground_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    served = {
        file.name: (file.read_bytes(), kind)
        for file in files(__name__).iterdir()
        if (kind := MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    def file_named(name: str) -> Response:
        if name not in served:
            raise HTTPException(404)
        content, kind = served[name]
        return Response(content, media_type=kind, headers=HEADERS)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return file_named("index.html")

    @router.get("/playground/{name}")
    async def part(name: str) -> Response:
        return file_named(name)

    return router
