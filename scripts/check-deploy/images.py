"""Checks that each image has all that its service may import, now that parts of its packages are deleted."""

from pathlib import Path

from host import Host
from proof import output, prove

EVERY_MODULE = """
import importlib, pkgutil
def import_all(name):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        if not module.name.endswith("__main__") and "triton" not in module.name:  # it comes with CUDA
            importlib.import_module(module.name)
"""
SCRIPTS = {
    "gateway": """
import_all("chiasm_gateway")
import_all("chiasm_core.families")
import fsspec, transformers
for name in "Gemma3 Gemma4 GotOcr2 Idefics2 Idefics3 LlavaNext Pixtral Qwen2VL".split():
    getattr(transformers, name + "ImageProcessorPil")()
store = fsspec.filesystem("s3", key="key", secret="secret", client_kwargs={"region_name": "us-east-1"})
assert "Signature" in store.url("bucket/file")  # which needs S3's description, and no network
""",
    "encoder": """
import_all("chiasm_encoder")
from transformers import Qwen3VLForConditionalGeneration  # as --load-format dummy does
from chiasm_core.compute.cpu.native import library
assert library()
""",
    "decoder": """
import_all("chiasm_decoder")
import ray.autoscaler._private.kuberay.run_autoscaler, ray.scripts.scripts  # what KubeRay's pods run
from ray.dashboard import optional_deps, utils
from ray.dashboard.subprocesses.module import SubprocessModule
for kind in (utils.DashboardAgentModule, utils.DashboardHeadModule, SubprocessModule):
    assert utils.get_all_modules(kind)
""",
}


def check(folder: Path) -> None:
    with Host(folder) as host:
        for image, config in host.images.items():
            service = image.removeprefix("chiasm-").partition(":")[0]
            size = int(output("du", "--summarize", "--bytes", config["Root"]).split()[0])
            prove(f"{image} has {size / 1e6:.0f} MB of files, and a health check", config["Healthcheck"])
            mounts = {"/tmp": host.own_volume("tmp"), "/cache": host.own_volume("cache")}
            run = host.start(service, image, ["python", "-c", EVERY_MODULE + SCRIPTS[service]], {}, mounts)
            status = run.process.wait(300)
            prove(
                f"it imports every module of the {service} {run.log.read_text() * bool(status)}", not status
            )
