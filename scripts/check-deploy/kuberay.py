"""Runs the pods of the chart's RayService, playing the part of the KubeRay operator."""

# The tests' helpers and PyYAML have no types.
# mypy: disable-error-code="no-untyped-call, import-untyped"

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import yaml
from host import Host
from kubelet import Kubelet, Pod
from load import ask, busy
from proof import prove, until
from scenario import connect

from tests.support.requests import Client, user

TOKEN = secrets.token_hex(16)


def ray_service(kubelet: Kubelet) -> Any:
    return kubelet.items["RayService", "chiasm-decoder"]["spec"]


def start_ray(kubelet: Kubelet, head: bool) -> Pod:
    """Starts a Ray pod, with the command and the variables that KubeRay would add."""
    cluster = ray_service(kubelet)["rayClusterConfig"]
    group = cluster["headGroupSpec"] if head else cluster["workerGroupSpecs"][0]
    added = {"RAY_AUTH_MODE": cluster["authOptions"]["mode"], "RAY_AUTH_TOKEN": TOKEN}
    added |= {"RAY_gcs_server_request_timeout_seconds": "5", "RAY_SERVE_KV_TIMEOUT_S": "5"}
    added |= {"RAY_timeout_ms_task_wait_for_death_info": "0"}
    flags = ["--block", *(f"--{name}={value}" for name, value in group["rayStartParams"].items())]
    if head:
        store = cluster["gcsFaultToleranceOptions"]
        added |= {"RAY_REDIS_ADDRESS": store["redisAddress"], "RAY_external_storage_namespace": "check"}
        added |= {"RAY_enable_autoscaler_v2": "true"}
        password = kubelet.secret(**store["redisPassword"]["valueFrom"]["secretKeyRef"])
        flags += ["--head", "--no-monitor", "--dashboard-host=0.0.0.0", f"--redis-password={password}"]
    else:
        flags += ["--address=decoder-head:6379"]
    # Ray finds its own address by its default route, and these containers have none.
    flags += [
        f"--node-ip-address={kubelet.host.network.next_address()}",
        "--dashboard-agent-listen-port=52365",
    ]
    return kubelet.start("decoder-head" if head else "decoder", ["ray", "start", *flags], **added)


def serve_api(head: Pod, method: str = "GET", body: object = None) -> httpx.Response:
    url = f"http://{head.container.address}:8265/api/serve/applications/"
    return httpx.request(method, url, json=body, headers={"authorization": f"Bearer {TOKEN}"}, timeout=120)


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


def lose_head(kubelet: Kubelet, head: Pod, worker: Pod, gateway: Pod, client: Client) -> Pod:
    before = instance(worker)
    head.container.kill()
    for _ in range(18):  # longer than the 60 s after which a Ray node gives up by default
        time.sleep(5)
        if not (ask(client) == 200 and worker.healthy() and gateway.healthy()):
            prove("with no head, requests and probes pass", False)
    prove("with no head for 90 s, requests and probes pass", True)
    head = start_ray(kubelet, head=True)
    until("a new head", head.healthy)
    until("Serve to recover", lambda: decoders(head).get("status") == "HEALTHY")
    prove("a new head takes over the same replica", instance(worker) == before and ask(client) == 200)
    return head


def scale_up(kubelet: Kubelet, head: Pod, client: Client) -> Pod:
    prove("idle, Serve wants one decoder", decoders(head)["target_num_replicas"] == 1)
    with busy(client, 22, image=False, tokens=1000) as statuses:
        until("Serve to want a second decoder", lambda: decoders(head)["target_num_replicas"] == 2)
    prove("under 22 sequences it wants two", set(statuses) == {200})
    worker = start_ray(kubelet, head=False)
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


def check(folder: Path) -> None:
    with Host(folder) as host:
        kubelet = Kubelet(host, "--set=kuberay.enabled=true")
        pods = {name: kubelet.start(name) for name in ("ray-redis", "redis", "encoder", "gateway")}
        pods["ray-redis"].wait()
        pods["head"] = head = start_ray(kubelet, head=True)
        head.wait()
        pods["worker"] = worker = start_ray(kubelet, head=False)
        config = yaml.safe_load(ray_service(kubelet)["serveConfigV2"])
        until("Serve to take serveConfigV2", lambda: serve_api(head, "PUT", config).is_success)
        for name, pod in pods.items():
            prove(f"the {name} passes its three probes", pod.wait())
        client = connect(pods["gateway"].container, kubelet.secret("API_KEY"), encoders=1, decoders=1)
        prove("a chat request with an image succeeds", ask(client) == 200)
        head = lose_head(kubelet, head, worker, pods["gateway"], client)
        drain([worker, scale_up(kubelet, head, client)], client)
        until("the gateway to notice", lambda: not client.ready())
        prove("with no decoder the gateway passes its probes", pods["gateway"].healthy())
