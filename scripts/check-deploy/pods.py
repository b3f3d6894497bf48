"""Runs the cpu overlay's pods, playing the parts of the kubelet and of KubeRay."""

# The tests' helpers and PyYAML have no types.
# mypy: disable-error-code="no-untyped-call, import-untyped"

import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import yaml
from host import MODEL, Container, Host
from load import ask, busy
from proof import output, prove, until

from tests.support.requests import Client, user

AGENT_PORT = 52365
# The variable that keeps Ray on loopback also makes `ray start` refuse to join a head. This lifts only that.
JOINING_RAY = [
    "python",
    "-c",
    "from ray.scripts import scripts; from types import SimpleNamespace as Copy;"
    "scripts.ray_constants = Copy(**vars(scripts.ray_constants) | {'ENABLE_RAY_CLUSTER': True});"
    "scripts.main()",
]
SECRET = secrets.token_hex(16)
SECRETS = {
    "chiasm-internal": {
        "CHIASM_SECRET": SECRET,
        "REDIS_PASSWORD": SECRET,
        "CHIASM_REDIS_URL": f"redis://:{SECRET}@redis:6379",
    },
    "chiasm-ray-redis": {"password": SECRET},
}


class Pod:
    def __init__(self, container: Container, spec: dict[str, Any], agent_port: int) -> None:
        self.container, self.spec = container, spec
        self.ports = {port["name"]: port["containerPort"] for port in spec["ports"]} | {
            AGENT_PORT: agent_port
        }

    def passes(self, action: dict[str, Any]) -> bool:
        if "exec" in action:
            return self.container.execute(action["exec"]["command"])
        if "tcpSocket" in action:
            with socket.create_connection((self.container.address, self.ports[action["tcpSocket"]["port"]])):
                return True
        get = action["httpGet"]
        url = f"http://{self.container.address}:{self.ports[get['port']]}{get['path']}"
        return httpx.get(url, timeout=action.get("timeoutSeconds", 1)).is_success

    def healthy(self) -> bool:
        return all(self.passes(self.spec[f"{kind}Probe"]) for kind in ("startup", "readiness", "liveness"))


