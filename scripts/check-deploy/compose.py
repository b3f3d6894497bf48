"""Runs the commands, variables and health checks of docker-compose.yml."""

import json
import shutil
from pathlib import Path
from typing import Any

import scenario
from host import MODEL, Container, Host
from proof import output, prove, until

from tests.deploy.files import ROOT

NAMES = {"encoder": "vision-encoder", "decoder": "llm-decoder"}


class Compose:
    def __init__(self, host: Host, dotenv: str = "") -> None:
        """Works on a copy of the files, so that the checkout's own .env is left alone."""
        self.host, self.project = host, host.folder / "project"
        for name in ("k8s", "monitoring"):
            shutil.copytree(ROOT / name, self.project / name)
        for file in ROOT.glob("docker-compose*.yml"):
            shutil.copy(file, self.project)
        prove(
            "docker-compose config passes with no .env, for GPUs too", self.config("docker-compose.gpu.yml")
        )
        (self.project / ".env").write_text(f"CHIASM_MODEL={MODEL}\n{dotenv}")
        self.services = self.config()

    def config(self, *files: str) -> Any:
        flags = [f"--file={file}" for file in ("docker-compose.yml", *files)]
        text = output(
            "docker-compose", *flags, "--profile=monitoring", "config", "--format=json", cwd=self.project
        )
        return json.loads(text)["services"]

    def start(self, name: str) -> Container:
        host, name = self.host, NAMES.get(name, name)
        service = self.services[name]
        mounts = {path: host.own_volume("tmp") for path in service["tmpfs"]}
        for volume in service.get("volumes", []):
            source = volume["source"]
            mounts[volume["target"]] = Path(source) if volume["type"] == "bind" else host.volume(source)
        command = ["prometheus", *service["command"]] if name == "prometheus" else service.get("command")
        variables, memory = service.get("environment", {}), int(service.get("mem_limit", 0))
        return host.start(name, service["image"], command, variables, mounts, memory)

    def wait(self, container: Container) -> Container:
        def healthy() -> bool:
            container.check_running()
            return container.execute(self.services[container.name]["healthcheck"]["test"][1:])

        until(f"the health check of {container.name}", healthy)
        return container

    def up(self) -> dict[str, Container]:
        running = {name: self.start(name) for name in ("redis", "decoder", "encoder", "gateway")}
        for container in running.values():
            prove(f"{container.name} passes its health check", self.wait(container))
        return running


def check(folder: Path) -> None:
    with Host(folder) as host:
        compose = Compose(host)
        running = compose.up()
        prove("the CPU kernels were compiled", list(host.volume("cache").glob("chiasm/kernels-*.so")))
        scenario.connect(running["gateway"], "", encoders=1, decoders=1)
        question = ["chiasm", "ask", "What is the capital of France?", "--max-tokens=8", "--allow-cut-off"]
        prove("`chiasm ask` works in the gateway's container", running["gateway"].execute(question))
        scenario.run(running["gateway"], running["decoder"], lambda name: compose.wait(compose.start(name)))
