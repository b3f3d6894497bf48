"""Runs the pods of the chart's default values, with a tiny model on a claim."""

from pathlib import Path

import scenario
from host import Host
from kubelet import Kubelet
from load import ask
from proof import prove


def check(folder: Path) -> None:
    with Host(folder) as host:
        kubelet = Kubelet(host)
        pods = {name: kubelet.start(name) for name in ("redis", "decoder", "encoder", "gateway")}
        for name, pod in pods.items():
            prove(f"the {name} passes its three probes", pod.wait())
        gateway, key = pods["gateway"].container, kubelet.secret("API_KEY")
        keyless = scenario.connect(gateway, "", encoders=1, decoders=1)
        prove("a request without the generated key is refused", ask(keyless) == 401)
        test = kubelet.start("test").container
        status = test.process.wait(120)
        prove(f"helm test's pod succeeds: {test.log.read_text().strip()}", status == 0)
        keys = ["sh", "-c", 'test "$(redis-cli dbsize)" -gt 0']
        prove("Redis takes the generated password, and holds tiles", pods["redis"].container.execute(keys))

        def hashes() -> dict[Path, int]:
            memos = (path for path in (host.volume("models") / ".digests").iterdir() if not path.suffix)
            return {path: path.stat().st_mtime_ns for path in memos}

        before = hashes()
        scenario.run(gateway, pods["decoder"].container, lambda name: kubelet.start(name).wait(), key)
        prove(
            f"the new pods hashed none of the model's {len(before)} files again",
            before and hashes() == before,
        )