class Cluster:
    def __init__(self, host: Host) -> None:
        self.host = host
        built = output("kubectl", "kustomize", host.clone / "k8s/overlays/cpu")
        self.items = {(i["kind"], i["metadata"]["name"]): i for i in yaml.safe_load_all(built)}
        self.service = self.items["RayService", "decoder"]["spec"]
        self.secrets: dict[str, dict[str, str]] = {}

    def variable(self, entry: dict[str, Any]) -> str | None:
        if "value" in entry:
            return str(entry["value"])
        if reference := entry["valueFrom"].get("secretKeyRef"):
            return self.secrets.get(reference["name"], {}).get(reference["key"])
        return {"status.podIP": self.host.next_address()}[entry["valueFrom"]["fieldRef"]["fieldPath"]]

    def start(self, template: dict[str, Any], command: list[str] | None = None, **added: str) -> Pod:
        host, [spec] = self.host, template["spec"]["containers"]
        variables: dict[str, str] = {}
        for source in spec.get("envFrom", []):
            if "configMapRef" in source:
                variables |= self.items["ConfigMap", source["configMapRef"]["name"]]["data"]
            else:
                variables |= self.secrets.get(source["secretRef"]["name"], {})
        variables |= {e["name"]: v for e in spec.get("env", []) if (v := self.variable(e)) is not None}
        variables |= {"CHIASM_MODEL": MODEL, "CHIASM_THREADS": "1", **added}
        own = [v["name"] for v in template["spec"].get("volumes", []) if "emptyDir" in v]
        mounts = {
            m["mountPath"]: host.volume(
                f"{m['name']}{host.next_address() * (m['name'] in own)}/{m.get('subPath', '')}"
            )
            for m in spec.get("volumeMounts", [])
        }
        labels = template["metadata"]["labels"].items()
        services = [
            n
            for (k, n), i in self.items.items()
            if k == "Service" and i["spec"]["selector"].items() <= labels
        ]
        agent_port = self.agent_port()
        name = services[0] if services else "decoder-head-svc"
        container = host.start(name, spec["image"], command or spec.get("command"), variables, mounts)
        return Pod(container, spec, agent_port)

    def agent_port(self) -> int:
        return AGENT_PORT + len(self.host.containers)

    def start_ray(self, head: bool) -> Pod:
        """Start a Ray pod, with the command and the variables that KubeRay would add."""
        cluster = self.service["rayClusterConfig"]
        group = cluster["headGroupSpec"] if head else cluster["workerGroupSpecs"][0]
        added = {"RAY_AUTH_MODE": cluster["authOptions"]["mode"], "RAY_AUTH_TOKEN": SECRET}
        added |= {"RAY_gcs_server_request_timeout_seconds": "5", "RAY_SERVE_KV_TIMEOUT_S": "5"}
        added |= {"RAY_timeout_ms_task_wait_for_death_info": "0"}
        flags = ["--block", *(f"--{name}={value}" for name, value in group["rayStartParams"].items())]
        if head:
            store = cluster["gcsFaultToleranceOptions"]
            added |= {"RAY_REDIS_ADDRESS": store["redisAddress"], "RAY_external_storage_namespace": "check"}
            added |= {"RAY_enable_autoscaler_v2": "true"}
            password = self.variable(store["redisPassword"]) or ""
            flags += ["--head", "--no-monitor", "--dashboard-host=0.0.0.0", f"--redis-password={password}"]
        else:
            flags += ["--address=decoder-head-svc:6380"]
        # These pods share one network, so each takes its own address and ports.
        number, address = len(self.host.containers), self.host.next_address()
        flags += [f"--node-ip-address={address}", f"--dashboard-agent-listen-port={self.agent_port()}"]
        flags += [f"--min-worker-port={10100 + 100 * number}", f"--max-worker-port={10199 + 100 * number}"]
        flags += [f"--metrics-export-port={8080 + number}", *["--port=6380"] * head]
        added["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        return self.start(group["template"], [*(["ray"] if head else JOINING_RAY), "start", *flags], **added)


def serve_api(head: Pod, method: str = "GET", body: object = None) -> httpx.Response:
    url = f"http://{head.container.address}:8265/api/serve/applications/"
    return httpx.request(method, url, json=body, headers={"authorization": f"Bearer {SECRET}"}, timeout=120)


def decoders(head: Pod) -> dict[str, Any]:
    """Serve's view of the deployment."""
    answer = serve_api(head)
    application = answer.json()["applications"].get("chiasm", {}) if answer.is_success else {}
    return dict(application.get("deployments", {}).get("decoder", {}))


def instance(worker: Pod) -> str:
    return str(httpx.get(f"http://{worker.container.address}:8002/ready").json()["instance"])


def failovers(client: Client) -> list[str]:
    lines = client.http.get("/metrics").text.splitlines()
    return [line for line in lines if line.startswith("chiasm_failovers_total")]


def lose_head(cluster: Cluster, head: Pod, worker: Pod, gateway: Pod, client: Client) -> Pod:
    before = instance(worker)
    head.container.kill()
    for _ in range(18):  # longer than the 60 s after which a Ray node gives up by default
        time.sleep(5)
        if not (ask(client) == 200 and worker.healthy() and gateway.healthy()):
            prove("with no head, requests and probes pass", False)
    prove("with no head for 90 s, requests and probes pass", True)
    head = cluster.start_ray(head=True)
    until("a new head", head.healthy)
    until("Serve to recover", lambda: decoders(head).get("status") == "HEALTHY")
    prove("a new head takes over the same replica", instance(worker) == before and ask(client) == 200)
    return head


def scale_up(cluster: Cluster, head: Pod, client: Client) -> Pod:
    prove("idle, Serve wants one decoder", decoders(head)["target_num_replicas"] == 1)
    with busy(client, 22, image=False, tokens=1000) as statuses:
        until("Serve to want a second decoder", lambda: decoders(head)["target_num_replicas"] == 2)
    prove("under 22 sequences it wants two", set(statuses) == {200})
    worker = cluster.start_ray(head=False)
    until("the second decoder", worker.healthy)
    prove("the gateway finds the new one", until("it", lambda: (client.ready() or {}).get("decoders") == 2))
    return worker


def drain(workers: list[Pod], client: Client) -> None:
    before = failovers(client)
    events = client.events(user("Go on."), max_tokens=2000)
    while not next(events)["choices"][0]["delta"].get("content"):
        pass
    with ThreadPoolExecutor() as pool:
        hooks = list(pool.map(lambda pod: pod.passes(pod.spec["lifecycle"]["preStop"]), workers))
    for worker in workers:
        worker.container.kill()
    whole = list(events)[-1] is None and failovers(client) == before
    prove("preStop holds a decoder's pod until its stream has ended", all(hooks) and whole)


def check(work: Path) -> None:
    for given in (SECRETS, {}):
        with Host(work, f"pods-{len(given)}-secrets") as host:
            cluster = Cluster(host)
            cluster.secrets = given
            workloads = {n: i for (k, n), i in cluster.items.items() if k in ("Deployment", "StatefulSet")}
            pods = {name: cluster.start(item["spec"]["template"]) for name, item in workloads.items()}
            until("Ray's Redis", pods["ray-redis"].healthy)
            pods["head"] = head = cluster.start_ray(head=True)
            until("the head", head.healthy)
            pods["worker"] = worker = cluster.start_ray(head=False)
            config = yaml.safe_load(cluster.service["serveConfigV2"])
            until("Serve to take serveConfigV2", lambda: serve_api(head, "PUT", config).is_success)  # noqa: B023
            for name, pod in pods.items():
                prove(f"{name} passes its three probes", until(name, pod.healthy))
            client = Client(f"http://{pods['gateway'].container.address}:8000")
            prove(f"a chat request with an image succeeds, with {len(given)} secrets", ask(client) == 200)
            if given:
                head = lose_head(cluster, head, worker, pods["gateway"], client)
                drain([worker, scale_up(cluster, head, client)], client)
                until("the gateway to notice", lambda: not client.ready())  # noqa: B023
                prove("with no decoder the gateway passes its probes", pods["gateway"].healthy())
