"""The list of a model's live adapters, kept under --files-url so that all gateways share it and it lasts."""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from chiasm_core.checkpoint import Part
from chiasm_gateway.media.files import Files

FORMAT = "adapters-v1"


@dataclass(frozen=True)
class LoadedAdapter:
    name: str
    path: str  # relative to --allowed-lora-path
    fingerprint: str
    parts: list[Part]  # that it changes

    def touches(self, part: Part) -> bool:
        return part in self.parts


class AdapterStore:
    """Each load is one object that never changes, so two gateways cannot overwrite each other's."""

    def __init__(self, files: Files, scope: str) -> None:
        self.files = files
        self.folder = f"{files.root.rstrip('/')}/{FORMAT}/{scope}"
        self.known: dict[str, LoadedAdapter] = {}  # by object, oldest first

    async def read(self) -> dict[str, LoadedAdapter]:
        """The adapters by name. Of two with one name, the later one stands."""

        def read() -> dict[str, LoadedAdapter]:
            found: dict[str, LoadedAdapter] = {}
            with suppress(FileNotFoundError):
                for path in sorted(self.files.fs.ls(self.folder, detail=False)):
                    with suppress(FileNotFoundError, msgspec.DecodeError):  # being removed, or written
                        found[path] = self.known.get(path) or msgspec.json.decode(
                            self.files.fs.cat_file(path), type=LoadedAdapter
                        )
            return found

        self.known = await self.files.call(read)
        return {adapter.name: adapter for adapter in self.known.values()}

    async def add(self, adapter: LoadedAdapter) -> None:
        """Stores the adapter, and removes the earlier ones of its name that `read` has seen."""

        def write() -> None:
            self.files.fs.makedirs(self.folder, exist_ok=True)
            name = f"{time.time_ns():016x}{secrets.token_hex(4)}.json"
            self.files.fs.pipe_file(f"{self.folder}/{name}", msgspec.json.encode(adapter))

        await self.files.call(write)
        await self.remove(adapter.name)

    async def remove(self, name: str) -> None:
        def remove() -> None:
            for path in [path for path, adapter in self.known.items() if adapter.name == name]:
                with suppress(FileNotFoundError):
                    self.files.fs.rm_file(path)

        await self.files.call(remove)
