"""Starts a real `chiasm serve`, and collects its answers and their log-probabilities."""

import base64
import contextlib
import http.client
import io
import json
import os
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from chiasm.child import Child
from chiasm.flags import as_environment
from chiasm.launcher import LOOPBACK, free_ports, readiness
from chiasm.verify.prompts import Prompt
from chiasm.verify.reference import Reference
from chiasm_core.checkpoint import text_config_of
from chiasm_core.errors import SetupError
from chiasm_core.settings import ServeSettings

ANSWER_TOKENS = 8
RANKS = 5


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    tokens: list[int]
    logprobs: Tensor  # [tokens, 1 + RANKS]: the sampled token's, then the top RANKS


def content_part(item: str | Image.Image) -> dict[str, Any]:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    item.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def post(port: int, route: str, body: dict[str, Any]) -> Any:
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as link:
        try:
            link.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            answer = json.load(link.getresponse())
        except (OSError, http.client.HTTPException) as error:
            raise SetupError(f"The server did not answer: {error}") from error
    if "error" in answer:
        raise SetupError(f"The server refused a prompt: {answer['error']['message']}")
    return answer


def ask(port: int, prompt: Prompt, reference: Reference) -> Answer:
    # The API returns bytes, not ids. Allow one id for each byte string and no special token, to recover them.
    prompter, vocabulary = reference.prompter, range(text_config_of(reference.checkpoint.config).vocab_size)
    ids = {prompter.bytes_of(token): token for token in vocabulary if not prompter.is_special(token)}
    body = {
        "messages": [{"role": "user", "content": [content_part(item) for item in prompt]}],
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": RANKS,
        "logit_bias": dict.fromkeys(set(vocabulary) - set(ids.values()), -100),
    }
    reply = post(port, "/v1/chat/completions", body)
    entries = reply["choices"][0]["logprobs"]["content"]
    return Answer(
        reply["usage"]["prompt_tokens"],
        [ids[bytes(entry["bytes"])] for entry in entries],
        torch.tensor([[top["logprob"] for top in [entry, *entry["top_logprobs"]]] for entry in entries]),
    )


@contextlib.contextmanager
def serving(settings: ServeSettings, **changes: Any) -> Iterator[int]:
    """Runs `chiasm serve` for the duration of the block, and yields its port."""
    [port] = free_ports(1)
    # No Redis: embeddings that another server cached there would hide this tower's output.
    changes |= {"host": LOOPBACK, "port": port, "api_key": [], "redis_url": None, "max_tiles": None}
    # Send the server's stdout to stderr, to keep its banner out of the report.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        server = Child("serve", as_environment(settings, ServeSettings, **changes))
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    try:
        while not readiness(LOOPBACK, port):
            if not server.running:
                raise SetupError(server.exit_reason())
            time.sleep(0.2)
        yield port
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(settings.drain_seconds + 30)
        server.kill()
