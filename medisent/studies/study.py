"""`medisent.study`: check everything, run what is not done yet, and compare."""

import json
import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from medisent.apps.representation.phantoms import write_sprites
from medisent.catalogue.settings import merge, nest, relative_paths
from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import Manifests, missing_files, read_manifest, refuse
from medisent.data.phantoms.factors import write_factor_phantom
from medisent.data.phantoms.heart import write_phantoms
from medisent.data.planning.survey import Facts, survey_row
from medisent.engine.devices import choose_device, visible_gpus
from medisent.errors import ManifestError, MedisentWarning, OutputError, RunError, SettingsError
from medisent.io.atomic import make_folder, refuse_existing, write_json
from medisent.io.volume import PathLike
from medisent.progress import map_in_threads
from medisent.runs.folder import ENSEMBLE, FORMAT_VERSION, read_run_file
from medisent.studies import maskless
from medisent.studies.design import Design, read_design
from medisent.studies.folds import Fold, make_folds, write_rows
from medisent.studies.nnunet import export_nnunet
from medisent.studies.processes import run_workers
from medisent.studies.results import OUTPUTS, Study, conclude, mask_folder
from medisent.studies.schedule import (
    JOB,
    RESULT,
    Run,
    describe,
    is_done,
    make_runs,
    move_job,
    scans_digest,
    settings_digest,
)
from medisent.studies.slurm import Cluster

logger = logging.getLogger(__name__)

MARKER = "study.json"
DIGESTS = ("settings_sha256", "scans_sha256")


def study(
    design: PathLike,
    manifest: Manifests | None,
    output_dir: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    dataset_dir: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    slurm: bool = False,
    trust: bool = False,
) -> Study:
    """Train and test each method on each fold, amount of labels and seed. A repeat resumes.

    Args:
        design: A ready study's name, or a YAML file.
        manifest: A path or a `DataFrame`, or a list of them. None, for a study that draws phantoms.
        output_dir: The study's folder.
        overrides: The study's keys, such as `{"seeds": [0, 1]}`, and settings for every method,
            such as `{"training.minutes": 5}`.
        dataset_dir: Where the manifest's relative paths start, if not at the manifest.
        device: For every run.
        overwrite: Whether runs made with other settings or scans may be replaced.
        slurm: Whether each run is a task of a Slurm job array, and not a process here.
        trust: Whether the methods' settings may name any code.
    """
    folder, plan = Path(output_dir).expanduser(), read_design(str(design), overrides or {})
    if (folder / ENSEMBLE).exists():
        raise OutputError(f"{folder} holds a run with folds. Choose another folder.")
    options: dict[str, Any] = {"dataset_dir": dataset_dir, "device": device, "trust": trust}
    return run_study(plan, manifest, folder, overwrite=overwrite, slurm=slurm, **options)


