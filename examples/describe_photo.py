"""Streams a description of a photo: python examples/describe_photo.py [PHOTO]"""

import base64
import io
import os
import sys
from pathlib import Path

from openai import OpenAI
from PIL import Image, ImageDraw


def drawn_photo() -> bytes:
    image = Image.new("RGB", (640, 480), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 340, 640, 480), "forestgreen")
    draw.ellipse((490, 40, 580, 130), "gold")
    draw.rectangle((160, 220, 360, 380), "firebrick")
    draw.polygon([(135, 220), (260, 120), (385, 220)], "saddlebrown")
    draw.rectangle((235, 300, 285, 380), "white")
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


photo = Path(sys.argv[1]).read_bytes() if len(sys.argv) > 1 else drawn_photo()
url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"  # the server reads any format's bytes

server = os.getenv("CHIASM_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/v1")
client = OpenAI(base_url=f"{server}/v1", api_key=os.getenv("CHIASM_API_KEY") or "none")
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": url, "detail": "low"}},  # one tile is the fastest
                {"type": "text", "text": "Describe this picture in one sentence."},
            ],
        }
    ],
    max_tokens=100,
    temperature=0,
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
