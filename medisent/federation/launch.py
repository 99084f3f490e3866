"""`medisent federate`: write the job for real sites, or run it here in FLARE's simulator."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from medisent.data.manifests.manifest import Manifests, Row, read_manifest
from medisent.engine.devices import choose_device
from medisent.errors import ManifestError, RunError
from medisent.federation.job import describe_job, site_name, write_job
from medisent.federation.site import HOME, REFUSAL
from medisent.io.atomic import refuse_existing
from medisent.io.volume import PathLike
from medisent.progress import Progress
from medisent.runs.folder import read_run_file
from medisent.studies.folds import write_rows
from medisent.studies.schedule import cores, trained_share

logger = logging.getLogger(__name__)

#: Each is a process of about half a gigabyte.
MAX_SIMULATED_SITES = 32


def federate(
    bundle: str,
    manifest: Manifests | None,
    folder: Path,
    recipe: PathLike | None,
    overrides: Mapping[str, Any],
    *,
    sites: Sequence[str] | None = None,
    dataset_dir: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    trust: bool = False,
) -> list[Path]:
    """Write `job/` for the `sites`. With none, simulate each domain, and return their runs."""
    if not (manifest or sites):
        raise ManifestError("Give a manifest to simulate its domains as sites, or else --sites.")
    outputs = [folder / name for name in (["job"] if sites else ["job", "sites", "flare"])]
    refuse_existing(*outputs, overwrite=overwrite)
    rows = read_manifest(manifest, dataset_dir, for_training=True) if manifest else []
    if sites:
        names = list(map(site_name, sites))
        job = describe_job(bundle, names, rows, recipe, overrides, device, trust=trust)
        write_job(job, names, folder / "job")
        logger.info("Wrote %s, for %s. Submit it to FLARE.", folder / "job", ", ".join(names))
        return []
    choose_device(device)
    domains = _by_domain([row for row in rows if row.split != "test"])
    names = list(map(site_name, domains))
    job = describe_job(bundle, names, rows, recipe, overrides, device, trust=trust)
    for output in outputs:
        shutil.rmtree(output, ignore_errors=True)
    write_job(job, names, folder / "job")
    homes = [folder / "sites" / name for name in names]
    for home, site_rows in zip(homes, domains.values(), strict=True):
        write_rows(home / "manifest.csv", site_rows)
    logger.info(
        "Simulating %s: %d rounds of %d steps.", ", ".join(names), job["rounds"], job["steps"]
    )
    runs = [home / job["name"] for home in homes]
    _simulate(folder.absolute(), runs)
    logger.info("Each site has its run, such as %s.", runs[0])
    return runs


def _by_domain(rows: Sequence[Row]) -> dict[str, list[Row]]:
    names = sorted({row.domain for row in rows})
    if len(names) > MAX_SIMULATED_SITES:
        raise ManifestError(
            f"The manifest has {len(names)} domains, over the limit of {MAX_SIMULATED_SITES} for "
            "the simulator. Join some of them in the `domain` column."
        )
    return {name: [row for row in rows if row.domain == name] for name in names}


def _kill_with_children(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _simulate(folder: Path, runs: Sequence[Path]) -> None:
    homes, log = [run.parent for run in runs], folder / "flare.log"
    command = [sys.executable, "-P", "-m", "nvflare.cli", "simulator", "job", "-w", "flare"]
    command += ["-c", ",".join(home.name for home in homes), "-t", str(len(homes))]
    environment = os.environ | {
        HOME: str(folder / "sites/{site}"),
        "OMP_NUM_THREADS": str(max(cores() // len(homes), 1)),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with log.open("wb") as stream:
        process = subprocess.Popen(
            command, stdout=stream, stderr=stream, cwd=folder, env=environment, process_group=0
        )
    try:
        with Progress("Rounds") as progress:
            while process.poll() is None and not any((home / REFUSAL).exists() for home in homes):
                time.sleep(0.25)
                if share := sum(map(trained_share, runs)):
                    progress.update(share / len(runs))
    finally:
        _kill_with_children(process)
    for home in homes:
        if (home / REFUSAL).exists():
            raise RunError(
                f"At the site {home.name}: {(home / REFUSAL).read_text('utf-8').strip()}"
            )
    for about in (run / "provenance.json" for run in runs):
        if not (about.exists() and read_run_file(about)["federation"]["joined"]):
            raise RunError(f"FLARE's simulator stopped before {about.parent} was done. See {log}")
