import re
import tomllib
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

from chiasm.main import ENVIRONMENT
from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings
from tests.deploy.files import ROOT, alerts, manifests

SERVICES = {
    "gateway": (GatewaySettings, "gateway"),
    "vision-encoder": (EncoderSettings, "services/vision_encoder"),
    "llm-decoder": (DecoderSettings, "services/llm_decoder"),
}
KNOWN = {f"CHIASM_{name.upper()}" for kind, _ in SERVICES.values() for name in kind.model_fields}
ITEMS = manifests()
RAY = ITEMS["RayService", "decoder"]["spec"]
[WORKERS] = RAY["rayClusterConfig"]["workerGroupSpecs"]
PODS = {name: ITEMS["Deployment", name]["spec"]["template"] for name in ("gateway", "vision-encoder")}
PODS["llm-decoder"] = WORKERS["template"]
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def env_file(name):
    return dict(re.findall(r"^(\w+)=(.*)", (ROOT / "k8s/base" / name).read_text(), re.M))


def pod_settings(name, monkeypatch):
    for variable, value in env_file("chiasm.env").items():
        monkeypatch.setenv(variable, value)
    return SERVICES[name][0]()


def test_every_variable_in_the_files_and_their_docs_is_a_setting():
    patterns = ["k8s/**/*.*", "docker-compose*.yml", "gateway/Dockerfile", "services/*/Dockerfile"]
    docs = [ROOT / "docs/deploy.md", ROOT / "docs/observability.md"]
    text = "".join(path.read_text() for path in [*docs, *(p for g in patterns for p in ROOT.glob(g))])
    assert set(re.findall(r"CHIASM_[A-Z_]+", text)) - KNOWN == set()


@pytest.mark.parametrize("name", SERVICES)
def test_a_pods_port_matches_its_service_and_the_gateways_urls(name, monkeypatch):
    settings, gateway = pod_settings(name, monkeypatch), pod_settings("gateway", monkeypatch)
    service, [container] = ITEMS["Service", name]["spec"], PODS[name]["spec"]["containers"]
    assert service["selector"] == PODS[name]["metadata"]["labels"]
    assert settings.port == container["ports"][0]["containerPort"] == service["ports"][0]["port"]
    called = {url.host: url.port for url in gateway.encoder_urls + gateway.decoder_urls}
    assert name == "gateway" or (called[name], service["clusterIP"]) == (settings.port, "None")


@pytest.mark.parametrize("name", SERVICES)
def test_a_pod_is_given_the_time_to_drain(name, monkeypatch):
    pod = PODS[name]["spec"]
    pause = pod["containers"][0].get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
    assert pod["terminationGracePeriodSeconds"] > pause + pod_settings(name, monkeypatch).drain_seconds


@pytest.mark.parametrize("name", SERVICES)
def test_a_compose_service_takes_its_variables_and_installs_only_its_extra(name, monkeypatch):
    kind, folder = SERVICES[name]
    for variable, value in COMPOSE[name]["environment"].items():
        monkeypatch.setenv(variable, re.sub(r"\$\{\w+:-(.*?)\}", r"\1", str(value)))
    dockerfile, extra = (ROOT / folder / "Dockerfile").read_text(), name.split("-")[-1]
    assert COMPOSE[name]["build"]["dockerfile"] == f"{folder}/Dockerfile"
    assert f"USER 10001\nEXPOSE {kind().port}\n" in dockerfile
    assert re.findall(r"/source\[(.*)\]", dockerfile) == [extra]


def test_no_probe_of_a_gateway_depends_on_the_decoders():
    [container] = PODS["gateway"]["spec"]["containers"]
    assert {v["httpGet"]["path"] for key, v in container.items() if key.endswith("Probe")} == {"/health"}


def test_ray_in_a_pod_is_the_pinned_one_and_asks_no_metadata_address():
    assert (
        f"ray[serve]=={RAY['rayClusterConfig']['rayVersion']}" in PROJECT["optional-dependencies"]["decoder"]
    )
    dockerfile = (ROOT / "services/llm_decoder/Dockerfile").read_text()
    home = re.search(r" HOME=(\S+)", dockerfile)[1]
    assert f"echo '{{}}' > {home}/ray_bootstrap_config.yaml" in dockerfile
    assert "RAY_USAGE_STATS_ENABLED=0" in dockerfile


def test_a_replica_in_a_pod_has_the_variables_that_the_command_would_set():
    wanted = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("TOKENIZERS")}
    assert wanted.items() <= env_file("ray.env").items()


def test_the_serve_config_names_code_that_exists_and_replicas_that_can_have_pods():
    [application] = yaml.safe_load(RAY["serveConfigV2"])["applications"]
    scaling = application["deployments"][0]["autoscaling_config"]
    module, builder = application["import_path"].split(":")
    assert f"def {builder}(" in Path(find_spec(module).origin).read_text()  # to import it would import Ray
    assert callable(resolve_name(scaling["policy"]["policy_function"]))
    assert 1 <= scaling["min_replicas"] <= scaling["max_replicas"] <= WORKERS["maxReplicas"]


def test_the_model_is_named_in_one_place():
    model = env_file("chiasm.env")["CHIASM_MODEL"]
    assert [path.name for path in ROOT.glob("k8s/**/*.*") if model in path.read_text()] == ["chiasm.env"]


def test_images_are_tagged_with_the_version():
    paths = [*ROOT.glob("k8s/overlays/*/*.yaml"), *ROOT.glob("docker-compose*.yml")]
    tags = re.findall(r"(?:newTag: |image: chiasm-\w+:)([\d.]+)", "".join(p.read_text() for p in paths))
    assert set(tags) == {PROJECT["version"]}


def test_the_manual_says_what_to_do_for_each_alert():
    manual = (ROOT / "docs/deploy.md").read_text()
    assert [rule["alert"] for rule in alerts() if f"| `{rule['alert']}` |" not in manual] == []


def compose_volumes(name):
    return dict(volume.split(":")[1::-1] for volume in COMPOSE[name]["volumes"])


def claimed_volumes(name):
    pod = PODS[name]["spec"]
    claims = {v["name"]: v.get("persistentVolumeClaim", {}).get("claimName") for v in pod["volumes"]}
    return {m["mountPath"]: claims[m["name"]] for m in pod["containers"][0]["volumeMounts"]}


@pytest.mark.parametrize("volumes", [compose_volumes, claimed_volumes])
@pytest.mark.parametrize("name", ["vision-encoder", "llm-decoder"])
def test_the_gateway_mounts_no_volume_from_which_kernels_are_loaded(volumes, name):
    dockerfile = (ROOT / SERVICES[name][1] / "Dockerfile").read_text()
    [folder] = set(re.findall(r"\w+_CACHE_\w+=(/\w+)", dockerfile))
    assert volumes(name)[folder] not in [None, *volumes("gateway").values()]
    assert volumes is compose_volumes or ("PersistentVolumeClaim", volumes(name)[folder]) in ITEMS
