"""The runs of a study: their folders, their cost, and whether they are finished."""

import csv
import hashlib
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from medisent import limits
from medisent.catalogue import shorthands
from medisent.catalogue.bundles import Layer
from medisent.catalogue.settings import merge
from medisent.data.manifests.manifest import Row
from medisent.data.manifests.selection import limit_labels, split_rows
from medisent.data.planning.survey import Facts
from medisent.errors import MedisentError, SettingsError
from medisent.io.atomic import make_folder
from medisent.io.names import name_key
from medisent.runs.folder import read_run_file
from medisent.studies.design import Contender, Design
from medisent.studies.folds import Fold

#: In a job's folder: what its process is to do, what it found, what it said, and its own report.
#: They name subjects, so they stay out of the run's folder, which may be shared.
JOB, RESULT, LOG, TEST = "job.json", "result.json", "log.txt", "test"
#: Settings that change no result.
INCIDENTAL = ("cache_dir", "checkpoint_seconds", "tracking")


class Run(NamedTuple):
    """One method on one fold, with one amount of labels and one seed."""

    method: Contender
    fold: Fold
    level: str
    labelled: Any
    seed: int

    def __str__(self) -> str:
        return self.place().as_posix()

    def place(self, method: str | None = None) -> Path:
        """Return the run's path below `runs/` and `masks/`; with `method`, that method's run's."""
        name = method or self.method.name
        return Path(name, self.fold.name, f"labelled{self.level}", f"seed{self.seed}")

    @property
    def dataset(self) -> str:
        """The name under which the run's training data are exported for nnU-Net."""
        return re.sub(r"\W", "_", f"{self.fold.name}_labelled{self.level}_seed{self.seed}")

    @property
    def trains(self) -> bool:
        """Whether the run trains weights of its own."""
        return self.method.settings is not None and not self.method.weights_of

    def masks(self, folder: Path) -> Path:
        """Return the folder of the run's masks, given the study's folder."""
        if (path := self.method.masks) is None:
            return folder / "masks" / self.place()
        parts = self.fold.name, self.level, self.seed, self.dataset
        for key, value in zip(("fold", "labelled", "seed", "dataset"), parts, strict=True):
            path = path.replace(f"{{{key}}}", str(value))
        return Path(path)

    def job(self, folder: Path) -> Path:
        """Return the folder of the run's job, which an older study keeps in the run's folder."""
        own = folder / "runs" / self.place()
        return own if (own / JOB).exists() else folder / "jobs" / self.place()

    def values(self) -> Layer:
        """Return the settings to train with."""
        of_run = {"data": {"labelled": self.labelled}, "training": {"seed": self.seed}}
        return merge(self.method.given, of_run)

    def sources(self) -> list[Row]:
        """Return the fold's rows as training will take them: a target modality's have no labels."""
        settings = self.method.settings
        assert settings is not None
        return settings.model.choose(self.fold.sources, settings.data)[0]

    def subjects(self) -> tuple[int, int, int]:
        """Return the numbers of training, labelled training and validation subjects."""
        assert self.method.settings is not None
        share, rows = self.method.settings.data.validation, self.sources()
        named = self.labelled if isinstance(self.labelled, list) else ()
        keep = [row for row in rows if row.person[1] in map(name_key, named)]
        masks = self.method.task == "segmentation"
        training, validation = split_rows(
            rows, validation=share, seed=self.seed, keep=keep, masks=masks
        )
        labelled = [r for r in limit_labels(training, self.labelled, seed=self.seed) if r.label]
        read = training if not masks or self.method.reads_unlabelled else labelled
        return _people(read), _people(labelled), _people(validation)


def _people(rows: Sequence[Row]) -> int:
    return len({row.person for row in rows})


def make_runs(design: Design, folds: Sequence[Fold]) -> list[Run]:
    """Return every run, ordered so that an unfinished study has whole comparisons."""
    axes = design.seeds, design.levels.items(), folds, design.methods.values()
    if (count := len(axes[0]) * len(axes[1]) * len(folds) * len(axes[3])) > limits.MAX_RUNS:
        raise SettingsError(
            f"The study has {count:,} runs, over the limit of {limits.MAX_RUNS:,}. Check `by`, or "
            "split the study."
        )
    runs = [Run(m, f, name, level, seed) for seed, (name, level), f, m in itertools.product(*axes)]
    overlap = len({row.case for f in folds for row in f.tests}) < sum(len(f.tests) for f in folds)
    for method in design.methods.values():
        for key, varies in (("labelled", len(design.levels) > 1), ("fold", overlap)):
            if varies and method.masks and not re.search(f"{{({key}|dataset)}}", method.masks):
                raise SettingsError(
                    f"One folder of masks cannot stand for {method.name} at each `{key}`. Put "
                    f"{{{key}}} into its path."
                )
    for run in runs:
        if run.trains:
            try:
                run.subjects()
            except MedisentError as error:
                raise type(error)(f"In the fold {run.fold.name!r}: {error}") from error
    return runs


