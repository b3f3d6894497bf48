"""A scripted OpenAI-style server, and a helper that runs the `chiasm` command in this process."""

import io
import json
import socket
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

from chiasm.main import main


@contextmanager
def mock_server(reply):
    """`reply(body)` gives (status, JSON or text[, headers]), or None to hang up. `.seen` has the bodies."""

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, content, headers=()):
            self.send_response(status)
            for name, value in dict(headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

        def do_GET(self):
            self.send(200, {"data": [{"id": server.model} | server.model_fields]})

        def do_POST(self):
            data = self.rfile.read(int(self.headers["Content-Length"]))
            server.paths.append(self.path)
            server.seen.append(body := json.loads(data))
            if answer := server.reply(body):
                self.send(*answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.reply, server.model, server.seen = reply, "mock", []
        server.model_fields, server.paths = {}, []
        server.handle_error = lambda *_: None  # clients that a test kills
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def no_server():
    """Yield the URL of a reserved port on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def chiasm(capsys, *arguments, stdin=b""):
    """Run the command, and return its exit status, standard output and standard error."""
    status = 0
    with (
        patch.object(sys, "argv", ["chiasm", *map(str, arguments)]),
        patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        patch.dict("os.environ"),
        patch("chiasm.main.start_logging"),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):
        print(status, file=sys.stderr)
        status = 1
    return status, *capsys.readouterr()
