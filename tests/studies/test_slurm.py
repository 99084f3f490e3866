"""Studies as job arrays: against stand-ins for Slurm's commands, and against a real one."""

import os
import pickle
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import medisent
from medisent import MedisentError
from medisent.studies import slurm
from medisent.studies.design import Slurm
from tests.helpers import TINY, provenance
from tests.studies.test_study import RUN, write_study


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """`sbatch` keeps its script; `squeue` lists a job once for each line of the file `queue`."""
    (folder := tmp_path / "bin").mkdir()
    scripts = {
        "sbatch": f'cp "$1" {folder}/script; echo Submitted batch job 7',
        "squeue": f"head -1 {folder}/queue; sed -i 1d {folder}/queue",
        "srun": "",
    }
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    (folder / "queue").touch()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


def test_runs_are_submitted_as_one_array_and_collected(commands, blobs, tmp_path, monkeypatch):
    def on_the_cluster(self, folders):
        """The first task runs, as it would after being queued again. The other is lost."""
        for path in sorted(self.logs.glob("7_0_submitted.pkl")):
            task = pickle.loads(path.read_bytes())
            task.function.checkpoint(*task.args).result()

    monkeypatch.setattr(slurm.Cluster, "wait", on_the_cluster)
    path = write_study(tmp_path, ["unet", "sdnet"], domains=["b"], slurm={"partition": "gpu"})
    asked = {"slurm.gpus": 1, "slurm.setup": "module load a,b", "slurm.sbatch.qos": "long"}
    result = medisent.study(path, blobs, tmp_path / "out", TINY | asked, slurm=True)
    script = (commands / "script").read_text()
    for words in ("array=0-1", "partition=gpu", "gpus-per-node=1", "qos=long", "requeue", "signal"):
        assert f"#SBATCH --{words}" in script
    assert "\nmodule load a,b\n" in script
    assert set(result.scores["method"]) == {"unet"}
    assert "ended with no result" in result.failures[f"sdnet/{RUN}"]


def test_it_waits_for_the_jobs_of_an_earlier_command(commands, tmp_path):
    (commands / "queue").write_text("7_0\n7_1\n")
    slurm.Cluster(tmp_path, Slurm()).wait({})
    assert not (commands / "queue").read_text()


def test_what_slurm_cannot_do_is_one_message(commands, blobs, tmp_path, monkeypatch):
    def study(**overrides):
        path = write_study(tmp_path, ["unet"], domains=["b"])
        medisent.study(path, blobs, tmp_path / "out", TINY | overrides, slurm=True)

    with pytest.raises(MedisentError, match="Did you mean 'partition'"):
        study(**{"slurm.partiton": "a"})
    (commands / "sbatch").write_text("#!/bin/sh\necho invalid partition >&2; exit 1")
    with pytest.raises(MedisentError, match=r"Slurm refused.*invalid partition"):
        study()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MedisentError, match="sbatch was not found"):
        study()


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    if not (shutil.which("slurmctld") and shutil.which("munged") and os.geteuid() == 0):
        pytest.skip("needs Slurm's daemons, and root to start them")
    folder = tmp_path_factory.mktemp("slurm")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    command, pipe = [Path(__file__).parents[1] / "slurm.sh", folder], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as daemons:
        assert (said := daemons.stdout.readline()) == "ready\n", said + daemons.stdout.read()
        yield


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
def test_a_real_array_is_requeued_and_resumes(blobs, tmp_path):
    path = write_study(tmp_path, ["unet"], slurm={"cpus": 1})
    overrides = TINY | {"training.steps": 400, "training.validations": 20}
    run = (out := tmp_path / "the study") / "runs/unet" / RUN
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(medisent.study, path, blobs, out, overrides, slurm=True)
        while not ((run / "provenance.json").exists() or waiting.done()):
            time.sleep(0.05)
        array = next((out / "slurm").glob("*_submission.sh")).name.split("_")[0]
        subprocess.run(["scancel", "--signal=USR2", f"{array}_1"], check=True)  # as at a time limit
        result = waiting.result()
    assert (result.failures, set(result.scores["domain"])) == ({}, {"a", "b"})
    assert "Resuming at step" in (out / "jobs/unet" / RUN / "log.txt").read_text()
    assert provenance(run)["steps"] == 400
