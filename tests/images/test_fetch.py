"""Downloads. Every server is on loopback, and every name resolves there or nowhere."""

import asyncio
import gzip
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import pytest

from chiasm_core.errors import Overloaded, TooLarge
from tests.images.reading import read, refusal, url_reader

BODY = b"picture" * 1000
LOCAL = {"allowed_media_hosts": ["127.0.0.1"]}


class Resolver(aiohttp.abc.AbstractResolver):
    async def resolve(self, host, port=0, family=0):
        if host == "stalled.test":
            await asyncio.Event().wait()
        if host == "missing.test":
            raise OSError(None, "no such name")
        addresses = ["127.0.0.2", "127.0.0.1"] if host == "two.test" else ["127.0.0.1"]
        common = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [{"host": address, **common} for address in addresses]

    async def close(self):
        pass


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits.append((self.path, self.headers))
        status, headers, body = self.server.answers.get(self.path.partition("?")[0], (200, {}, BODY))
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            while self.path == "/drip" and not self.server.over.wait(0.05):
                self.wfile.write(b".")

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.visits, self.answers, self.over = [], {}, threading.Event()

    def url(self, path="/", host="127.0.0.1"):
        return f"http://{host}:{self.server_port}{path}"

    def redirect(self, path, location, status=302):
        self.answers[path] = (status, {"Location": location}, b"")


@pytest.fixture(autouse=True)
def server(monkeypatch):
    monkeypatch.setattr(aiohttp, "AsyncResolver", Resolver)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def test_download_is_complete_is_charged_and_sends_a_user_agent(server):
    charges = []
    assert read(server.url(), charges.append, **LOCAL) == BODY
    assert sum(charges) == len(BODY)
    assert "Chiasm" in server.visits[0][1]["User-Agent"]


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("/a%2Fb//c%7e?X-Sig=a%2Fb%2bc%3D+d&e=[1]|~&f", "/a%2Fb//c%7e?X-Sig=a%2Fb%2bc%3D+d&e=[1]|~&f"),
        ("/my cat.png?q=a b#top", "/my%20cat.png?q=a%20b"),
        ("/é%2F.png", "/%C3%A9%2F.png"),
        ("?a=1", "/?a=1"),
    ],
)
def test_path_and_query_arrive_as_signed_also_through_a_redirect(server, typed, sent):
    server.redirect("/go", server.url(typed).encode().decode("latin-1"))
    assert read(server.url(typed), **LOCAL) == read(server.url("/go"), **LOCAL) == BODY
    assert [path for path, _ in server.visits] == [sent, "/go", sent]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_relative_redirect_is_followed(server, status):
    server.redirect("/a/b", "../c?d=%2F", status)
    assert read(server.url("/a/b"), **LOCAL) == BODY
    assert server.visits[-1][0] == "/c?d=%2F"


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1",
        "localhost",
        "images.test",
        "two.test",
        "[::1]",
        "[::ffff:127.0.0.1]",
        "[::ffff:7f00:1]",
        "0x7f.0.0.1",
        "127.0.0.1.",
        "public.test@127.0.0.1",
        "2130706433",
        "127.1",
    ],
)
def test_loopback_is_not_visited_however_it_is_spelled(server, host):
    message = refusal(server.url(host=host))
    assert "--allowed-media-hosts" in message or (
        host.replace(".", "").isdigit() and "not a valid" in message
    )
    assert not server.visits


@pytest.mark.parametrize(
    ("entry", "host"),
    [
        ("Images.Test", "IMAGES.test."),
        ("127.0.0.0/8", "images.test"),
        ("127.0.0.1", "two.test"),
        ("bücher.test", "bücher.test"),
    ],
)
def test_allowed_host_address_or_network_is_fetched(server, entry, host):
    assert read(server.url(host=host), allowed_media_hosts=[entry]) == BODY


@pytest.mark.parametrize("host", ["127.0.0.1", "other.test", "sub.images.test"])
def test_each_redirects_address_is_checked(server, host):
    server.redirect("/go", server.url("/private", host))
    message = refusal(server.url("/go", "images.test"), allowed_media_hosts=["images.test"])
    assert f"{host} is not a public address" in message
    assert [path for path, _ in server.visits] == ["/go"]


