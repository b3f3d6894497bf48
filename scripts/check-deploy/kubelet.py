"""Stands in for a kubelet: starts the chart's pods as containers of the host, and runs their probes."""

# The tests' helpers have no types.
# mypy: disable-error-code="no-untyped-call"

import base64
import socket
from dataclasses import dataclass
from typing import Any

import httpx
from host import MODEL, Container, Host
from proof import until
from pydantic import ByteSize, TypeAdapter

from tests.deploy.files import container, manifests, pod_templates, variables

VALUES = f"model={MODEL},storage.models.existingClaim=models,storage.kernels.createClaim=true"


@dataclass
class Pod:
    container: Container
    spec: dict[str, Any]

    def passes(self, action: dict[str, Any]) -> bool:
        if "exec" in action:
            return self.container.execute(action["exec"]["command"])
        target = action.get("tcpSocket") or action["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self.spec["ports"]}
        address, port = self.container.address, ports.get(target["port"], target["port"])
        if "tcpSocket" in action:
            with socket.create_connection((address, port)):
                return True
        url = f"http://{address}:{port}{target['path']}"
        return httpx.get(url, timeout=action.get("timeoutSeconds", 1)).is_success

    def healthy(self) -> bool:
        self.container.check_running()
        return all(self.passes(self.spec[f"{kind}Probe"]) for kind in ("startup", "readiness", "liveness"))

    def wait(self) -> Container:
        until(f"the probes of {self.container.name}", self.healthy)
        return self.container


class Kubelet:
    def __init__(self, host: Host, *flags: str) -> None:
        self.host, self.items = host, manifests(f"--set={VALUES}", *flags)
        self.templates = pod_templates(self.items)

    def secret(self, key: str, name: str = "chiasm-secrets") -> str:
        return base64.b64decode(self.items["Secret", name]["data"][key]).decode()

    def start(self, name: str, command: list[str] | None = None, **added: str) -> Pod:
        host, template = self.host, self.templates[name]
        spec = container(template)
        memory = int(TypeAdapter(ByteSize).validate_python(spec["resources"]["limits"]["memory"] + "B"))

        def look_up(source: dict[str, Any]) -> str:
            [(kind, reference)] = source.items()
            if kind == "secretKeyRef":
                return self.secret(**reference)
            fields = {"status.podIP": host.network.next_address(), "limits.memory": str(memory)}
            return fields[reference.get("fieldPath") or reference["resource"]]

        volumes = template["spec"].get("volumes", [])
        claims = {v["name"]: v.get("persistentVolumeClaim", {}).get("claimName") for v in volumes}
        mounts = {
            m["mountPath"]: host.volume(claim)
            if (claim := claims.get(m["name"]))
            else host.own_volume(m["name"])
            for m in spec.get("volumeMounts", [])
        }
        labels = template["metadata"]["labels"].items()
        services = {n: item["spec"] for (kind, n), item in self.items.items() if kind == "Service"}
        dns_name = next((n for n, service in services.items() if service["selector"].items() <= labels), name)
        command, environment = command or spec.get("command"), variables(template, look_up) | added
        return Pod(host.start(dns_name, spec["image"], command, environment, mounts, memory), spec)
