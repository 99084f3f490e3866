"""Running the workers as a Slurm job array, through submitit."""

import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medisent.errors import MedisentError, RunError, SettingsError, require_extra
from medisent.inference.batch import Failures
from medisent.progress import Progress
from medisent.studies.design import Slurm
from medisent.studies.schedule import LOG, RESULT, trained_share

logger = logging.getLogger(__name__)

#: The longest pause between two looks at the queue, and how long it may fail to answer.
POLL_S, SILENCE_S = 30.0, 900.0
#: The most tasks in one array. Slurm's default limit is 1,001.
ARRAY_TASKS = 1000
REQUEUES = 100


class Worker:
    """One task of a Slurm array. At its time limit, or if preempted, the task is queued again."""

    def __call__(self, folder: str) -> None:
        """Do the job in a run's folder, from its last checkpoint."""
        from medisent.studies.worker import work

        run_folder, log = (
            logging.getLogger("medisent"),
            logging.FileHandler(Path(folder, LOG), "a", "utf-8"),
        )
        run_folder.addHandler(log)
        run_folder.setLevel(logging.INFO)
        try:
            work(Path(folder))
        except (MedisentError, OSError) as error:
            run_folder.error("Error: %s", " ".join(str(error).split()))
            raise
        finally:
            run_folder.removeHandler(log)
            log.close()

    def checkpoint(self, folder: str) -> Any:
        """Resubmit the same job, which resumes from the run's last checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, folder)


class Cluster:
    """A study's Slurm jobs, named after the study's folder so that any later command finds them."""

    def __init__(self, folder: Path, options: Slurm) -> None:
        require_extra("A study on Slurm", "slurm", "submitit")
        if missing := [name for name in ("sbatch", "squeue") if not shutil.which(name)]:
            raise SettingsError(
                f"{missing[0]} was not found. Run this on the cluster's login node, or without "
                "--slurm."
            )
        self.logs, self.options = folder.resolve() / "slurm", options
        self.name = f"medisent_{hashlib.sha256(bytes(self.logs)).hexdigest()[:10]}"

    def wait(self, folders: Mapping[str, Path]) -> None:
        """Return once none of the study's jobs is waiting or running."""
        try:
            with Progress("Runs") as progress:
                pause = 0.5
                while queued := self._queued():
                    done = sum((folder / RESULT).exists() for folder in folders.values())
                    if share := sum(map(trained_share, folders.values())):
                        progress.update(share / len(folders), f"{done} done, {queued} in the queue")
                    time.sleep(pause := min(1.2 * pause, POLL_S))
        except KeyboardInterrupt:
            logger.info(
                "The Slurm jobs keep running. Repeat the command to collect their results, or "
                "stop them with: scancel --name %s", self.name,
            )  # fmt: skip
            raise

    def run(self, folders: Mapping[str, Path]) -> Failures:
        """Run the job in each folder, and return the cause of each job that gave no result."""
        names, jobs = list(folders), []
        for run_folder in folders.values():
            with (run_folder / LOG).open("a", encoding="utf-8") as log:
                log.write("Submitted to Slurm.\n")
        for start in range(0, len(names), ARRAY_TASKS):
            jobs += self._submit([folders[name] for name in names[start : start + ARRAY_TASKS]])
        if jobs:
            logger.info("Submitted %d runs as %s. Waiting for them.", len(jobs), self.name)
            self.wait(folders)
        return {
            name: _cause(folders[name] / LOG, job.paths.stderr)
            for name, job in zip(names, jobs, strict=True)
            if RESULT not in os.listdir(folders[name])  # NFS may remember that a file was absent
        }

    def _submit(self, folders: list[Path]) -> list[Any]:
        import submitit
        from submitit.core.utils import FailedJobError

        options = self.options
        executor = submitit.SlurmExecutor(
            self.logs, REQUEUES, python=f"{shlex.quote(sys.executable)} -P"
        )
        executor.update_parameters(
            job_name=self.name,
            time=options.minutes,
            signal_delay_s=min(90, 20 * options.minutes),
            cpus_per_task=options.cpus,
            mem=options.memory_gb and f"{options.memory_gb}G",
            gpus_per_node=options.gpus or None,
            partition=options.partition,
            account=options.account,
            array_parallelism=options.jobs,
            setup=[f"export OMP_NUM_THREADS={options.cpus}", *options.setup],
            srun_args=[f"--cpus-per-task={options.cpus}"],
            additional_parameters={"requeue": True, **options.sbatch},
        )
        located = {key: os.environ[key] for key in ("SLURM_CONF",) if key in os.environ}
        try:
            with submitit.helpers.clean_env():  # of any job that this command itself runs in
                os.environ.update(located)
                return executor.map_array(Worker(), [str(folder.resolve()) for folder in folders])
        except FailedJobError as error:
            raise RunError(
                f"Slurm refused the jobs ({' '.join(str(error).split())}). Correct the study's "
                "`slurm` section, as in --set slurm.partition=NAME."
            ) from error

    def _queued(self) -> int:
        """Ask `squeue`, since submitit's own way needs accounting to notice a killed job."""
        command, began = (
            ["squeue", "--me", "-h", "-r", "-n", self.name, "-o", "%i"],
            time.monotonic(),
        )
        while (answer := subprocess.run(command, capture_output=True, text=True)).returncode:
            if time.monotonic() - began > SILENCE_S * self.logs.exists():
                raise RunError(
                    f"squeue fails ({answer.stderr.strip()}). Repeat the command once it works; "
                    "any jobs go on meanwhile."
                )
            time.sleep(POLL_S)
        return len(answer.stdout.split())


def _cause(log: Path, slurm_log: Path) -> str:
    last = log.read_text("utf-8", "replace").strip().splitlines()[-1]
    if last.startswith("Error: "):
        return f"{last.removeprefix('Error: ')} See {log}"
    return f"its job ended with no result: cancelled, or out of memory perhaps. See {slurm_log}"
