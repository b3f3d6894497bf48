"""Runs what docker-compose.yml contains, and asks its Prometheus every query that the project ships."""

# The tests' helpers and PyYAML have no types.
# mypy: disable-error-code="no-untyped-call, import-untyped"

import json
import re
import time
from pathlib import Path
from typing import Any

import httpx
import yaml
from host import MODEL, Container, Host
from load import ask, busy
from proof import output, prove, until

from tests.deploy.files import alerts, dashboard_queries, scaler_query
from tests.support.requests import Client

# Limits low enough to be met, so that there are failures to count.
DOTENV = f"CHIASM_MODEL={MODEL}\nCHIASM_FAILOVER_SECONDS=2\nCHIASM_MAX_REQUESTS=6\nCHIASM_THREADS=1\n"


def configuration(clone: Path, *files: str) -> Any:
    flags = [f"--file={file}" for file in ("docker-compose.yml", *files)]
    text = output("docker-compose", *flags, "--profile=monitoring", "config", "--format=json", cwd=clone)
    return json.loads(text)["services"]


def start(host: Host, name: str, service: dict[str, Any]) -> Container:
    mounts = {path: host.volume(f"tmp-{host.next_address()}") for path in service["tmpfs"]}
    mounts |= {volume["target"]: host.volume(volume["source"]) for volume in service.get("volumes", [])}
    command = service.get("entrypoint") or service.get("command")
    return host.start(name, service["image"], command, service.get("environment", {}), mounts)


def values(query: str) -> list[float]:
    query = query.replace("$namespace", "chiasm").replace("$__rate_interval", "5m")
    answer = httpx.get("http://127.0.0.1:9090/api/v1/query", params={"query": query})
    found = answer.json()["data"]["result"] if answer.status_code == 200 else []
    return [float(series["value"][1]) for series in found if series["value"][1] != "NaN"]


def check_scaler(host: Host, client: Client) -> None:
    scaler = scaler_query(host.clone)
    until("the scaler's series", lambda: values(scaler))
    with busy(client, 3, image=False, tokens=200):
        time.sleep(20)
        text = values(scaler)
        running = values('max_over_time(chiasm_decoder_sequences{state="running"}[20s])')
    prove(
        f"text load ({running} sequences) leaves the scaler's query at {text}", text == [0] and any(running)
    )
    with busy(client, 4, image=True, tokens=4):
        images = until("the scaler to rise", lambda: [v for v in values(scaler) if v > 4])
    prove(f"image load raises it to {images}", images)


def without_data(queries: list[str]) -> list[str]:
    time.sleep(12)  # two scrapes, for a rate
    return [query for query in queries if not values(query)]


def check_queries(host: Host, client: Client, decoder: Container) -> None:
    conditions = [re.sub(r"[<>] [\d.]+$", "", rule["expr"]) for rule in alerts(host.clone)]
    queries = [*dashboard_queries(host.clone), *conditions]
    with busy(client, 8, image=False, tokens=20) as statuses:
        until("a 429", lambda: 429 in statuses)
    empty = without_data(queries)
    decoder.terminate()
    prove("with no decoder a request gets a 503", ask(client) == 503)
    empty = without_data(empty)
    prove(f"all {len(queries)} queries of the dashboard and alerts return data {empty or ''}", not empty)
    prove("the rules are loaded and healthy", {rule["health"] for rule in loaded_rules()} == {"ok"})
    until("an alert", lambda: any(r["name"] == "ChiasmNoReplica" and r["alerts"] for r in loaded_rules()))
    prove("the missing decoder sets off ChiasmNoReplica", True)


def loaded_rules() -> Any:
    return httpx.get("http://127.0.0.1:9090/api/v1/rules").json()["data"]["groups"][0]["rules"]


def check(work: Path) -> None:
    with Host(work, "compose") as host:
        for files in ([], ["docker-compose.gpu.yml"]):
            prove(
                f"docker-compose config passes with no variables {files or ''}",
                configuration(host.clone, *files),
            )
        for extra, absent in {"gateway": ["torch", "ray"], "encoder": ["ray"]}.items():
            listed = output(work / "venvs" / extra / "bin/pip", "list", "--format=json")
            names = {package["name"] for package in yaml.safe_load(listed)}
            prove(f"the {extra} extra brings no {' or '.join(absent)}", names.isdisjoint(absent))
        (host.clone / ".env").write_text(DOTENV)
        services = configuration(host.clone)
        del services["grafana"]
        running = {name: start(host, name, service) for name, service in services.items()}
        for name, container in running.items():
            if test := services[name].get("healthcheck", {}).get("test"):
                prove(f"{name} passes its health check", until(name, lambda: container.execute(test[1:])))  # noqa: B023
        prove("the CPU kernels were compiled", list(host.volume("cache").glob("chiasm/kernels-*.so")))
        client = Client(f"http://{running['gateway'].address}:8000")
        check_scaler(host, client)
        prove("a chat request with an image succeeds", ask(client) == 200)

        more = [start(host, "vision-encoder", services["vision-encoder"]) for _ in range(2)]
        until("three encoders", lambda: client.ready() == {"encoders": 3, "decoders": 1})
        until("three targets", lambda: values('sum(up{job="chiasm-encoder"})') == [3])
        prove("the gateway and Prometheus find vision-encoder=3 through DNS", ask(client) == 200)
        with busy(client, 3, image=True, tokens=4) as statuses:
            until("load", lambda: statuses)
            more[0].terminate()
            more[1].kill()
            time.sleep(2)
        prove(f"scaling back under load fails none of {len(statuses)} requests", set(statuses) == {200})

        check_queries(host, client, running["llm-decoder"])
