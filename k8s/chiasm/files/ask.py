"""Run by `helm test`: asks each model about a picture, or a text-only model about the sky."""

import base64
import io
import json
import os
import re
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from PIL import Image, ImageDraw


def picture_url() -> str:
    image, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "red")
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(model: str, sees_images: bool) -> None:
    question = "What colour is the circle?" if sees_images else "What colour is the sky?"
    picture = {"type": "image_url", "image_url": {"url": picture_url(), "detail": "low"}}
    content = [picture, {"type": "text", "text": question}] if sees_images else question
    body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 24}
    key = re.split(r"[,\s]+", os.environ.get("CHIASM_API_KEY", "").strip())[0].split(":", 1)[-1]
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    request = Request(f"{os.environ['GATEWAY_URL']}/v1/chat/completions", json.dumps(body).encode(), headers)
    try:
        reply = json.load(build_opener(ProxyHandler({})).open(request))
    except HTTPError as error:
        sys.exit(f"{model or 'The model'} answered {error.code}: {error.read().decode()}")
    print(f"{reply['model']}: {question} {reply['choices'][0]['message']['content']!r}")


for name, has_encoders in json.loads(os.environ["MODELS"]).items():
    ask(name, has_encoders)
