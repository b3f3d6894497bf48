"""The three services on real sockets, in this process and without Ray, so that tests can look inside."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager

import chiasm_encoder.app
import chiasm_gateway.app
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings, ServeSettings
from chiasm_core.web.serving import listen, new_server
from chiasm_decoder.server.app import create_app
from chiasm_decoder.server.service import DecoderService
from chiasm_decoder.startup.loading import load_engine
from tests.support.requests import Client, eventually


class Service:
    """An ASGI app, made by `make` inside an event loop of its own."""

    def __init__(self, make, settings, host="127.0.0.1", port=0):
        sock = listen(host, port)
        self.port = sock.getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        self.server = None

        async def run():
            self.loop = asyncio.get_running_loop()
            self.app = make()
            self.server = new_server(self.app, settings)
            await self.server.serve([sock])

        self.thread = threading.Thread(target=lambda: asyncio.run(run()), daemon=True)
        self.thread.start()
        eventually(lambda: self.server and self.server.started)

    def stop(self):
        self.server.should_exit = True
        self.thread.join()


class Stack(ExitStack):
    """Starts services one by one, with `settings` and any changes, and stops them all on leaving."""

    def __init__(self, folder, **settings):
        super().__init__()
        assert set(settings) <= set(ServeSettings.model_fields)
        # On a busy machine, a stalled encoder would end this process.
        patience = {"stall_seconds": 60, "probe_seconds": 30, "drain_seconds": 1}
        self.settings = {"model": str(folder), "threads": 1, "device": "cpu"} | patience | settings
        self.encoders, self.decoders = [], []
        self.sequences = []  # every one that reached an engine

    def _settings(self, kind, changes):
        return kind(
            **{name: value for name, value in (self.settings | changes).items() if name in kind.model_fields}
        )

    def _serve(self, make, settings, **address):
        service = Service(make, settings, **address)
        self.callback(service.stop)
        return service

    def encoder(self, host="127.0.0.1", port=0, **changes):
        settings = self._settings(EncoderSettings, changes)
        app = chiasm_encoder.app.create_app(settings)
        self.encoders.append(self._serve(lambda: app, settings, host=host, port=port))
        return self.encoders[-1]

    def decoder(self, load=load_engine, **changes):
        settings = self._settings(DecoderSettings, changes)
        checkpoint = open_checkpoint(settings)
        engine, made = load(checkpoint, settings), []
        add = engine.scheduler.add
        engine.scheduler.add = lambda sequence: (self.sequences.append(sequence), add(sequence))

        def make():
            made.append(DecoderService(engine, checkpoint.fingerprint, settings))
            return create_app(made[0])

        service = self._serve(make, settings)
        service.engine, service.decoder = engine, made[0]
        self.callback(made[0].engine_thread.commands.put, None)
        self.decoders.append(service)
        return service

    def gateway(self, wait=True, **changes):
        urls = {
            "encoder_urls": [s.url for s in self.encoders],
            "decoder_urls": [s.url for s in self.decoders],
        }
        settings = self._settings(GatewaySettings, urls | changes)
        app = chiasm_gateway.app.create_app(settings)
        service = self._serve(lambda: app, settings, port=settings.own_port or 0)
        client = Client(service.url)
        client.stack, client.service = self, service
        self.callback(client.http.close)
        if wait:
            eventually(
                lambda: client.ready() == {"encoders": len(self.encoders), "decoders": len(self.decoders)}
            )
        return client


@contextmanager
def served(folder, encoders=1, decoders=1, **settings):
    """A client of a whole stack, which is its `.stack`."""
    with Stack(folder, **settings) as stack:
        for _ in range(encoders):
            stack.encoder()
        for _ in range(decoders):
            stack.decoder()
        yield stack.gateway()