def test_credentials_are_not_sent_on_to_another_host(server):
    server.redirect("/go", server.url("/there", "other.test"))
    assert read(server.url("/go", "me:p%40ss@images.test"), **LOCAL) == BODY
    assert [headers["Authorization"] for _, headers in server.visits] == ["Basic bWU6cEBzcw==", None]


def test_cookies_and_the_environments_proxy_are_not_used(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url())
    monkeypatch.setenv("no_proxy", "")
    server.answers["/go"] = (302, {"Location": "/there", "Set-Cookie": "who=first"}, b"")
    assert read(server.url("/go", "images.test"), **LOCAL) == BODY
    assert [(path, headers["Cookie"]) for path, headers in server.visits] == [("/go", None), ("/there", None)]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((403, {"Set-Cookie": "a,b\\=;;secret"}, b""), "HTTP 403"),
        ((206, {}, BODY), "HTTP 206"),
        ((302, {}, b""), "HTTP 302"),
        ((302, {"Location": "/a?secret"}, b""), "more than 10 times"),
        ((302, {"Location": "file:///secret"}, b""), "not a valid"),
        ((302, {"Location": "http://[secret"}, b""), "not a valid"),
        ((200, {"Content-Length": "9999"}, BODY), "cut off"),
        ((200, {"Content-Length": "many"}, BODY), "malformed"),
        ((200, {"Content-Encoding": "gzip"}, BODY), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failure_names_its_cause_and_no_secret(server, caplog, answer, words):
    server.answers["/a"] = answer
    message = refusal(server.url("/a?secret", "me:secret@127.0.0.1"), **LOCAL)
    assert words in message
    assert "secret" not in message + caplog.text


@pytest.mark.parametrize(
    "url",
    ["http://", "http:a.png", "http://a.test:port/", "http://a.test/\ud83e", "http://a.test/" + "a" * 70_000],
    ids=range(5),
)
def test_malformed_url_is_refused(url):
    assert "not a valid" in refusal(url)


def test_dns_and_tls_failures_are_named(server):
    assert "missing.test was not found" in refusal(server.url(host="missing.test"))
    assert "TLS" in refusal(server.url().replace("http", "https"), **LOCAL)


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"Content-Length": str(10**12)}, b""),
        (200, {}, BODY * 100),
        (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(10**7))),
    ],
    ids=["declared", "undeclared", "compressed"],
)
def test_download_stops_at_the_byte_limit(server, answer):
    server.answers["/"], charges = answer, []
    message = refusal(server.url(), TooLarge, charge=charges.append, max_image_bytes=50_000, **LOCAL)
    assert "50,000 (--max-image-bytes)" in message
    assert sum(charges) <= 50_000


def test_a_429_from_the_memory_budget_reaches_the_caller(server):
    def charge(size):
        raise Overloaded("no room")

    with pytest.raises(Overloaded, match="no room"):
        read(server.url(), charge, **LOCAL)


@pytest.mark.parametrize(("path", "host"), [("/drip", "127.0.0.1"), ("/", "stalled.test")])
def test_time_limit_covers_the_whole_download(server, path, host):
    assert "0.2 s (--fetch-seconds)" in refusal(server.url(path, host), fetch_seconds=0.2, **LOCAL)


def test_stalled_downloads_and_look_ups_do_not_delay_other_downloads(server):
    async def run():
        async with url_reader(fetch_seconds=60, **LOCAL) as read_url, asyncio.timeout(20):
            urls = [server.url("/drip"), server.url(host="stalled.test")] * 110
            stalled = [asyncio.create_task(read_url(url)) for url in urls]
            while len(server.visits) < 110:
                await asyncio.sleep(0.01)
            assert await read_url(server.url(host="images.test")) == BODY
            assert all(task.cancel() for task in stalled)
            await asyncio.wait(stalled)

    asyncio.run(run())
