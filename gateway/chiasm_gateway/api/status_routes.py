"""/ready and /metrics, for whoever runs the gateway. Neither needs a key."""

from collections import Counter
from typing import Any

from fastapi import Request
from prometheus_client import generate_latest

from chiasm_core.errors import Unavailable
from chiasm_core.served_models import each_model
from chiasm_core.settings import GatewaySettings
from chiasm_gateway import metrics
from chiasm_gateway.scrapes import Target, merged_report, replica_targets, sibling_targets
from chiasm_gateway.serving.gateway import Gateway


def readiness(gateway: Gateway, model: str | None) -> dict[str, Any]:
    """Counts the ready replicas of one model, or of all. It raises only if no model at all can be served."""
    names = [gateway.resolve(model)[1].name] if model else list(gateway.clients)
    counts = {name: gateway.clients[name].ready_counts() for name in names}
    absent = {name: [service for service, n in own.items() if not n] for name, own in counts.items()}
    if all(absent.values()):
        where = "" if len(gateway.clients) == 1 else f" for {names[0]}"
        others = " No other model can be served either." if len(names) > 1 else ""
        raise Unavailable(f"No {' and no '.join(absent[names[0]])} is ready{where}.{others}")
    by_model = {
        name: {"encoders": own.get("encoder", 0), "decoders": own["decoder"]} for name, own in counts.items()
    }
    total: Counter[str] = Counter()
    for own in by_model.values():
        total.update(own)
    return {**total, "models": by_model} if len(names) > 1 else dict(total)


class MetricsReport:
    """Completes this process's own metrics. Key names are added only for the operator's key."""

    def __init__(self, gateway: Gateway, settings: GatewaySettings) -> None:
        self.keys = gateway.admission.keys
        self.settings = settings
        self.replicas: list[Target] = []
        for own in each_model(settings) if settings.replica_metrics else ():
            name = own.model_names[0]
            self.replicas += replica_targets(name, "decoder", own.decoder_urls)
            if gateway.models[name].takes_images:
                self.replicas += replica_targets(name, "encoder", own.encoder_urls)

    async def __call__(self, request: Request, own: bytes) -> bytes:
        authorization, ports = request.headers.get("authorization", ""), self.settings.sibling_ports
        is_operator = self.keys.is_operator(authorization)
        if is_operator:
            own += generate_latest(metrics.BY_KEY)
        if not self.settings.own_port:
            return await merged_report(own, self.replicas)
        if request.scope["server"][1] in ports:  # a sibling is asking
            return own
        return await merged_report(b"", sibling_targets(ports, authorization * is_operator) + self.replicas)
