"""The headers and framing with which messages travel over HTTP."""

import msgspec

from chiasm_core.protocol.messages import PROTOCOL

MODEL_HEADER = "x-chiasm-model"
SECRET_HEADER = "x-chiasm-secret"


def identity(fingerprint: str) -> str:
    return f"{PROTOCOL}/{fingerprint}"


def call_headers(fingerprint: str, secret: str | None) -> dict[str, str]:
    return {MODEL_HEADER: identity(fingerprint), SECRET_HEADER: secret or ""}


def json_line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"
