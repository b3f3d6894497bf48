"""Reads the deployment files, and renders the Helm chart."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "k8s/chiasm"
DOCKERFILES = {
    "gateway": ROOT / "gateway/Dockerfile",
    "encoder": ROOT / "services/vision_encoder/Dockerfile",
    "decoder": ROOT / "services/llm_decoder/Dockerfile",
}
GPU = (f"--values={CHART}/values-gpu.yaml",)
EVERYTHING = (*GPU, f"--values={ROOT}/tests/deploy/everything.yaml")


def helm(*arguments):
    """Runs Helm, which never reads the user's kubeconfig."""
    program = shutil.which("helm") or shutil.which("helm", path=f"{sys.prefix}/helm/bin")
    assert program, "Helm is not installed. Run scripts/install-helm.sh .venv"
    environment = os.environ | {"KUBECONFIG": os.devnull}
    return subprocess.run([program, *arguments], text=True, capture_output=True, env=environment)


@cache
def manifests(*flags):
    """The objects of a release named chiasm, by kind and name."""
    done = helm("template", "chiasm", CHART, "--namespace=chiasm", *flags)
    assert done.returncode == 0, done.stderr
    items = [item for item in yaml.load_all(done.stdout, yaml.CSafeLoader) if item]
    by_name = {(item["kind"], item["metadata"]["name"]): item for item in items}
    assert len(by_name) == len(items)
    return by_name


def pod_templates(items):
    """The pods that these objects lead to, by name without the release's. Ray's head is NAME-head."""
    pods = {}
    for (kind, full_name), item in items.items():
        name = full_name.removeprefix("chiasm-")
        if kind in ("Deployment", "StatefulSet"):
            pods[name] = item["spec"]["template"]
        elif kind == "Pod":
            pods[name] = item
        elif kind == "RayService":
            cluster = item["spec"]["rayClusterConfig"]
            pods[name] = cluster["workerGroupSpecs"][0]["template"]
            pods[f"{name}-head"] = cluster["headGroupSpec"]["template"]
    return pods


def container(pod):
    [only] = pod["spec"]["containers"]
    return only


def variables(pod, look_up):
    """A pod's environment as the kubelet builds it. `look_up` gives the value of a `valueFrom`."""
    found = {}
    for entry in container(pod)["env"]:
        assert entry["name"] not in found
        if "valueFrom" in entry:
            found[entry["name"]] = look_up(entry["valueFrom"])
        else:
            found[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda name: found[name[1]], entry["value"])
    return found


def scaler_query():
    scaler = manifests("--set=keda.enabled=true")["ScaledObject", "chiasm-encoder"]
    return scaler["spec"]["triggers"][0]["metadata"]["query"]


def alerts():
    groups = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard_queries():
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", [])]
