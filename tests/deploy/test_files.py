"""The Dockerfiles, their pins and the Compose files."""

import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings
from tests.deploy.files import CHART, DOCKERFILES, ROOT, alerts

SETTINGS = {"gateway": GatewaySettings, "encoder": EncoderSettings, "decoder": DecoderSettings}
COMPOSE_SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
COMPOSE = {name.split("-")[-1]: service for name, service in COMPOSE_SERVICES.items()}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(service):
    """The versions in the requirements files that the service's Dockerfile copies."""
    files = re.findall(r"docker/requirements/\w+\.txt", DOCKERFILES[service].read_text())
    lines = [line for file in files for line in (ROOT / file).read_text().splitlines()[1:]]
    assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+", line) for line in lines)
    return dict(line.split("==") for line in lines)


@pytest.mark.parametrize("service", SETTINGS)
def test_an_images_pins_satisfy_pyproject(service):
    pinned = pins(service)
    for requirement in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"][service]):
        version = pinned.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement}: run `make regenerate`."


def test_no_image_has_another_services_heavy_packages():
    assert {"torch", "ray"}.isdisjoint(pins("gateway")) and "ray" not in pins("encoder")
    assert f"TORCH := {pins('decoder')['torch']}\n" in (ROOT / "Makefile").read_text()


def test_the_encoders_and_the_decoders_images_share_the_layer_with_torch():
    encoder, decoder = (
        DOCKERFILES[name].read_text().partition("whl/$TORCH") for name in ("encoder", "decoder")
    )
    assert encoder[:2] == decoder[:2] and encoder[1]


def test_every_variable_in_the_files_and_their_docs_exists():
    known = {f"CHIASM_{name.upper()}" for kind in SETTINGS.values() for name in kind.model_fields}
    paths = [*CHART.rglob("*.*"), *ROOT.glob("docker-compose*.yml"), *DOCKERFILES.values()]
    text = "".join(
        path.read_text() for path in [*paths, ROOT / "docs/deploy.md", ROOT / "docs/observability.md"]
    )
    assert set(re.findall(r"CHIASM_[A-Z_]+", text)) - known == {"CHIASM_DIGEST_CACHE"}


@pytest.mark.parametrize("service", SETTINGS)
def test_a_compose_service_takes_its_variables_and_listens_where_its_image_checks(service, monkeypatch):
    for variable, value in COMPOSE[service]["environment"].items():
        monkeypatch.setenv(variable, re.sub(r"\$\{\w+:-(.*?)\}", r"\1", str(value)))
    settings = SETTINGS[service]()
    assert ROOT / COMPOSE[service]["build"]["dockerfile"] == DOCKERFILES[service]
    assert f'CMD ["healthcheck", "{settings.port}"]' in DOCKERFILES[service].read_text()
    assert service == "gateway" or settings.dtype == "float32"


def test_ray_in_the_decoders_image_asks_no_metadata_address():
    dockerfile = DOCKERFILES["decoder"].read_text()
    home = re.search(r" HOME=(\S+)", dockerfile)[1]
    assert f"echo '{{}}' > {home}/ray_bootstrap_config.yaml" in dockerfile
    assert "RAY_USAGE_STATS_ENABLED=0" in dockerfile


def test_the_images_and_the_chart_have_the_projects_version():
    text = "".join(path.read_text() for path in [CHART / "Chart.yaml", *ROOT.glob("docker-compose*.yml")])
    versions = re.findall(r"(?:^version: |appVersion: |image: chiasm-\w+:)([\d.]+)", text, re.M)
    assert set(versions) == {PROJECT["version"]}


def test_the_manual_says_what_to_do_for_each_alert():
    manual = (ROOT / "docs/deploy.md").read_text()
    assert [rule["alert"] for rule in alerts() if f"| `{rule['alert']}` |" not in manual] == []


@pytest.mark.parametrize("service", ["encoder", "decoder"])
def test_composes_gateway_mounts_no_volume_from_which_kernels_are_loaded(service):
    def volumes(name):
        return dict(volume.split(":")[1::-1] for volume in COMPOSE[name]["volumes"])

    [folder] = set(re.findall(r"\w+_CACHE_\w+=(/\w+)", DOCKERFILES[service].read_text()))
    assert volumes(service)[folder] not in volumes("gateway").values()
