"""Checks the deployment files as far as is possible with no container engine and no cluster.

    sudo PATH="$PATH" .venv/bin/python scripts/check-deploy --crds FOLDER [CHECK ...]

docs/deploy.md describes each check and lists the programs that it needs.
"""

import argparse
import importlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

CHECKS = ["api-server", "images", "chart", "compose", "monitoring", "kuberay"]


def run_checks(work: Path, checks: list[str], crds: Path) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("check-deploy: servers are started only where loopback is the only network.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in checks:
        print(f"== {name}", flush=True)
        folder = work / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        module = importlib.import_module(name.replace("-", "_"))
        module.check(*([folder, crds] if name == "api-server" else [folder]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; default: all")
    parser.add_argument("--crds", type=Path, help="a folder of the operators' CRDs, for api-server")
    parser.add_argument("--work", type=Path, help="keep the logs in this folder")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    checks = arguments.checks or CHECKS
    if set(checks) - set(CHECKS) or ("api-server" in checks and not arguments.crds):
        parser.error(f"the checks are {', '.join(CHECKS)}, and api-server needs --crds")
    if arguments.inside:
        return run_checks(arguments.work, checks, arguments.crds)
    from buildah import built_images

    with tempfile.TemporaryDirectory(prefix="check-deploy-") as scratch:
        work = (arguments.work or Path(scratch)).resolve()
        work.mkdir(exist_ok=True)
        # A namespace of processes too, so that none outlives the check.
        apart = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        again = [sys.executable, *sys.argv, "--inside", "--work", str(work)]
        bare = {"PATH": os.environ["PATH"], "HOME": str(work)}
        with nullcontext() if checks == ["api-server"] else built_images(work):
            sys.exit(subprocess.run([*apart, *again], env=bare).returncode)


if __name__ == "__main__":
    main()
