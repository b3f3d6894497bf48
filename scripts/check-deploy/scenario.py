"""What both the chart's pods and Compose's containers must do."""

# The tests' helpers have no types.
# mypy: disable-error-code="no-untyped-call"

import base64
from collections.abc import Callable

from host import Container
from load import ask
from proof import prove, until

from tests.support.requests import Client, content, noise, saved, streamed_text, user
from tests.support.videos import film, scenes, video

Start = Callable[[str], Container]  # starts a gateway, an encoder or a decoder, and waits until it is healthy


def connect(gateway: Container, key: str, **replicas: int) -> Client:
    client = Client(f"http://{gateway.address}:8000")
    client.http.headers.update({"authorization": f"Bearer {key}"} if key else {})
    until(f"the gateway to find {replicas}", lambda: replicas.items() <= (client.ready() or {}).items())
    return client


def read_media(client: Client) -> None:
    pdf = base64.b64encode(saved(noise(60, 80), "PDF")).decode()
    parts = {
        "a JPEG photo": saved(noise(90, 60), "JPEG"),
        "a WebP photo": saved(noise(90, 60), "WEBP"),
        "a PDF": {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{pdf}"}},
        "a video": video(film(scenes(20))),
    }
    for name, part in parts.items():
        before = client.metric("chiasm_tiles_total", kind="encoded")
        client.chat(user(part, "What is this?"))
        tiles = client.metric("chiasm_tiles_total", kind="encoded") - before
        prove(f"{name} is answered, from {tiles:g} new tiles", tiles)
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}
    answer = content(client.chat(user("Is it?"), response_format=schema, ignore_eos=False, max_tokens=32))
    prove("a schema is compiled and enforced", answer.strip() in ("true", "false"))


def restart_gateway(gateway: Container, start: Start, key: str) -> Container:
    client, photo = connect(gateway, key), saved(noise(64, 64, 1))
    uploaded = client.http.post("/v1/files", files={"file": ("a.png", photo)}, data={"purpose": "vision"})
    question = user({"type": "file", "file": {"file_id": uploaded.json()["id"]}}, "What is this?")
    answer = content(client.chat(question))
    gateway.terminate()
    gateway = start("gateway")
    client = connect(gateway, key, encoders=1, decoders=1)
    kept = client.http.get(f"/v1/files/{uploaded.json()['id']}/content").content
    prove("an upload outlives its gateway", kept == photo and content(client.chat(question)) == answer)
    return gateway


def add_encoder(gateway: Container, start: Start, key: str) -> None:
    encoder = start("encoder")
    client = connect(gateway, key, encoders=2)
    statuses = {ask(client) for _ in range(3)}
    tiles = Client(f"http://{encoder.address}:8001").metric("chiasm_encoder_tiles_encoded_total")
    prove(f"a second encoder is found through DNS, and takes {tiles:g} tiles", tiles and statuses == {200})
    encoder.terminate()
    prove("requests succeed after it has left", ask(client) == 200)


def lose_decoder(gateway: Container, decoder: Container, start: Start, key: str) -> None:
    question = user(noise(96, 96, 2), "Go on.")
    expected = content(connect(gateway, key).chat(question, max_tokens=1500))
    start("decoder")
    client = connect(gateway, key, decoders=2)
    events = client.events(question, max_tokens=1500)  # it goes to the first decoder, which has its prefix
    received = [next(events), next(events)]
    decoder.kill()
    text = streamed_text([*received, *events])
    failovers = client.metric("chiasm_failovers_total", service="decoder")
    prove(
        "a stream whose decoder is killed goes on at another, with the same text",
        failovers and text == expected,
    )


def run(gateway: Container, decoder: Container, start: Start, key: str = "") -> None:
    read_media(connect(gateway, key, encoders=1, decoders=1))
    gateway = restart_gateway(gateway, start, key)
    add_encoder(gateway, start, key)
    lose_decoder(gateway, decoder, start, key)
