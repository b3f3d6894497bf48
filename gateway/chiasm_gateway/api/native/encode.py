"""/v1/encode: returns images' embeddings, as `image_embeds` parts for later requests."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pybase64
from pydantic import AliasChoices, BeforeValidator, Field

from chiasm_core.errors import RequestError, TooLarge
from chiasm_core.families.geometry import Geometry
from chiasm_core.protocol.messages import EMBEDDINGS_HEADER
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.common.generation import Generation
from chiasm_gateway.api.common.parts import ChatPart
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.clients.dispatcher import TileDispatcher
from chiasm_gateway.conversation import Chat, Message
from chiasm_gateway.media.embeddings import EMBEDS, count_embeddings, describe
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.media.tensors import BFLOAT16, Array, write_safetensors
from chiasm_gateway.media.video.planning import PlannedVideo
from chiasm_gateway.serving.pipeline import Pipeline

ONLY_IMAGES = "only images and PDFs are encoded here."
COPIES = 5  # of the embeddings in memory: as fetched, as safetensors, and in base64 as text and as JSON


def as_parts(value: Any) -> Any:
    """Takes one item or a list. Each is a content part, or the value of an `image_url` field."""
    items = value if isinstance(value, list) else [value]
    return [x if type(x) is dict and "type" in x else {"type": "image_url", "image_url": x} for x in items]


class EncodeRequest(Generation):
    input: Annotated[list[ChatPart], BeforeValidator(as_parts)] = Field(
        min_length=1, validation_alias=AliasChoices("input", "image_url")
    )

    def chat(self) -> Chat:
        for index, part in enumerate(self.input):
            if part.type not in ("image_url", "file"):
                raise RequestError(ONLY_IMAGES, f"input[{index}]")
        parts = [part.content(f"input[{index}]") for index, part in enumerate(self.input)]
        return self.build_chat([Message("user", parts)])


def as_array(entry: bytes) -> Array:
    name, count, width = EMBEDDINGS_HEADER.unpack_from(entry)
    dtype = name.rstrip(b"\0").decode()
    values = np.frombuffer(entry, BFLOAT16 if dtype == "bfloat16" else dtype, offset=EMBEDDINGS_HEADER.size)
    return values.reshape(count, width)


def as_part(image: PlannedImage, tiles: list[bytes], geometry: Geometry) -> dict[str, Any]:
    """An image's embeddings in placeholder order. The file holds its size too, so it can be sent alone."""
    arrays, pieces = [*map(as_array, tiles)], image.layout.pieces
    rows = np.concatenate([arrays[p.tile][p.first_row : p.first_row + p.count] for p in pieces])
    facts = describe(geometry, (image.page.width, image.page.height), image.layout)
    file = write_safetensors({EMBEDS: rows} | {name: np.array(value) for name, value in facts.items()})
    return {"type": EMBEDS, EMBEDS: {EMBEDS: pybase64.b64encode_as_string(file)} | facts}


async def encode(pipeline: Pipeline, body: EncodeRequest, ctx: RequestContext) -> Json:
    """Each image's embeddings, as an `image_embeds` part that a later request can send in its place."""

    def check(images: list[PlannedImage]) -> None:
        if videos := [image for image in images if isinstance(image, PlannedVideo)]:
            raise RequestError(ONLY_IMAGES, videos[0].where)
        rows = sum(count_embeddings(image.layout) for image in images)
        values, limit = rows * pipeline.model.embedding_width, pipeline.settings.max_body_bytes
        if (least := 2 * values * 4 // 3) > limit:
            raise TooLarge(
                f"the embeddings would take at least {least} bytes in base64, and a request may have {limit} "
                "(--max-body-bytes). Send fewer images or a lower `detail`.",
                "input",
            )
        ctx.charge(COPIES * 4 * values)

    def reply(cached: Mapping[str, bytes]) -> Json:
        geometry, manifests = pipeline.model.geometry, tiles.manifests
        parts = [as_part(image, [cached[key] for key in keys], geometry) for image, keys in manifests.items()]
        counts = {"total": sum(map(len, manifests.values())), "encoded": len(tiles.encoded)}
        return {"object": "list", "model": body.model, "data": parts, "usage": {"image_tiles": counts}}

    pipeline.attachments.embeddings.require_allowed()
    tiles = await pipeline.preprocess(await asyncio.to_thread(body.chat), ctx, check)
    return await asyncio.to_thread(reply, await TileDispatcher(tiles, pipeline.encoders).fetch_embeddings())


ENCODE = Endpoint("/v1/encode", EncodeRequest, encode)
