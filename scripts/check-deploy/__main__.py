"""Checks the last commit's deployment files as far as is possible with no Docker engine and no cluster.

    .venv/bin/python scripts/check-deploy --crds FOLDER [schemas] [compose] [pods]

docs/deploy.md lists the programs that it needs. Run it as root: it makes a network namespace.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CHECKS = ["schemas", "compose", "pods"]
TORCH = "torch==2.13.0"


def prepare(work: Path, extras: list[str]) -> None:
    """A fresh clone, and each extra alone in an environment, as its Dockerfile installs it."""
    shutil.rmtree(work / "run", ignore_errors=True)
    subprocess.run(["git", "clone", "-q", ROOT, work / "run/clone"], check=True)
    for extra in extras:
        venv = work / "venvs" / extra
        if not (venv / "pyvenv.cfg").exists():  # without it, pip would install into the system
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for package in [TORCH] * (extra != "gateway") + [f"{work}/run/clone[{extra}]"]:
            subprocess.run([venv / "bin/pip", "install", "-q", package], check=True)


def check(work: Path, checks: list[str], crds: Path) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("check-deploy: servers are started only where loopback is the only network.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    sys.path.append(str(ROOT))
    import compose
    import pods
    import schemas

    if "schemas" in checks:
        schemas.check(work / "run", crds)
    if "compose" in checks:
        compose.check(work)
    if "pods" in checks:
        pods.check(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; default: all")
    parser.add_argument("--crds", type=Path, help="a folder of the operators' CRDs, for `schemas`")
    parser.add_argument("--work", type=Path, help="keep the environments and logs in this folder")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    checks = arguments.checks or CHECKS
    if set(checks) - set(CHECKS) or ("schemas" in checks and not arguments.crds):
        parser.error(f"the checks are {', '.join(CHECKS)}, and schemas needs --crds")
    if arguments.inside:
        return check(arguments.work, checks, arguments.crds)
    with tempfile.TemporaryDirectory(prefix="check-deploy-") as scratch:
        work = (arguments.work or Path(scratch)).resolve()
        prepare(work, [] if checks == ["schemas"] else ["gateway", "encoder", "decoder"])
        # A namespace of processes too, so that none outlives the check.
        apart = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        again = [sys.executable, *sys.argv, "--inside", "--work", str(work)]
        bare = {"PATH": os.environ["PATH"], "HOME": str(work / "run")}
        sys.exit(subprocess.run([*apart, *again], env=bare).returncode)


if __name__ == "__main__":
    main()
