"""Running the workers on this machine, a few at a time."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from medisent.inference.batch import Failures
from medisent.progress import Progress
from medisent.studies.schedule import LOG, at_a_time, cores, trained_share

logger = logging.getLogger(__name__)


def run_workers(folders: Mapping[str, Path], jobs: int | None, gpus: Sequence[str]) -> Failures:
    """Run the job in each folder, continue past failures, and return each failure's cause.

    Each sees only one of the `gpus`: that which has the fewest jobs when it starts.
    """
    jobs, gpu_of = at_a_time(jobs, len(gpus)), dict[str, str]()
    # More threads than cores would slow every run tenfold.
    threads = {"OMP_NUM_THREADS": str(cores() // jobs)} if jobs > 1 else {}
    waiting, failures = list(folders), {}
    running: dict[str, subprocess.Popen[bytes]] = {}
    try:
        with Progress("Runs") as progress:
            while waiting or running:
                while waiting and len(running) < jobs:
                    name = waiting.pop(0)
                    environment = dict(threads)
                    if gpus:
                        gpu_of[name] = min(gpus, key=[gpu_of[other] for other in running].count)
                        environment["CUDA_VISIBLE_DEVICES"] = gpu_of[name]
                    running[name] = _start(folders[name], environment)
                time.sleep(0.25)
                for name in [
                    name for name, process in running.items() if process.poll() is not None
                ]:
                    (process := running.pop(name)).communicate()
                    if process.returncode:
                        failures[name] = _cause(folders[name] / LOG, process.returncode)
                    logger.info("%s: %s", name, failures.get(name, "done"))
                done = len(folders) - len(waiting) - len(running)
                if share := done + sum(trained_share(folders[name]) for name in running):
                    progress.update(share / len(folders), f"{done} of {len(folders)} done")
    finally:
        for process in running.values():
            process.communicate()  # closing its input ends it
    return failures


def _start(folder: Path, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with (folder / LOG).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "medisent.studies.worker", os.path.abspath(folder)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**os.environ, "PYTHONPATH": search_path, **environment},
        )


def _cause(log: Path, code: int) -> str:
    if code < 0:
        return f"killed by signal {-code}, perhaps for lack of memory. Repeat the command."
    lines = log.read_text("utf-8", "replace").strip().splitlines() or [f"exit code {code}"]
    return f"{lines[-1].removeprefix('Error: ')} See {log}"
