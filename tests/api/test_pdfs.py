"""PDFs through the API: pages as images, caching, limits, fairness and refusals."""

import asyncio
import base64
import io
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from chiasm_gateway.fair_semaphore import FairSemaphore
from chiasm_gateway.sandbox import JobFailed
from chiasm_gateway.sandbox.pool import Sandbox
from tests.support.requests import content, eventually, noise, picture, saved, tiles, user
from tests.support.stack import served


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("files"))
    with served(tiny_model, max_pdf_pages=3, max_images=4, pdf_dpi=72, files_url=folder) as client:
        yield client


@pytest.fixture
def jobs(monkeypatch):
    """The commands of the processes that are started."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda line, **o: started.append(line) or start(line, **o))
    return started


def pdf(*pages, trailer=b""):
    """Each page is its dictionary's entries and its content stream."""
    kids = b" ".join(b"%d 0 R" % (3 + 2 * n) for n in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Count %d/Kids[%s]>>" % (len(pages), kids)]
    for entries, content_stream in pages:
        objects.append(b"<</Type/Page/Parent 2 0 R/Contents %d 0 R%s>>" % (len(objects) + 2, entries))
        objects.append(b"<</Length %d>>stream\n%s\nendstream" % (len(content_stream), content_stream))
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R" + trailer + b">>\n%%EOF\n"


def page(colour=b"1 0 0", entries=b""):
    """60 by 40 points, with the left half filled."""
    return b"/MediaBox[0 0 60 40]" + entries, colour + b" rg 0 0 30 40 re f"


def rendered(colour):
    image = Image.new("RGB", (60, 40), "white")
    image.paste(colour, (0, 0, 30, 40))
    return image


def part(data, prefix="data:application/pdf;base64,"):
    return {
        "type": "file",
        "file": {"filename": "a.pdf", "file_data": prefix + base64.b64encode(data).decode()},
    }


def test_each_page_is_the_image_that_a_viewer_shows(client):
    images = client.chat(user(rendered("red"), rendered("blue").rotate(-90, expand=True), "Well?"))
    pages = client.chat(user(part(pdf(page(), page(b"0 0 1", b"/Rotate 90"))), "Well?"))
    assert (content(pages), tiles(pages)) == (content(images), (0, tiles(images)[1]))


def test_a_cached_pdf_is_not_opened_again_however_it_is_sent(client, jobs):
    data = saved(noise(50, 50), "PDF")
    first = client.chat(user(part(data)))
    assert len(jobs) == 3  # to measure it, render it and read its text
    name = client.http.post("/v1/files", files={"file": data}).json()["id"]
    for again in (part(data, prefix=""), {"type": "file", "file": {"file_id": name}}):
        assert content(client.chat(user(again))) == content(first)
    ask = {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": name}]}]}
    usage = client.http.post("/v1/responses", json=ask | {"max_output_tokens": 1}).json()["usage"]
    assert usage["image_tiles"] == {"encoded": 0, "total": tiles(first)[1]}
    assert len(jobs) == 3


def test_too_many_pages_are_refused_before_any_is_rendered(client, jobs):
    reply = client.post(user(part(pdf(*[page()] * 4))))
    assert reply.status_code == 413 and "4 pages, and the limit is 3 (--max-pdf-pages)" in reply.text
    assert "--max-images" in client.post(user(*[part(pdf(*[page()] * 3))] * 2)).text
    assert len(jobs) == 2


def test_a_poster_is_rendered_at_a_bounded_size(client):
    body = {"messages": [user(part(pdf((b"/MediaBox[0 0 14400 7200]", b""))))]}
    [image] = client.http.post("/tokenize", json=body).json()["images"]
    assert (image["width"], image["height"]) == (4096, 2048)


def test_a_single_page_is_rendered_before_most_pages_of_earlier_requests(client, monkeypatch):
    """There are no API keys here, so all requests are one tenant's."""
    order, waiting, release = [], set(), threading.Event()
    blank, take = saved(Image.new("RGB", (60, 40)), "PNG"), FairSemaphore.take

    class Process:
        """Replaces the sandbox's process, so that jobs can be held until every request has arrived."""

        def __init__(self, *_):
            self.child = self

        def call(self, function, data, numbers):
            release.wait(60)
            order.append(data)
            time.sleep(0.01)
            pages = data.count(b"/Parent")
            found = json.dumps({"count": pages, "sizes": [[60, 40]] * pages}).encode()
            return blank if function == "render" else found

        kill = close = lambda self: None

    monkeypatch.setattr("chiasm_gateway.sandbox.pool.JobProcess", Process)
    monkeypatch.setattr(
        FairSemaphore, "take", lambda turns, caller: waiting.add(caller) or take(turns, caller)
    )
    small = pdf(page(b"1 1 0"))
    with ThreadPoolExecutor(21) as threads:
        replies = []
        for data in [*(pdf(*[page(b"%d 1 1" % n)] * 3) for n in range(20)), small]:
            replies.append(threads.submit(client.post, user(part(data)), max_tokens=1))
            eventually(lambda: len(waiting) == len(replies))
        release.set()
    assert {reply.result().status_code for reply in replies} == {200}
    assert len(order) == 82 and small not in order[41:]


LOCK = b"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<%s>/U<%s>>>" % (b"11" * 32, b"22" * 32)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (pdf(page(), trailer=LOCK), "encrypted"),
        (pdf(page())[:60], "damaged"),
        (pdf(), "damaged"),
        (b"Dear reader", "not a PDF"),
    ],
    ids=["encrypted", "cut off", "no pages", "text"],
)
def test_a_file_that_cannot_be_read_is_a_400_that_says_why(client, data, why):
    reply = client.post(user("Read:", part(data)))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages[0].content[1]")
    assert why in reply.json()["error"]["message"]


def test_a_pdf_sent_as_an_image_is_refused(client):
    assert "this is a PDF" in client.post(user(picture(pdf(page())))).text


def test_a_page_that_takes_too_much_memory_or_time_fails_alone():
    async def render(seconds, memory):
        poster = pdf((b"/MediaBox[0 0 3000 3000]", b""))
        return await Sandbox("chiasm_gateway.media.pdf.job", seconds, memory).run(
            poster, 0, 3000, 3000, function="render"
        )

    for limits in ((60, 2**25), (0.001, 2**31)):
        with pytest.raises(JobFailed):
            asyncio.run(render(*limits))
    assert np.asarray(Image.open(io.BytesIO(asyncio.run(render(60, 2**31))))).min() == 255
