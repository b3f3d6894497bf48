"""Stands in for a container engine. A container is a bubblewrap sandbox over its image's own files.

It has a read-only root, no privileges and its own network namespace. Its limits are not enforced, but only
shown to it, as plain files in place of its cgroup. Redis and Prometheus are the host's own programs.
"""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil
from buildah import read_images
from network import NAME_SERVER, Network
from transformers.utils.logging import disable_progress_bar

from tests.support import tiny

MODEL = "/models/tiny"
USER = 10001


@dataclass
class Container:
    name: str  # the one under which DNS finds it
    address: str
    sandbox: list[str]
    process: subprocess.Popen[bytes]
    log: Path

    def execute(self, command: Sequence[str]) -> bool:
        done = subprocess.run([*self.sandbox, *command], stdin=subprocess.DEVNULL, capture_output=True)
        return done.returncode == 0

    def check_running(self) -> None:
        if self.process.poll() is not None:
            raise SystemExit(f"FAILED {self.name} has exited:\n{self.log.read_text()[-3000:]}")

    def terminate(self) -> None:
        [reaper] = psutil.Process(self.process.pid).children()
        min(reaper.children(), key=lambda child: child.pid).send_signal(signal.SIGTERM)
        self.process.wait(90)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Host(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.images = folder, read_images(folder.parent)
        self.containers: list[Container] = []
        self.network = self.enter_context(Network(self.addresses))
        disable_progress_bar()
        # A tower slow enough for tiles to queue.
        tiny.VISION.update(hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
        tiny.idefics3(self.volume("models") / "tiny")  # type: ignore[no-untyped-call]
        for path in self.volume("models").rglob("*"):
            os.chown(path, USER, USER)

    def addresses(self, name: str) -> list[str]:
        return [c.address for c in self.containers if c.name == name and c.process.poll() is None]

    def volume(self, name: str) -> Path:
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        os.chown(self.folder / name, USER, USER)
        return self.folder / name

    def own_volume(self, name: str) -> Path:
        """An empty volume for the container that starts next."""
        return self.volume(f"{self.network.next_address()}/{name}")

    def start(
        self,
        name: str,
        image: str,
        command: Sequence[str] | None,
        variables: Mapping[str, str],
        mounts: Mapping[str, Path],
        memory: int | None = None,
    ) -> Container:
        address = self.network.next_address()
        if config := self.images.get(image):
            assert config["User"] == str(USER)
            root = Path(config["Root"])
            (root / "etc/hosts").touch()
            entries = [path for path in root.iterdir() if path.name not in ("dev", "proc", "sys")]
            environment = dict(pair.split("=", 1) for pair in config["Env"])
            command = command or config["Cmd"]
        else:
            program = "redis-server" if "redis" in image else "prometheus"
            installed = Path(shutil.which(program) or program).parent
            entries = [path for name in ("usr", "bin", "lib", "lib64") if (path := Path("/", name)).exists()]
            mounts = {**mounts, "/programs": installed}
            environment = {"PATH": "/programs:/usr/bin:/bin"}
        assert command
        sandbox = [
            "bwrap",
            "--unshare-pid",
            "--unshare-ipc",
            "--unshare-uts",
            "--hostname",
            name,
            "--clearenv",
        ]
        for path in entries:
            source = ["--symlink", str(path.readlink())] if path.is_symlink() else ["--ro-bind", str(path)]
            sandbox += [*source, f"/{path.name}"]
        sandbox += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        sandbox += ["--perms", "755", "--dir", "/etc"]  # bwrap would make a missing folder private to root
        for target, origin in {"/dev/shm": self.own_volume("shm"), **mounts}.items():
            sandbox += ["--perms", "755", "--dir", str(Path(target).parent), "--bind", str(origin), target]
        for target, origin in self._engine_files(name, address, memory).items():
            sandbox += ["--ro-bind", str(origin), target]
        for variable, value in (environment | dict(variables)).items():
            sandbox += ["--setenv", variable, value]
        sandbox += ["--remount-ro", "/", "--chdir", "/", "--die-with-parent", "--cap-add", "ALL"]
        sandbox += ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--no-new-privs"]
        sandbox = [*self.network.join(), *sandbox, "--inh-caps=-all", "--bounding-set=-all", "--"]
        log = self.folder / f"{name}-{address}.log"
        with log.open("w") as file:
            process = subprocess.Popen([*sandbox, *command], stdout=file, stderr=file)
        self.containers.append(container := Container(name, address, sandbox, process, log))
        self.callback(container.kill)
        return container

    def _engine_files(self, name: str, address: str, memory: int | None) -> dict[str, Path]:
        """The files that an engine gives a container, by their path in it."""
        etc, cgroup = self.own_volume("etc"), self.own_volume("cgroup")
        (etc / "hosts").write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        (etc / "resolv.conf").write_text(f"nameserver {NAME_SERVER}\n")
        (cgroup / "memory.max").write_text(f"{memory or 'max'}\n")
        (cgroup / "memory.current").write_text("0\n")
        (cgroup / "memory.stat").write_text("anon 0\nshmem 0\ninactive_file 0\nactive_file 0\n")
        (cgroup / "cpu.max").write_text("100000 100000\n")  # one core each, since they share this machine
        return {
            "/etc/hosts": etc / "hosts",
            "/etc/resolv.conf": etc / "resolv.conf",
            "/sys/fs/cgroup": cgroup,
        }
