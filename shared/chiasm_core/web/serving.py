"""Opens a service's port, and configures its uvicorn server."""

import os
import socket
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from chiasm_core.errors import SetupError
from chiasm_core.settings import Common
from chiasm_core.web.connections import Connection, Server


def listen(host: str, port: int, shared: bool = False) -> socket.socket:
    """A listening socket. Linux spreads a `shared` port's connections over the processes on it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048, reuse_port=shared)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(
            f"Cannot listen on port {port} of {host}: {reason}. See --port and --host."
        ) from error


def new_server(app: ASGIApp, settings: Common) -> uvicorn.Server:
    """A server that, told to stop, takes no new connection and lets running requests finish."""
    return Server(
        uvicorn.Config(
            app,
            http=partial(Connection, seconds=settings.send_seconds),  # type: ignore[arg-type]
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so they close it first
            timeout_graceful_shutdown=settings.drain_seconds,
        )
    )