def run_study(
    plan: Design,
    manifest: Manifests | None,
    folder: Path,
    *,
    dataset_dir: PathLike | None,
    device: str,
    overwrite: bool,
    slurm: bool,
    trust: bool,
    afresh: bool = False,
    begin: Callable[[Sequence[Path]], None] | None = None,
) -> Study:
    """Run a checked study, with the arguments of `study`.

    With `afresh`, the runs in its folder are removed, once the input is checked. A cross-validation
    gives `begin`, which is told the runs' folders before any trains.
    """
    for method in plan.methods.values():
        if method.settings:
            method.settings.require_trust(trust=trust)
    cluster = Cluster(folder, plan.file.slurm) if slurm else None
    if not cluster:  # a login node has no GPU
        choose_device(device)
    gpus = visible_gpus() if device in ("auto", "cuda") else []
    if not (folder / MARKER).exists():
        taken = (*OUTPUTS, "runs", "jobs", "masks", "folds", *(["data"] * (manifest is None)))
        refuse_existing(*map(folder.joinpath, taken), overwrite=overwrite)
    else:
        read_run_file(folder / MARKER)
    if manifest is None and plan.file.phantom:
        _mark(folder)
    runs = _runs(plan, manifest, dataset_dir, folder)
    folds = list({run.fold.name: run.fold for run in runs}.values())
    for run in runs:
        if run.method.masks:
            mask_folder(run, folder)
    facts = _survey(folds)
    scans = {
        fold.name: scans_digest(fold, facts, attributes=not plan.makes_masks) for fold in folds
    }
    notices: list[str] = []
    unleaked = {fold.name: _without_twins(fold, facts, notices) for fold in folds}
    runs, folds = [run._replace(fold=unleaked[run.fold.name]) for run in runs], [*unleaked.values()]
    for notice in notices:
        warnings.warn(notice, MedisentWarning, stacklevel=2)

    trained = [run for run in runs if not run.method.masks]
    jobs = {str(run): _job(run, plan, folder, device, scans[run.fold.name]) for run in trained}
    with _locked(folder):
        if cluster:  # an earlier command's jobs may still be at work
            cluster.wait({str(run): run.job(folder) for run in trained})
        for run in trained:
            move_job(run, folder)
        if afresh and (folder / MARKER).exists():
            for name in ("runs", "jobs", "masks", "folds"):
                shutil.rmtree(folder / name, ignore_errors=True)
        _clear_changed(trained, jobs, folder, overwrite=overwrite)
        if begin:
            begin([folder / "runs" / run.place() for run in trained])
        _mark(folder)
        for fold in folds:
            write_rows(folder / "folds" / fold.name / "train.csv", fold.sources)
            write_rows(folder / "folds" / fold.name / "test.csv", fold.tests)
        logger.info(describe(plan, runs, folder, len(gpus), slurm=slurm).splitlines()[-1])
        failures: dict[str, str] = {}
        for trains in (True, False):
            left = [
                run for run in trained if run.trains == trains and not is_done(run, plan, folder)
            ]
            places = {str(run): run.job(folder) for run in left}
            for name, place in places.items():
                (place / RESULT).unlink(missing_ok=True)
                write_json(place / JOB, jobs[name] | {"trust": trust, "cleanup": bool(begin)})
            failures |= (
                cluster.run(places) if cluster else run_workers(places, plan.file.jobs, gpus)
            )
        return (conclude if plan.makes_masks else maskless.conclude)(
            plan, runs, folder, failures, notices
        )


def dry_run(
    design: PathLike,
    manifest: Manifests | None,
    output_dir: Path,
    overrides: Mapping[str, Any],
    dataset_dir: PathLike | None,
    *,
    slurm: bool = False,
) -> str:
    """Return a study's plan and cost. No scan is opened, and nothing is written to its folder."""
    plan = read_design(str(design), overrides)
    with tempfile.TemporaryDirectory() as scratch:
        runs = _runs(plan, manifest, dataset_dir, Path(scratch))
        return describe(plan, runs, output_dir, len(visible_gpus()), slurm=slurm)


def export(
    design: PathLike,
    manifest: Manifests | None,
    output_dir: Path,
    overrides: Mapping[str, Any],
    dataset_dir: PathLike | None,
    *,
    overwrite: bool,
) -> None:
    """Write each fold of a study in nnU-Net's layout, below `nnunet/`, and train nothing."""
    if not (plan := read_design(str(design), overrides)).makes_masks:
        raise SettingsError(f"The study {plan.name} makes no masks. Leave --export-nnunet out.")
    with tempfile.TemporaryDirectory() as scratch:
        runs = _runs(plan, manifest, dataset_dir, Path(scratch))
        export_nnunet(runs, output_dir / "nnunet", overwrite=overwrite)