def _digest(*parts: object) -> str:
    """Return a hash of plain values. Stored studies resume only if such hashes never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def settings_digest(run: Run, design: Design) -> str:
    """Return a hash of the settings that the study gives a run, however they were typed."""

    def given(method: Contender) -> object:
        assert method.settings is not None
        checked = method.settings.values()
        weights, terms = checked["training"]["weights"], method.given["training"].get("weights", ())
        checked["training"]["weights"] = {term: weights[term] for term in terms}
        chosen = {
            f"{name}.{key}": checked[name][key]
            if key in checked[name]
            else shorthands.checked(name, key, section[key])
            for name, section in method.given.items()
            for key in section
            if key not in INCIDENTAL
        }
        return method.settings.bundle.name, chosen

    method = run.method
    methods = [given(design.methods[name]) for name in (method.name, method.weights_of) if name]
    return _digest(methods, method.adapt_norm, run.labelled, run.seed, design.file.tolerance_mm)


def scans_digest(fold: Fold, facts: Mapping[str, Facts], *, attributes: bool = False) -> str:
    """Return a hash of a fold's voxels and rows. Paths are no part of it, so data may move."""

    def identity(row: Row) -> object:
        scan = facts[row.case]
        about = row.case, row.subject, row.domain, row.modality, row.phase, row.split, row.classes
        voxels = scan.image_digest, scan.label_digest, [f"{s:.3f}" for s in scan.spacing_mm]
        return *about, *voxels, *[row.attributes] * attributes

    return _digest(*(list(map(identity, rows)) for rows in (fold.sources, fold.tests)))


def is_done(run: Run, design: Design, folder: Path) -> bool:
    """Return whether a run has scored all of its scans, with the settings that it has now."""
    place = run.job(folder)
    lacks_masks = design.makes_masks and not run.masks(folder).is_dir()
    lacks_run = run.trains and not (folder / "runs" / run.place()).is_dir()
    if run.method.masks or lacks_masks or lacks_run or not (place / RESULT).exists():
        return False
    same = read_run_file(place / JOB)["settings_sha256"] == settings_digest(run, design)
    return same and not read_run_file(place / RESULT)["failures"]


def move_job(run: Run, folder: Path) -> None:
    """Move the files of an older study's job out of its run's folder."""
    old, new = folder / "runs" / run.place(), folder / "jobs" / run.place()
    for name in (RESULT, LOG, TEST, JOB):  # `Run.job` goes by the last
        if (old / name).exists():
            make_folder(new)
            (old / name).replace(new / name)


def trained_share(job: Path) -> float:
    """Return how far the run of a job's folder had come at its last checkpoint."""
    try:
        run = job / json.loads((job / JOB).read_bytes())["weights"]
        with (run / "history.csv").open(encoding="utf-8") as stream:
            return max((float(row["progress"]) for row in csv.DictReader(stream)), default=0.0)
    except OSError:
        return 0.0


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def at_a_time(jobs: int | None, gpus: int) -> int:
    """Return how many runs work at once here: as asked, or else one for each GPU."""
    return min(jobs or gpus or 1, cores())


def describe(
    design: Design, runs: Sequence[Run], folder: Path, gpus: int, *, slurm: bool = False
) -> str:
    """Return the plan and its cost, as text."""
    lines = [f"Study {design.name}: {design.file.protocol}, by {design.file.by}."]
    for name, fold in {run.fold.name: run.fold for run in runs}.items():
        sources, tests = (", ".join(sorted({r.domain for r in rows})) for rows in fold[1:])
        lines.append(f"Fold {name}: from {sources}; tested on {_people(fold.tests)} of {tests}.")
    width, minutes, steps, left = max(len(str(run)) for run in runs), 0.0, 0, 0
    for run in runs:
        settings, done = run.method.settings, is_done(run, design, folder)
        what = f"the weights of {run.method.weights_of}" if settings else str(run.masks(folder))
        if settings and run.trains:
            budget = settings.training
            cost = f"{budget.minutes:g} min" if budget.minutes else f"{budget.steps} steps"
            what = "{}; {} subjects, {} labelled, {} to validate".format(cost, *run.subjects())
            minutes += (budget.minutes or 0) * (not done)
            steps += (budget.steps or 0) * (not (done or budget.minutes))
        left += not done
        lines.append(f"  {run!s:{width}}  {what}{'; done' * done}")
    jobs = min(design.file.slurm.jobs, left or 1) if slurm else at_a_time(design.file.jobs, gpus)
    costs = [f"{minutes / jobs:.0f} minutes ({minutes / jobs / 60:.1f} h)"] * bool(minutes)
    cost = " and ".join(costs + [f"{steps:,} steps"] * bool(steps)) or "nothing"
    total = f"{len(runs)} runs, {left} to do, {jobs} at a time. Training takes {cost}"
    return "\n".join([*lines, f"{total}; starting and scoring the runs take further time."])
