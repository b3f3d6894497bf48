"""Stands in for a container engine: each container is a sandbox with an address of its own on loopback.

As in the real thing its root is read-only, its user is not root, and names resolve through DNS.
"""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from transformers.utils.logging import disable_progress_bar

from tests.support import tiny

DOCKERFILES = {"gateway": "gateway", "encoder": "services/vision_encoder", "decoder": "services/llm_decoder"}
MODEL = "/models/tiny"
NAME_SERVER = "127.0.0.53"
SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", sys.base_prefix]


@dataclass
class Container:
    name: str
    address: str
    sandbox: list[str]
    environment: dict[str, str]
    process: subprocess.Popen[bytes]

    def execute(self, command: Sequence[str]) -> bool:
        if command[0] == "redis-cli":
            command = ["redis-cli", "-h", self.address, *command[1:]]
        done = subprocess.run([*self.sandbox, *command], env=self.environment, capture_output=True)
        return done.returncode == 0

    def terminate(self) -> None:
        [reaper] = psutil.Process(self.process.pid).children()
        min(reaper.children(), key=lambda child: child.pid).send_signal(signal.SIGTERM)
        self.process.wait(90)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Host(ExitStack):
    def __init__(self, work: Path, name: str) -> None:
        super().__init__()
        self.work, self.clone, self.folder = work, work / "run/clone", work / "run" / name
        self.containers: list[Container] = []
        self.names: dict[str, list[Container]] = {}
        files = {
            "etc/passwd": "chiasm:x:10001:10001::/home/chiasm:/bin/sh\n",
            "etc/hosts": f"127.0.0.1 localhost {socket.gethostname()}\n",
            "etc/resolv.conf": f"nameserver {NAME_SERVER}\n",
            "home/ray_bootstrap_config.yaml": "{}",
        }
        for file, text in files.items():
            (self.volume(Path(file).parent.name) / Path(file).name).write_text(text)
        disable_progress_bar()
        # A tower slow enough for tiles to queue.
        tiny.VISION.update(hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
        tiny.idefics3(self.volume("models") / "tiny")  # type: ignore[no-untyped-call]
        server = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        server.bind((NAME_SERVER, 53))
        threading.Thread(target=self._answer_names, args=[server], daemon=True).start()
        self.callback(server.sendto, b"", (NAME_SERVER, 53))  # ends the thread, which holds the port

    def volume(self, name: str) -> Path:
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def next_address(self) -> str:
        return f"127.0.1.{len(self.containers) + 1}"

    def start(
        self,
        name: str,
        image: str,
        command: Sequence[str] | None,
        variables: Mapping[str, str],
        mounts: Mapping[str, Path],
    ) -> Container:
        """The Dockerfile gives what `command` and `variables` do not. Other programs come from PATH."""
        address, extra = self.next_address(), re.match(r"chiasm-(\w+)", image)
        environment = {"HOSTNAME": address}
        if extra:
            dockerfile = (self.clone / DOCKERFILES[extra[1]] / "Dockerfile").read_text()
            pairs = " ".join(re.findall(r"^ENV (.*)", dockerfile, re.M)).split()
            environment |= dict(pair.split("=", 1) for pair in pairs)
            command = command or json.loads(re.findall(r"^CMD (.*)", dockerfile, re.M)[0])
            prefix = self.work / "venvs" / extra[1]
        else:
            program = "redis-server" if image.startswith("redis") else "prometheus"
            prefix = Path(shutil.which(program) or program).parents[1]
        environment |= {"PATH": f"{prefix}/bin:/usr/bin:/bin", **variables}
        words = list(command or [])
        # Containers here share one network, so each must keep to its own address.
        if environment.get("CHIASM_HOST") == "0.0.0.0":
            environment["CHIASM_HOST"] = address
        if words[0] == "redis-server":
            words += ["--bind", address]
        elif image.startswith("redis"):
            words[-1] += f" --bind {address}"
        sandbox = [shutil.which("bwrap") or "bwrap", "--unshare-pid", "--die-with-parent"]
        sandbox += ["--unshare-user", "--uid", "10001", "--gid", "10001"]
        sandbox += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm"]
        sandbox += ["--ro-bind", str(self.folder / "etc"), "/etc", "--ro-bind", "/sys", "/sys"]
        sandbox += ["--ro-bind", str(self.folder / "home"), "/home/chiasm", "--chdir", "/"]
        self.volume("etc/alternatives")
        (self.folder / "etc/ld.so.cache").touch()
        for target, source in mounts.items():
            sandbox += ["--bind", str(source), target]
        for path in [*SYSTEM, str(prefix)]:
            sandbox += ["--ro-bind-try", path, path]
        sandbox += ["--remount-ro", "/"]
        with (self.folder / f"{name}-{address}.log").open("w") as log:
            process = subprocess.Popen([*sandbox, *words], env=environment, stdout=log, stderr=log)
        container = Container(name, address, sandbox, environment, process)
        self.containers.append(container)
        self.names.setdefault(name, []).append(container)
        self.callback(container.kill)
        return container

    def _answer_names(self, server: socket.socket) -> None:
        with suppress(OSError):
            while True:
                query, asker = server.recvfrom(512)
                if not query:
                    return
                end = query.index(0, 12) + 5
                name = query[13 : 13 + query[12]].decode()  # the first label is enough
                live = [c.address for c in self.names.get(name, []) if c.process.poll() is None]
                found = live if query[end - 4 : end - 2] == b"\0\1" else []
                header = query[:2] + bytes([0x85, 0x80, 0, 1, 0, len(found), 0, 0, 0, 0])
                records = (b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(a) for a in found)
                server.sendto(header + query[12:end] + b"".join(records), asker)
