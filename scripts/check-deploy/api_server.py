"""Installs the chart on a real kube-apiserver, with and without the operators' CRDs. No pod runs."""

# The tests' helpers have no types.
# mypy: disable-error-code="no-untyped-call"

import copy
import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from proof import output, prove, until

from tests.deploy.files import CHART, EVERYTHING, GPU, ROOT, manifests, pod_templates

OVERLAYS_COMMIT = "fc07d8d"  # the release that had Kustomize overlays
# The upgrade step in CHANGELOG.md.
REMOVE_OVERLAY = """
kubectl -n chiasm delete rayservice decoder --cascade=foreground
kubectl -n chiasm delete --ignore-not-found scaledobject/vision-encoder statefulset/ray-redis \\
  {deployment,service,pdb,networkpolicy}/{gateway,vision-encoder,llm-decoder,redis,ray-redis} \\
  networkpolicy/{deny-by-default,ray-head} {podmonitor,prometheusrule}/chiasm configmap/chiasm-dashboard
"""
KEEP_DATA = (
    "--set=files.existingClaim=files,storage.models.existingClaim=models",
    "--set=gateway.serviceName=gateway,gateway.replicas=2,auth.existingSecret=chiasm-gateway",
)
OPERATORS = "--set=kuberay.enabled=true,keda.enabled=true,monitoring.enabled=true"
TRIAL = ("create", "--dry-run=server", "--validate=strict", "-f", "-")


def run(*command: str | Path, given: object = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=json.dumps(given), text=True, capture_output=True)


def kubectl(*arguments: str | Path, given: object = None) -> subprocess.CompletedProcess[str]:
    return run("kubectl", "--namespace=chiasm", "--warnings-as-errors", *arguments, given=given)


def install(*flags: str) -> subprocess.CompletedProcess[str]:
    return run("helm", "upgrade", "--install", "chiasm", CHART, "--namespace=chiasm", *flags)


def get(name: str) -> Any:
    return json.loads(output("kubectl", "--namespace=chiasm", "get", name, "--output=json"))


def succeeds(claim: str, done: subprocess.CompletedProcess[str]) -> None:
    prove(f"{claim} {done.stderr}".strip(), done.returncode == 0)


def spawn(stack: ExitStack, folder: Path, command: str) -> None:
    log = stack.enter_context((folder / f"{command.split()[0]}.log").open("w"))
    process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log))
    stack.callback(process.kill)


def start(stack: ExitStack, folder: Path) -> None:
    output("openssl", "genrsa", "-out", folder / "key", "2048")
    (folder / "tokens").write_text("check,check,check,system:masters\n")
    os.environ["KUBECONFIG"] = str(folder / "kubeconfig")
    for words in (
        "set-cluster check --server=https://127.0.0.1:6443 --insecure-skip-tls-verify",
        "set-credentials check --token=check",
        "set-context check --cluster=check --user=check",
        "use-context check",
    ):
        output("kubectl", "config", *words.split())
    spawn(stack, folder, "etcd --unsafe-no-fsync")
    apiserver = (
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --cert-dir=certs "
        "--advertise-address=192.0.2.1 --endpoint-reconciler-type=none --token-auth-file=tokens "
        "--service-account-key-file=key --service-account-signing-key-file=key "
        "--service-account-issuer=check --service-cluster-ip-range=10.96.0.0/16 "
        "--disable-admission-plugins=ServiceAccount"  # no controller makes the default account
    )
    spawn(stack, folder, apiserver)
    until("kube-apiserver", lambda: kubectl("get", "--raw=/readyz").returncode == 0)
    kubectl("create", "namespace", "chiasm")
    kubectl("label", "namespace", "chiasm", "pod-security.kubernetes.io/enforce=restricted")


def pods_of(items: Any) -> list[dict[str, Any]]:
    """Pod Security judges only pods, and no CRD's schema checks a pod as Kubernetes does."""
    pods = []
    for name, template in pod_templates(items).items():
        spec = copy.deepcopy(template["spec"])
        if name == "ray-redis":
            spec["volumes"] = [{"name": "data", "emptyDir": {}}]
        if name.endswith("-head"):
            cluster = items["RayService", f"chiasm-{name.removesuffix('-head')}"]["spec"]["rayClusterConfig"]
            sidecar = {key: cluster["autoscalerOptions"][key] for key in ("securityContext", "volumeMounts")}
            spec["containers"].append({"name": "autoscaler", "image": "ray", **sidecar})
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    return pods


