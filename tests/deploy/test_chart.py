"""The Helm chart, as `helm template` renders it. scripts/check-deploy also applies it to an API server."""

import json
import os
import runpy
import tomllib
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
import yaml

from chiasm.main import ENVIRONMENT
from chiasm_core.served_models import each_model
from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings
from tests.deploy.files import (
    CHART,
    EVERYTHING,
    GPU,
    ROOT,
    container,
    helm,
    manifests,
    pod_templates,
    variables,
)

KUBERAY = ("--set=kuberay.enabled=true",)
SETTINGS = {"gateway": GatewaySettings, "encoder": EncoderSettings, "decoder": DecoderSettings}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
each_configuration = pytest.mark.parametrize(
    "flags", [(), GPU, KUBERAY, EVERYTHING], ids=["default", "gpu", "kuberay", "everything"]
)


def component(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


def settings_of(pod):
    with mock.patch.dict(os.environ, variables(pod, lambda _: "secret")):
        return SETTINGS[component(pod)]()


def service_pods(flags):
    return {name: pod for name, pod in pod_templates(manifests(*flags)).items() if component(pod) in SETTINGS}


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


def claims(pod):
    sources = {v["name"]: v.get("persistentVolumeClaim", {}).get("claimName") for v in pod["spec"]["volumes"]}
    return {mount["mountPath"]: sources[mount["name"]] for mount in container(pod)["volumeMounts"]}


def test_the_chart_passes_helms_linter():
    done = helm("lint", "--strict", CHART, *EVERYTHING)
    assert done.returncode == 0, done.stdout


def test_the_schema_is_up_to_date_with_the_values_and_the_settings():
    wanted = runpy.run_path(ROOT / "k8s/schema.py")["schema"]()
    assert json.loads((CHART / "values.schema.json").read_text()) == wanted, "Run `make regenerate`."


def test_by_default_it_needs_no_operator_and_no_shared_storage():
    items = manifests()
    groups = {item["apiVersion"].rpartition("/")[0] for item in items.values()}
    assert groups == {"", "apps", "autoscaling", "networking.k8s.io", "policy"}
    assert set(pod_templates(items)) == {"gateway", "encoder", "decoder", "redis", "test"}
    [claim] = [item for (kind, _), item in items.items() if kind == "PersistentVolumeClaim"]
    assert claim["spec"]["accessModes"] == ["ReadWriteOnce"]
    assert claim["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}
    gateway = items["Deployment", "chiasm-gateway"]["spec"]
    assert (gateway["replicas"], gateway["strategy"]["rollingUpdate"]["maxSurge"]) == (1, 0)
    assert settings_of(gateway["template"]).api_key == ["default:secret"]
    scaler = items["HorizontalPodAutoscaler", "chiasm-encoder"]["spec"]
    assert "replicas" not in items["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("gatway.replicas=2", "gatway"),
        ("encoder.resources.limit.cpu=1", "limit"),
        ("settings.max-pixles=5", "max-pixles"),
        ("settings.api-key=k", "api-key"),
        ("models[0].name=a,models[0].model=b,models[0].decoder.gpus=1", "gpus"),
        ("models[0].name=a,models[0].model=b,models[1].name=a,models[1].model=c", "are named a"),
        ("gateway.replicas=2", "must share their uploads"),
        ("gateway.replicas=2,files.url=file:///tmp", "url"),
        ("encoder.minReplicas=9", "encoder.maxReplicas"),
        ("ingress.enabled=true", "ingress.host"),
        ("storage.kernels.existingClaim=one,storage.models.existingClaim=one", "a claim of its own"),
    ],
)
def test_wrong_values_are_refused_by_name(values, complaint):
    done = helm("template", "chiasm", CHART, "--set", values)
    assert done.returncode != 0 and complaint in done.stderr


def test_an_existing_claim_is_mounted_and_never_owned_by_the_release():
    items = manifests("--set=files.existingClaim=files,files.accessMode=ReadWriteMany,gateway.replicas=2")
    assert claims(pod_templates(items)["gateway"])["/files"] == "files"
    assert "PersistentVolumeClaim" not in {kind for kind, _ in items}


@each_configuration
def test_the_gateways_urls_lead_to_replicas_of_the_same_model_and_one_dtype(flags):
    items, pods = manifests(*flags), service_pods(flags)
    gateway, reached = settings_of(pods.pop("gateway")), 0
    for model in each_model(gateway):
        urls, dtypes = [*model.decoder_urls, *model.encoder_urls], set()
        for url in (url for url in urls if url.host != "127.0.0.1"):  # a text-only model keeps the default
            service = items["Service", url.host]["spec"]
            [pod] = [pod for pod in pods.values() if selects(service["selector"], pod)]
            replica = settings_of(pod)
            assert service["clusterIP"] == "None"
            assert url.port == replica.port == container(pod)["ports"][0]["containerPort"]
            for name in ("model", "revision", "max_model_len", "mm_processor_kwargs", "secret", "redis_url"):
                assert getattr(replica, name) == getattr(model, name)
            dtypes.add(replica.dtype)
            reached += 1
        assert dtypes in ({"float32"}, {"bfloat16"})
    assert reached == len(pods)


@each_configuration
def test_each_pod_has_limits_to_size_itself_from_and_the_time_to_drain(flags):
    for pod in service_pods(flags).values():
        pause = container(pod).get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
        assert pod["spec"]["terminationGracePeriodSeconds"] > pause + settings_of(pod).drain_seconds
        assert {"cpu", "memory"} <= set(container(pod)["resources"]["limits"])


@each_configuration
def test_every_pod_that_listens_is_under_one_network_policy(flags):
    policies = [item["spec"] for (kind, _), item in manifests(*flags).items() if kind == "NetworkPolicy"]
    for name, pod in pod_templates(manifests(*flags)).items():
        own = [policy for policy in policies if selects(policy["podSelector"]["matchLabels"], pod)]
        assert len(own) == (name != "test")
        assert name == "gateway" or all(rule["from"] for policy in own for rule in policy["ingress"])


def test_a_gateway_requests_the_disk_that_its_videos_may_fill():
    pod = service_pods(())["gateway"]
    requested = int(container(pod)["resources"]["requests"]["ephemeral-storage"].removesuffix("Gi"))
    assert requested * 2**30 > settings_of(pod).video_disk_bytes


def test_no_probe_of_a_gateway_depends_on_the_decoders():
    probes = [value for key, value in container(service_pods(())["gateway"]).items() if key.endswith("Probe")]
    assert {probe["httpGet"]["path"] for probe in probes} == {"/health"}


def test_a_gateway_with_no_key_answers_under_its_service_and_ingress_names():
    pod = service_pods(("--set=auth.enabled=false,ingress.enabled=true,ingress.host=a.example",))["gateway"]
    names = {"chiasm-gateway", "chiasm-gateway.chiasm.svc.cluster.local", "a.example"}
    assert not settings_of(pod).api_key and names <= set(settings_of(pod).allowed_hosts)


def test_pods_share_weights_and_their_hashes_but_a_gateway_never_mounts_the_kernels():
    pods = pod_templates(manifests(*EVERYTHING))
    assert (
        claims(pods["chat-encoder"])["/cache"] == claims(pods["chat-decoder"])["/cache"] == "chiasm-kernels"
    )
    assert "chiasm-kernels" not in claims(pods["gateway"]).values()
    for name in ("gateway", "chat-encoder", "chat-decoder"):
        digests = Path(variables(pods[name], str)["CHIASM_DIGEST_CACHE"])
        assert claims(pods[name])[str(digests.parent)] == "chiasm-models"


def test_each_model_gets_the_gpus_that_its_values_ask_for():
    items = manifests(*EVERYTHING)
    pods = pod_templates(items)

    def gpus(name):
        limits = container(pods[name])["resources"]["limits"]
        return {key: count for key, count in limits.items() if "/" in key}, container(pods[name])["image"]

    images = f"registry.example/team/chiasm-%s:{PROJECT['version']}-%s"
    assert gpus("chat-encoder") == ({"nvidia.com/mig-1g.10gb": 1}, images % ("encoder", "cuda"))
    assert gpus("chat-decoder") == ({"nvidia.com/gpu": 4}, images % ("decoder", "cuda"))
    assert gpus("small-decoder") == ({}, images % ("decoder", "cpu")) and "small-encoder" not in pods
    assert variables(pods["chat-decoder-head"], str)["CHIASM_TENSOR_PARALLEL_SIZE"] == "2"
    assert items["Deployment", "chiasm-chat-encoder"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert items["RayService", "chiasm-chat-decoder"]["spec"]["upgradeStrategy"] == {"type": "None"}


def test_a_replica_under_kuberay_has_the_variables_that_the_command_would_set():
    wanted = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("TOKENIZERS")}
    assert wanted.items() <= variables(service_pods(KUBERAY)["decoder"], str).items()


def test_the_ray_service_names_the_pinned_ray_and_code_that_exists():
    service = manifests(*KUBERAY)["RayService", "chiasm-decoder"]["spec"]
    version = service["rayClusterConfig"]["rayVersion"]
    assert f"ray[serve]=={version}" in PROJECT["optional-dependencies"]["decoder"]
    [application] = yaml.safe_load(service["serveConfigV2"])["applications"]
    module, builder = application["import_path"].split(":")
    assert f"def {builder}(" in Path(find_spec(module).origin).read_text()  # to import it would import Ray
    policy = application["deployments"][0]["autoscaling_config"]["policy"]
    assert callable(resolve_name(policy["policy_function"]))
