"""Asks Compose's Prometheus every query that the project ships."""

# The tests' helpers have no types.
# mypy: disable-error-code="no-untyped-call"

import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from compose import Compose
from host import Container, Host
from load import ask, busy
from proof import prove, until
from scenario import connect

from tests.deploy.files import alerts, dashboard_queries, scaler_query
from tests.support.requests import Client

# Limits low enough to be met, so that there are failures to count.
DOTENV = "CHIASM_FAILOVER_SECONDS=2\nCHIASM_MAX_REQUESTS=6\n"


@dataclass
class Prometheus:
    url: str

    def values(self, query: str) -> list[float]:
        query = query.replace("$namespace", "chiasm").replace("$__rate_interval", "5m")
        answer = httpx.get(f"{self.url}/api/v1/query", params={"query": query})
        found = answer.json()["data"]["result"] if answer.status_code == 200 else []
        return [float(series["value"][1]) for series in found if series["value"][1] != "NaN"]

    def without_data(self, queries: list[str]) -> list[str]:
        time.sleep(12)  # two scrapes, for a rate
        return [query for query in queries if not self.values(query)]

    def rules(self) -> Any:
        return httpx.get(f"{self.url}/api/v1/rules").json()["data"]["groups"][0]["rules"]


def check_scaler(prometheus: Prometheus, client: Client) -> None:
    scaler = scaler_query().replace('pod=~"', 'pod=~"|')  # Compose's targets have no pod label
    until("the scaler's series", lambda: prometheus.values(scaler))
    with busy(client, 3, image=False, tokens=200):
        time.sleep(12)
        text = prometheus.values(scaler)
        running = prometheus.values('max_over_time(chiasm_decoder_sequences{state="running"}[20s])')
    prove(
        f"text load ({running} sequences) leaves the scaler's query at {text}", text == [0] and any(running)
    )
    with busy(client, 4, image=True, tokens=4):
        images = until("the scaler to rise", lambda: [v for v in prometheus.values(scaler) if v > 4])
    prove(f"image load raises it to {images}", images)


def check_queries(prometheus: Prometheus, client: Client, decoder: Container) -> None:
    # Redis has not failed, so the rule about its errors has no series.
    rules = [rule for rule in alerts() if rule["alert"] != "ChiasmRedisErrors"]
    queries = [*dashboard_queries(), *(re.sub(r"[<>] [\d.]+$", "", rule["expr"]) for rule in rules)]
    with busy(client, 8, image=False, tokens=20) as statuses:
        until("a 429", lambda: 429 in statuses)
    empty = prometheus.without_data(queries)
    decoder.terminate()
    prove("with no decoder a request gets a 503", ask(client) == 503)
    empty = prometheus.without_data(empty)
    prove(f"all {len(queries)} queries of the dashboard and alerts return data {empty or ''}", not empty)
    prove("the rules are loaded and healthy", {rule["health"] for rule in prometheus.rules()} == {"ok"})
    until("an alert", lambda: any(r["name"] == "ChiasmNoReplica" and r["alerts"] for r in prometheus.rules()))
    prove("the missing decoder sets off ChiasmNoReplica", True)


def check(folder: Path) -> None:
    with Host(folder) as host:
        compose = Compose(host, DOTENV)
        server, running = compose.start("prometheus"), compose.up()
        server.check_running()
        prometheus = Prometheus(f"http://{server.address}:9090")
        client = connect(running["gateway"], "", encoders=1, decoders=1)
        check_scaler(prometheus, client)
        check_queries(prometheus, client, running["decoder"])
