"""Reads the deployment files of a checkout."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def manifests(root=ROOT):
    """The base's objects, by kind and name."""
    items = [i for path in (root / "k8s/base").glob("*.yaml") for i in yaml.safe_load_all(path.read_text())]
    return {(item["kind"], item["metadata"]["name"]): item for item in items if "metadata" in item}


def scaler_query(root=ROOT):
    return manifests(root)["ScaledObject", "vision-encoder"]["spec"]["triggers"][0]["metadata"]["query"]


def alerts(root=ROOT):
    groups = yaml.safe_load((root / "monitoring/alerts.yaml").read_text())["spec"]["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard_queries(root=ROOT):
    panels = json.loads((root / "monitoring/grafana/chiasm.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", [])]
