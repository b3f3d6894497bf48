"""Builds the three images with `make images`, and mounts their files."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from proof import output

from tests.deploy.files import CHART, ROOT

REGISTRY = "localhost"


@contextmanager
def built_images(work: Path) -> Iterator[None]:
    """Describes the images in `work`, for `read_images`. The variable BUILD_FLAGS adds flags for buildah."""
    with (work / "build.log").open("w") as log:
        command = ["make", "images", "ENGINE=buildah", f"REGISTRY={REGISTRY}"]
        subprocess.run(command, cwd=ROOT, stdout=log, check=True)
    version = (CHART / "Chart.yaml").read_text().partition("appVersion:")[2].split()[0]
    with ExitStack() as stack:
        images = {}
        for name in (f"gateway:{version}", f"encoder:{version}-cpu", f"decoder:{version}-cpu"):
            working = output("buildah", "from", "--pull-never", f"{REGISTRY}/chiasm-{name}").strip()
            stack.callback(output, "buildah", "rm", working)
            config = json.loads(output("buildah", "inspect", working))["Docker"]["config"]
            images[f"chiasm-{name}"] = config | {"Root": output("buildah", "mount", working).strip()}
        (work / "images.json").write_text(json.dumps(images))
        yield


def read_images(work: Path) -> dict[str, dict[str, Any]]:
    """Each image's configuration in Docker's format, with the folder of its files as `Root`."""
    return dict(json.loads((work / "images.json").read_text()))
