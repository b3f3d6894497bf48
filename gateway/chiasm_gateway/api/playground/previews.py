"""Thumbnails of a file as the model sees it, since a browser cannot show PDF pages, HEIC or every video."""

import asyncio
import base64
import io
from typing import Any

from PIL import Image

from chiasm_core.protocol.keys import scope_key
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.openai.chat_request import ChatRequest
from chiasm_gateway.media.preprocessing import PlannedImage, Preprocessor
from chiasm_gateway.media.video.planning import PlannedVideo
from chiasm_gateway.media.video.preprocessing import BATCH_FRAMES
from chiasm_gateway.serving.pipeline import Pipeline

Preview = dict[str, Any]
MAX_PAGES, MAX_FRAMES = 32, 256  # later ones get no preview
PAGE_EDGE, FRAME_EDGE = 768, 256


def preview(picture: Image.Image, planned: PlannedImage) -> Preview:
    picture.thumbnail((PAGE_EDGE, PAGE_EDGE))
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"url": url, "width": planned.page.width, "height": planned.page.height}


async def page_preview(
    image: PlannedImage, preprocessor: Preprocessor, scope: str, ctx: RequestContext
) -> Preview:
    """At low detail every family's first tile is the whole image, though perhaps in another shape."""
    ctx.charge(image.tile_bytes)
    _, tile = (await preprocessor.preprocess(scope, "", image))[0]
    picture = Image.frombytes("RGB", (tile.width, tile.height), tile.pixels)
    rendered = await asyncio.to_thread(preview, picture, image)
    ctx.charge(len(rendered["url"]) - image.tile_bytes)
    return rendered


async def frame_previews(video: PlannedVideo, preprocessor: Preprocessor) -> list[Preview]:
    width, height = (max(1, FRAME_EDGE * edge // max(video.clip.size)) for edge in video.clip.size)

    async def render(times: list[float]) -> list[Preview]:
        def work() -> list[Preview]:
            return [preview(frame, video) | {"time": time} for time, frame in zip(times, frames, strict=True)]

        frames = await video.footage.read(times, (width, height), Image.Resampling.BILINEAR)
        return await preprocessor.pool.run(work, video.footage.memory)

    times = list(video.frames)[:MAX_FRAMES]
    batches = [times[first : first + BATCH_FRAMES] for first in range(0, len(times), BATCH_FRAMES)]
    return [rendered for batch in batches for rendered in await render(batch)]


async def previews(pipeline: Pipeline, body: ChatRequest, ctx: RequestContext) -> list[Preview]:
    """Takes a chat request, which the playground sends at low detail. Nothing is encoded."""
    _, images = await pipeline.tokenize(await asyncio.to_thread(body.chat), ctx)
    scope = scope_key(pipeline.model.fingerprint, ctx.tenant, "previews")
    rendered = []
    for image in images[:MAX_PAGES]:
        if isinstance(image, PlannedVideo):
            rendered += await frame_previews(image, pipeline.preprocessor)
        elif not image.embeddings:
            rendered.append(await page_preview(image, pipeline.preprocessor, scope, ctx))
    return rendered


PREVIEWS = Endpoint("/playground/previews", ChatRequest, previews)
