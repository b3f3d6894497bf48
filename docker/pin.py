"""Writes docker/requirements/*.txt: the packages of each image, at the versions installed beside this Python.

Run it with `make regenerate`, on Linux, so that the images get the versions that the tests ran with.
"""

import tomllib
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

FOLDER = Path(__file__).parent
HEADER = "# Written by `make regenerate`. Do not edit.\n"
IMAGE_PYTHON = {"python_version": "3.11", "python_full_version": "3.11.13"}
CUDA_PACKAGES = ("cuda-", "nvidia-", "triton")  # they come with a CUDA build of torch, which pins them


def pins(requirements: Iterable[str]) -> set[str]:
    """NAME==VERSION for these requirements and for all that they depend on."""
    found, seen = set(), set()
    pending = [(Requirement(text), "") for text in requirements]
    while pending:
        requirement, parent_extra = pending.pop()
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if marker and not marker.evaluate(IMAGE_PYTHON | {"extra": parent_extra}):
            continue
        if name.startswith(CUDA_PACKAGES):
            continue
        installed = distribution(name)
        found.add(f"{name}=={installed.version.partition('+')[0]}")
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(Requirement(text), extra) for text in installed.requires or []]
    return found


def main() -> None:
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    extras["gateway"].append("s3fs")  # so that the chart's `files.url` works with the image as it is
    files = {"torch": pins(["torch"])}  # a layer that the encoder's and the decoder's images share
    for service in ("gateway", "encoder", "decoder"):
        needed = pins([*project["dependencies"], *extras[service]])
        files[service] = needed if service == "gateway" else needed - files["torch"]
    for name, lines in files.items():
        (FOLDER / "requirements" / f"{name}.txt").write_text(HEADER + "\n".join(sorted(lines)) + "\n")


if __name__ == "__main__":
    main()
