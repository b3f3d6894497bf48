import contextlib
import resource
import socket
import subprocess
import sys

import pytest

from chiasm.launcher import free_ports
from tests.support.requests import eventually

SERVER = """
import sys, uvloop
from chiasm_core.settings import Common
from chiasm_core.web.service import Service
from chiasm_core.web.serving import listen, new_server
from chiasm_core.telemetry import start_logging
start_logging("test", "info")
server = new_server(Service(["model"], {}), Common(send_seconds=0.5))
uvloop.run(server.serve([listen("127.0.0.1", int(sys.argv[1]))]))
"""
REQUEST = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    [port], log = free_ports(1), tmp_path_factory.mktemp("connections") / "log"
    with (
        log.open("w") as file,
        subprocess.Popen([sys.executable, "-c", SERVER, str(port)], stderr=file) as process,
    ):
        process.log, process.connect = log, lambda: socket.create_connection(("127.0.0.1", port), 30)
        eventually(lambda: answers(process), 120)
        yield process
        process.kill()


def ask(connection):
    connection.sendall(REQUEST)
    reply = b""
    while not reply.endswith(b"}") and (data := connection.recv(4096)):
        reply += data
    return reply.startswith(b"HTTP/1.1 200")


def answers(server):
    with contextlib.suppress(OSError), server.connect() as connection:
        return ask(connection)


@pytest.mark.parametrize("after_a_request", [False, True])
@pytest.mark.parametrize(("opening", "drip"), [(REQUEST[:-2] + b"x: ", b"y"), (b"", b"\r\n")])
def test_headers_that_never_end_lose_their_connection(server, opening, drip, after_a_request):
    with server.connect() as connection:
        assert not after_a_request or ask(connection)
        connection.sendall(opening)
        with pytest.raises(ConnectionError):
            eventually(lambda: connection.sendall(drip))


def test_a_silent_connection_is_closed_but_one_between_requests_is_kept(server):
    with server.connect() as used:
        assert ask(used)
        with server.connect() as silent:
            assert silent.recv(1) == b""
        assert ask(used)


def test_headers_beyond_the_size_limit_are_refused(server):
    with server.connect() as connection:
        connection.sendall(REQUEST[:-2] + b"x: " + b"y" * 2**20)
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit")
def test_running_out_of_descriptors_is_logged_and_the_server_recovers(server):
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (40, 40))
    with contextlib.ExitStack() as connections:
        for _ in range(60):
            with contextlib.suppress(ConnectionError):
                ask(connections.enter_context(server.connect()))
        eventually(lambda: "Out of file descriptors" in server.log.read_text())
    assert eventually(lambda: answers(server))