def _runs(
    plan: Design, manifest: Manifests | None, dataset_dir: PathLike | None, folder: Path
) -> list[Run]:
    if manifest is None:
        if not plan.file.phantom:
            raise ManifestError(f"The study {plan.name} needs a manifest. Give it after the name.")
        if plan.file.phantom == "factors":
            manifest = write_factor_phantom(folder / "data")
        elif plan.file.phantom == "sprites":
            manifest = write_sprites(folder / "data")
        else:
            manifest = write_phantoms(folder / "data", subjects=plan.file.phantom, held_out="")
    rows = read_manifest(manifest, dataset_dir)
    targets = {method.settings.data.target for method in plan.methods.values() if method.settings}
    if len(targets) == 1 and plan.file.protocol == "official":  # no run reads these labels
        rows = [
            replace(row, label=None) if row.modality in targets and row.split != "test" else row
            for row in rows
        ]
    refuse(missing_files(rows))
    return make_runs(plan, make_folds(rows, plan.file, masks=plan.makes_masks))


def _survey(folds: Sequence[Fold]) -> dict[str, Facts]:
    """Open every file now, so that a bad one does not show after hours of training."""
    rows, reader = {r.case: r for fold in folds for r in fold.sources + fold.tests}, RowReader()
    facts = map_in_threads(lambda row: survey_row(row, reader), rows.values(), "Checking scans")
    return dict(zip(rows, facts, strict=True))


def _without_twins(fold: Fold, facts: Mapping[str, Facts], notices: list[str]) -> Fold:
    """Leave out the test scans that the fold also trains on, with a notice for each."""
    known, tests = {facts[row.case].image_digest: row for row in fold.sources}, []
    for row in fold.tests:
        if twin := known.get(facts[row.case].image_digest):
            notices.append(
                f"The fold {fold.name} trains on the identical image {twin.case}, so it does not "
                f"test {row.case}. Remove one of the two rows."
            )
        else:
            tests.append(row)
    if not tests:
        raise ManifestError(f"{notices[-1]} The fold then has no scan left to test on.")
    return fold._replace(tests=tests)


def _mark(folder: Path) -> None:
    write_json(folder / MARKER, {"format_version": FORMAT_VERSION})


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    make_folder(folder)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise RunError(f"Another study is running in {folder}. Wait, or stop it.") from error
    with lock:
        yield


def _clear_changed(
    runs: Sequence[Run], jobs: Mapping[str, Any], folder: Path, *, overwrite: bool
) -> None:
    """Refuse, or with `overwrite` delete, earlier results of other settings or scans."""
    for run in runs:
        place, job = folder / "runs" / run.place(), run.job(folder)
        if not (place.exists() or job.exists()):
            continue
        before = read_run_file(job / JOB) if (job / JOB).exists() else {}
        if all(before.get(key) == jobs[str(run)][key] for key in DIGESTS):
            continue
        trained = (place / "state/checkpoint.pt").exists() or (job / RESULT).exists()
        if trained and not overwrite:
            raise OutputError(
                f"{place} was started with other settings or scans. Repeat the first command to "
                "carry on, choose another folder, or add --overwrite to redo the runs that differ."
            )
        shutil.rmtree(run.masks(folder), ignore_errors=True)
        for stale in filter(Path.exists, (place, job)):
            shutil.rmtree(stale)


def _job(run: Run, plan: Design, folder: Path, device: str, scans_sha256: str) -> dict[str, Any]:
    assert run.method.settings is not None
    place = folder / "jobs" / run.place()
    places = {
        "fold": folder / "folds" / run.fold.name,
        "masks": run.masks(folder),
        "weights": folder / "runs" / run.place(run.method.weights_of),
    }
    values = json.loads(json.dumps(run.values(), default=str))
    job = {
        "format_version": FORMAT_VERSION,
        "settings_sha256": settings_digest(run, plan),
        "scans_sha256": scans_sha256,
        "bundle": run.method.settings.bundle.name,
        "values": merge(values, nest(relative_paths(values, place))),
        "trains": run.trains,
        "adapt_norm": run.method.adapt_norm,
        "floor": run.method.name == plan.baseline and run.seed == plan.seeds[0],
        "device": device,
        "tolerance_mm": plan.file.tolerance_mm,
    }
    return job | {key: os.path.relpath(path, place) for key, path in places.items()}
