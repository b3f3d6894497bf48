"""Pictures and messages to send, and a client to send them with."""

import base64
import io
import json
import time

import httpx
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families


def noise(width, height, seed=0):
    """Coloured blotches, which differ from tile to tile even when shrunk."""
    colours = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def picture(source, detail="auto"):
    """An image part from a Pillow image or a file's bytes."""
    data = base64.b64encode(source if isinstance(source, bytes) else saved(source)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", "detail": detail}}


def turn(role, *parts):
    """A message from strings, Pillow images and ready parts."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return item if isinstance(item, dict) else picture(item)

    return {"role": role, "content": [part(item) for item in parts]}


def user(*parts):
    return turn("user", *parts)


def content(reply):
    return reply["choices"][0]["message"]["content"]


def streamed_text(events):
    """A stream's text, which must have ended as a complete one does."""
    *chunks, done = events
    assert done is None, done
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def tiles(reply):
    return reply["usage"]["image_tiles"]["encoded"], reply["usage"]["image_tiles"]["total"]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not come about in time"
        time.sleep(0.02)
    return result


class Client:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=180, trust_env=False)

    def body(self, *messages, **fields):
        return {"messages": list(messages), "temperature": 0, "max_tokens": 8, "ignore_eos": True} | fields

    def post(self, *messages, headers=None, **fields):
        return self.http.post("/v1/chat/completions", json=self.body(*messages, **fields), headers=headers)

    def chat(self, *messages, **fields):
        reply = self.post(*messages, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, *messages, **fields):
        """A stream's events as they come, with None for [DONE]."""
        body = self.body(*messages, stream=True, **fields)
        with self.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            for line in filter(None, reply.iter_lines()):
                yield None if line == "data: [DONE]" else json.loads(line.removeprefix("data: "))

    def metric(self, name, **labels):
        samples = [
            s
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for s in family.samples
        ]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def ready(self):
        """The replicas that the gateway counts, or None."""
        try:
            reply = self.http.get("/ready")
        except httpx.TransportError:
            return None
        return reply.json() if reply.status_code == 200 else None
