"""Asks about each frame of a changing screen: python examples/follow_screen.py [SCREENSHOT ...]

Only the tiles that differ from an earlier frame's are encoded. Frames must be lossless, as PNG is.
"""

import base64
import io
import os
import sys
from pathlib import Path

from openai import OpenAI
from PIL import Image, ImageDraw, ImageFont


def drawn_screen(status: str) -> bytes:
    image = Image.new("RGB", (1200, 600), "whitesmoke")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(40)
    draw.rectangle((0, 0, 1200, 80), "midnightblue")
    draw.text((30, 40), "Nightly build", "white", font, "lm")
    draw.text((30, 170), "Status:", "black", font)
    draw.text((30, 225), status, "black", font)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


frames = [Path(name).read_bytes() for name in sys.argv[1:]]
frames = frames or [drawn_screen(status) for status in ("queued", "running", "passed")]

server = os.getenv("CHIASM_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/v1")
client = OpenAI(base_url=f"{server}/v1", api_key=os.getenv("CHIASM_API_KEY") or "none")
model = client.models.list().data[0].id
for number, frame in enumerate(frames, 1):
    url = f"data:image/png;base64,{base64.b64encode(frame).decode()}"
    reply = client.chat.completions.create(
        model=model,
        messages=[
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": url}},
                    {"type": "text", "text": "What is the status?"},
                ],
            }
        ],
        max_tokens=20,
        temperature=0,
    )
    tiles = reply.model_dump()["usage"]["image_tiles"]
    answer = (reply.choices[0].message.content or "").strip()
    print(f"Frame {number}: {tiles['encoded']} of {tiles['total']} tiles encoded: {answer!r}")
