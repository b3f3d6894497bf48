"""Applies the overlays to a real kube-apiserver that has the operators' CRDs."""

# PyYAML has no types.
# mypy: disable-error-code="import-untyped"

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml
from proof import output, prove, until

SERVER = ["--server=https://127.0.0.1:6443", "--insecure-skip-tls-verify", "--token=check"]


def kubectl(*arguments: str | Path, given: object = None) -> subprocess.CompletedProcess[str]:
    command = ["kubectl", *SERVER, "--warnings-as-errors", *arguments]
    return subprocess.run(command, input=json.dumps(given), text=True, capture_output=True)


def accepted(claim: str, *arguments: str | Path, given: object = None) -> None:
    done = kubectl(*arguments, "--validate=strict", given=given)
    prove(f"{claim} {done.stderr}".strip(), done.returncode == 0)


def start(stack: ExitStack, folder: Path) -> None:
    output("openssl", "genrsa", "-out", folder / "key", "2048")
    (folder / "tokens").write_text("check,check,check,system:masters\n")
    apiserver = (
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --cert-dir=certs "
        "--advertise-address=192.0.2.1 --endpoint-reconciler-type=none --token-auth-file=tokens "
        "--service-account-key-file=key --service-account-signing-key-file=key "
        "--service-account-issuer=check --service-cluster-ip-range=10.96.0.0/16 "
        "--disable-admission-plugins=ServiceAccount"  # no controller runs, to make the default account
    )
    log = stack.enter_context((folder / "apiserver.log").open("w"))
    for command in ("etcd", apiserver):
        process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log))
        stack.callback(process.kill)
    until("kube-apiserver", lambda: kubectl("get", "--raw=/readyz").returncode == 0)


def pods_of(item: dict[str, Any]) -> list[dict[str, Any]]:
    """Pod Security judges only pods, and no CRD's schema checks a pod as Kubernetes does."""
    templates = []
    if item["kind"] in ("Deployment", "StatefulSet"):
        templates.append(pod := item["spec"]["template"])
        for claim in item["spec"].get("volumeClaimTemplates", []):
            pod["spec"].setdefault("volumes", []).append({"name": claim["metadata"]["name"], "emptyDir": {}})
    if item["kind"] == "RayService":
        cluster = item["spec"]["rayClusterConfig"]
        templates = [group["template"] for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]]
        sidecar = {key: cluster["autoscalerOptions"][key] for key in ("securityContext", "volumeMounts")}
        templates[0]["spec"]["containers"].append({"name": "autoscaler", "image": "ray", **sidecar})
    metadata = {"generateName": "check-", "namespace": "chiasm"}
    return [{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": t["spec"]} for t in templates]


def check(run: Path, crds: Path) -> None:
    overlays = {name: run / "clone/k8s/overlays" / name for name in ("cpu", "gpu")}
    overlays["gpu with every component"] = every = run / "clone/k8s/overlays/every"
    every.mkdir()
    text = (overlays["gpu"] / "kustomization.yaml").read_text()
    (every / "kustomization.yaml").write_text(text.replace("#  - ", "  - "))
    trial = ("create", "--dry-run=server", "-f", "-")
    with ExitStack() as stack:
        start(stack, run)
        accepted("the CRDs install", "create", "-f", crds)
        kubectl("wait", "--for=condition=Established", "crd", "--all")
        for name, overlay in overlays.items():
            if overlay == every:  # a claim's access modes cannot change
                kubectl("-n", "chiasm", "delete", "pvc", "--all", "--wait=false")
                for claim in ("models", "files"):
                    kubectl("-n", "chiasm", "patch", "pvc", claim, "-p", '{"metadata": {"finalizers": null}}')
            accepted(f"{name}: the overlay applies with no warning", "apply", "-k", overlay)
            items = list(yaml.safe_load_all(output("kubectl", "kustomize", overlay)))
            pods = [pod for item in items for pod in pods_of(item)]
            given = {"apiVersion": "v1", "kind": "List", "items": pods}
            accepted(f"{name}: all {len(pods)} pods pass restricted Pod Security", *trial, given=given)
        del pods[0]["spec"]["securityContext"]
        prove("control: a root pod is refused", "PodSecurity" in kubectl(*trial, given=pods[0]).stderr)
        for item in items:
            if item["kind"] in ("RayService", "ScaledObject", "PodMonitor", "PrometheusRule"):
                item["spec"]["misspelt"] = 1
                refusal = kubectl(*trial, "--validate=strict", given=item).stderr
                prove(f"control: a {item['kind']} with an unknown field is refused", "misspelt" in refusal)
