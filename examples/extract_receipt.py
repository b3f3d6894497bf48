"""Reads a receipt into typed fields: python examples/extract_receipt.py [PICTURE]"""

import base64
import io
import os
import sys
from pathlib import Path

from openai import OpenAI
from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel, Field


class Receipt(BaseModel):
    """The server enforces this while it decodes. Bounds keep a small model from running on."""

    shop: str = Field(max_length=40)
    date: str = Field(pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$")
    total: str = Field(pattern=r"^[0-9]{1,6}\.[0-9]{2}$")


def drawn_receipt() -> bytes:
    image = Image.new("RGB", (512, 512), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(32)
    draw.text((256, 60), "CORNER BAKERY", "black", font, "mm")
    draw.text((256, 115), "Date: 2025-03-14", "black", font, "mm")
    for y, item, price in [(220, "Rye bread", "4.50"), (275, "Coffee", "3.20"), (390, "TOTAL", "7.70")]:
        draw.text((60, y), item, "black", font, "lm")
        draw.text((452, y), price, "black", font, "rm")
    draw.line((60, 335, 452, 335), "black", 2)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


picture = Path(sys.argv[1]).read_bytes() if len(sys.argv) > 1 else drawn_receipt()
url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"  # the server reads any format's bytes
detail = "high" if len(sys.argv) > 1 else "low"  # small print needs many tiles, and the drawing only one

server = os.getenv("CHIASM_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/v1")
client = OpenAI(base_url=f"{server}/v1", api_key=os.getenv("CHIASM_API_KEY") or "none")
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": url, "detail": detail}},
                {"type": "text", "text": "Give this receipt's shop, date and total as JSON."},
            ],
        }
    ],
    response_format=Receipt,
    max_tokens=500,
    temperature=0,
)
receipt = reply.choices[0].message.parsed
print(receipt.model_dump_json(indent=2) if receipt else "The model gave no receipt.")