def validate(name: str, *flags: str) -> None:
    items = manifests(*flags)
    objects = [*items.values(), *pods_of(items)]
    done = kubectl(*TRIAL, given={"apiVersion": "v1", "kind": "List", "items": objects})
    succeeds(
        f"{name}: {len(objects)} objects and pods pass strict validation and restricted Pod Security", done
    )


def check_plain_cluster() -> None:
    validate("default values")
    validate("GPUs", *GPU)
    root = pods_of(manifests())[0]
    del root["spec"]["securityContext"]
    prove("control: a root pod is refused", "PodSecurity" in kubectl(*TRIAL, given=root).stderr)
    prove("control: the operators' objects are refused", "no matches for kind" in install(OPERATORS).stderr)
    succeeds("helm install needs no values and no CRD", install())
    secrets, claim = get("secret/chiasm-secrets")["data"], get("pvc/chiasm-files")["metadata"]["uid"]
    succeeds("helm upgrade changes a setting", install("--set=settings.max-pdf-pages=500"))
    prove("it keeps the generated secrets", get("secret/chiasm-secrets")["data"] == secrets)
    succeeds("helm uninstall", run("helm", "uninstall", "chiasm", "--namespace=chiasm"))
    kept = get("pvc/chiasm-files")["metadata"]
    prove("it keeps the uploads' claim", kept["uid"] == claim and "deletionTimestamp" not in kept)
    refusal = install(
        "--set=files.existingClaim=chiasm-files,files.accessMode=ReadWriteMany,gateway.replicas=2"
    )
    prove(
        "two gateways are refused on an existing ReadWriteOnce claim", "share their uploads" in refusal.stderr
    )


def check_operators() -> None:
    validate("every feature", *EVERYTHING)
    for kind in ("RayService", "ScaledObject", "PodMonitor", "PrometheusRule"):
        item = copy.deepcopy(next(i for i in manifests(*EVERYTHING).values() if i["kind"] == kind))
        item["spec"]["misspelt"] = 1
        prove(
            f"control: a {kind} with an unknown field is refused",
            "misspelt" in kubectl(*TRIAL, given=item).stderr,
        )


def check_upgrade_from_overlays(folder: Path) -> None:
    def claims() -> list[tuple[str, bool]]:
        found = (get(f"pvc/{name}")["metadata"] for name in ("files", "models"))
        return [(metadata["uid"], "deletionTimestamp" in metadata) for metadata in found]

    output("git", "archive", f"--output={folder}/old.tar", OVERLAYS_COMMIT, "k8s", "monitoring", cwd=ROOT)
    output("tar", "-xf", "old.tar", cwd=folder)
    succeeds("the released overlay applies", run("kubectl", "apply", "-k", folder / "k8s/overlays/cpu"))
    before = claims()
    succeeds("the upgrade step removes it", run("bash", "-ec", REMOVE_OVERLAY))
    left = get("deployment,statefulset,service,pdb,networkpolicy,rayservice,scaledobject")["items"]
    prove("none of its workloads, Services or policies is left", not left)
    succeeds("the chart installs in its place", install(*KEEP_DATA, OPERATORS))
    volumes = get("deployment/chiasm-gateway")["spec"]["template"]["spec"]["volumes"]
    prove(
        "the gateways mount the old claim",
        {"name": "files", "persistentVolumeClaim": {"claimName": "files"}} in volumes,
    )
    succeeds("helm uninstall", run("helm", "uninstall", "chiasm", "--namespace=chiasm"))
    prove("the files and models claims are untouched throughout", claims() == before)


def check(folder: Path, crds: Path) -> None:
    with ExitStack() as stack:
        start(stack, folder)
        check_plain_cluster()
        succeeds("the CRDs install", run("kubectl", "create", "-f", crds))
        kubectl("wait", "--for=condition=Established", "crd", "--all")
        controllers = "--controllers=garbagecollector --leader-elect=false --secure-port=0"  # for --cascade
        spawn(stack, folder, f"kube-controller-manager --kubeconfig=kubeconfig {controllers}")
        check_operators()
        check_upgrade_from_overlays(folder)
