"""Two torchrun nodes on the loopback interface train SDNet for 5 minutes. One is killed half way.

    python -m benchmarks.two_nodes ACDC RUN

Both are then started again, with the same command.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

import medisent
from medisent.catalogue.bundles import find_bundle


def start(node, manifest, run):
    launch = f"--nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port 29617".split()
    options = ["--recipe", "acdc", "--training::minutes", "5", "--resume", "True"]
    config = find_bundle("sdnet").folder / "configs/train.json"
    given = "--config_file", config, "--manifest", manifest, "--output_dir", run, *options
    return subprocess.Popen(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "-m",
            "monai.bundle",
            "run",
            *given,
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    )


def about(run):
    path = Path(run, "provenance.json")
    return json.loads(path.read_text()) if path.exists() else {"minutes": 0}


def main(manifest, run):
    first, second = (start(node, manifest, run) for node in range(2))
    while about(run)["minutes"] < 2.5:
        assert first.poll() is None
        time.sleep(1)
    for process in [*psutil.Process(second.pid).children(recursive=True), second]:
        process.kill()
    print(f"Killed after step {about(run)['steps']}. The other node's code: {first.wait()}")
    assert [node.wait() for node in [start(node, manifest, run) for node in range(2)]] == [0, 0]
    print({key: about(run)[key] for key in ("steps", "minutes", "validation", "weights_sha256")})
    print(medisent.evaluate(manifest, run).summary.round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
