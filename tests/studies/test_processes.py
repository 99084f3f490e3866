"""A study's runs as real processes."""

import subprocess
import sys
import time

from filelock import FileLock

from medisent.engine.weights import load_tensors
from tests.helpers import read_rows
from tests.studies.test_study import RUN, write_study


def test_a_killed_study_carries_on_and_a_failed_run_spares_the_others(blobs, tmp_path, cli):
    training = {"steps": 60, "checkpoint_seconds": 0, "batch_size": 2, "validations": 1}
    shared = {"model": {"widths": [8]}, "data": {"patch_size": 16}, "training": training}
    path = write_study(tmp_path, ["unet", "dgnet"], domains=["b"], jobs=2, **shared)
    arguments, run = (
        ["study", path, blobs, "-o", tmp_path / "out"],
        tmp_path / "out/runs/unet" / RUN,
    )
    with subprocess.Popen(
        [sys.executable, "-m", "medisent", *arguments, "--set=jobs=1"]
    ) as process:
        while not (run / "provenance.json").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    with FileLock(run / "state/lock", timeout=60):  # its worker ends too
        step = load_tensors(run / "state/checkpoint.pt")["record"]["step"]
    assert step < 60
    code, said = cli(*arguments)
    log = (tmp_path / "out/jobs/unet" / RUN / "log.txt").read_text()
    assert f"Resuming at step {step}." in log
    assert (code, "dgnet needs scans of two domains" in said) == (1, True)
    assert {row["method"] for row in read_rows(tmp_path / "out/scores.csv")} == {"unet"}
    assert str(tmp_path) not in log
