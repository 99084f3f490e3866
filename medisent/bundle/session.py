"""One sitting of a training run: checking its input, preparing its folder, and training."""

import logging
import shutil
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from medisent.bundle import runs
from medisent.bundle.catalogue import Layer, find_bundle, read_recipe
from medisent.bundle.preparation import Request
from medisent.bundle.reasons import describe_plan, plan_rows
from medisent.bundle.render import write_configs
from medisent.bundle.settings import check_settings, differences, shareable
from medisent.bundle.state import stored_settings, write_state
from medisent.bundle.subjects import Cohort, read_cohorts
from medisent.bundle.tuning import Donor
from medisent.data.manifest import Manifests, manifest_sha256, read_manifest
from medisent.data.sampler import Sampler
from medisent.data.scratch import Scratch
from medisent.engine.devices import choose_device
from medisent.engine.ranks import join
from medisent.engine.record import Record
from medisent.engine.trainer import TRACKING, Job, Trainer
from medisent.errors import OutputError, RunError
from medisent.io.atomic import PARTIAL, make_folder, write_bytes, write_json
from medisent.io.volume import PathLike
from medisent.reports.training import training_notices, write_training_report

logger = logging.getLogger(__name__)

MAY_CHANGE = (
    "training.minutes",
    "training.steps",
    "training.checkpoint_seconds",
    "training.start_from",
    "training.tracking",
    "training.compile",
    "training.precision",
)
#: What starting afresh in a run's folder removes. The state comes first, so that it is never stale.
RESULTS = (
    runs.CHECKPOINT,
    runs.WEIGHTS,
    *runs.FITTED,
    "provenance.json",
    "history.csv",
    "report.html",
)


class Session:
    """Checks the input and builds the method. Only `start` takes the folder and writes to it.

    Under `torchrun` every rank has one, and rank 0 alone writes the run.

    Args:
        bundle: The bundle's name.
        manifest: One manifest or several.
        output_dir: The run's folder.
        base: The values in the config file. On resuming, the run's own take their place.
        recipe: A recipe's name or file, laid over `base`.
        overrides: Laid over the recipe.
        dataset_dir: Where relative paths start, if not at the manifest.
        device: `auto`, or a torch device.
        resume: Whether to go on from the folder's checkpoint, if it has one.
        overwrite: Whether to start afresh in a folder that is in use.
        trust: Whether the settings may name any code.
    """

    def __init__(
        self,
        bundle: str,
        manifest: Manifests,
        output_dir: PathLike,
        *,
        base: Layer,
        recipe: PathLike | None,
        overrides: Layer,
        dataset_dir: PathLike | None,
        device: Any,
        resume: bool,
        overwrite: bool,
        trust: bool = False,
    ) -> None:
        began, self.folder = time.monotonic(), Path(output_dir).expanduser()
        self.ranks = ranks = join()
        stored = ranks.first(lambda: self._stored(bundle, resume=resume, overwrite=overwrite))
        resuming = ranks.first(lambda: bool(stored) and (self.folder / runs.CHECKPOINT).exists())
        with ranks.agreeing():
            layers = read_recipe(str(recipe)) if recipe else {}, overrides
            rows = read_manifest(manifest, dataset_dir, for_training=True) if stored else None
            before = stored_settings(self.folder, stored, rows) if rows else None
            request = Request.of(
                find_bundle(bundle), base, layers, stored=before, resuming=resuming, trust=trust
            )
            if (donor := request.donor) and donor.folder.resolve() == self.folder.resolve():
                raise OutputError(
                    f"{self.folder} is the run to start from. Train into another folder."
                )
            device = choose_device(device)
            prepared = request.prepare(
                rows or read_manifest(manifest, dataset_dir, for_training=True), device
            )
        self.settings, self.plan, method = prepared
        self.reasons = describe_plan(request.settings, self.settings, self.plan)
        self._check_ranks_alike()
        if resuming and before:
            self._check_unchanged(before, stored["data_sha256"])
        chosen = (name.removeprefix("model.") for name in self.plan.choices)
        given = request.settings.model
        planned = [key for key in chosen if key in given.AT_INFERENCE and given.is_open(key)]
        self.facts: dict[str, Any] = {
            "recipe": Path(recipe).name if recipe else stored.get("recipe"),
            "manifest_sha256": manifest_sha256(manifest),
            "device": device.type,
            "federation": None,
            "started_from": donor.facts() if donor else stored.get("started_from"),
            "cohorts": self._cohorts(donor, stored),
            "planned": stored.get("planned", []) if stored else planned,
            "reasons": stored.get("reasons")
            or plan_rows(request.settings, self.settings, self.plan),
        }
        self.prepared, self.donor = prepared, donor
        self.check_free = partial(self._stored, bundle, resume=resume, overwrite=overwrite)
        self.when_finished: Callable[[Path], None] = lambda folder: None
        self.closers: list[Callable[[], object]] = []
        self.data: tuple[Sampler, Sequence[Any]] | None = None
        checkpoint, training = self.folder / runs.CHECKPOINT, self.settings.training
        self.job = Job(
            method, training, device, checkpoint, resuming, began, self.start, self._publish, ranks
        )

    def start(self) -> tuple[Sampler, Sequence[Any]]:
        """Lock the folder, fill the cache and write the configs, once. Return what is cached."""
        if self.data is None:
            scratch = Scratch()
            self.closers.append(lambda: scratch.remove())  # the scans last as long as this does
            try:
                self.ranks.first(self._lock)
                data = self._fill_cache(scratch.path)
                self.ranks.first(lambda: self._prepare_folder(fresh=not self.job.resuming))
            except BaseException:
                self.close()
                raise
            self.data = data
        return self.data

    @property
    def patches(self) -> Sampler:
        """What draws the batches. The configs of release 0.1.0 ask for it, which starts the run."""
        return self.start()[0]

    def close(self) -> None:
        """Remove the resampled scans, and free the folder for other processes."""
        for close in self.closers:
            close()

    def _cohorts(self, donor: Donor | None, stored: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Weights have also seen the subjects of those that they started from."""
        inherited = [c._asdict() for c in read_cohorts(donor.folder)] if donor else None
        return [Cohort.of(self.plan)._asdict(), *(inherited or stored.get("cohorts", [])[1:])]

    def _fill_cache(self, scratch_here: Path) -> tuple[Sampler, Sequence[Any]]:
        """The others come after rank 0, and find its work done if they share its disk."""
        first = self.ranks.first(lambda: scratch_here)
        scratch = first if first.exists() else scratch_here
        for turn in (True, False):
            with self.ranks.agreeing():
                if turn == (self.ranks.rank == 0):
                    data = self.prepared.sampler(scratch), self.prepared.validation(scratch)
        return data

    def _check_ranks_alike(self) -> None:
        values = self.settings.values() | {"manifest": {"scans": self.plan.digest}}
        first, *others = self.ranks.gather(values)
        for rank, of_rank in enumerate(others, 1):
            if changed := [
                name for name in differences(of_rank, first) if name != "data.cache_dir"
            ]:
                raise RunError(
                    f"Rank {rank} has another {', '.join(changed)} than rank 0. Give every node "
                    "the same command and the same files."
                )

    def _stored(self, bundle: str, *, resume: bool, overwrite: bool) -> dict[str, Any]:
        """Return the state of the run to resume, and refuse a folder that is not free to use."""
        state = self.folder / runs.STATE
        if resume and overwrite:
            raise RunError("A run cannot be both resumed and overwritten. Ask for one of the two.")
        if (self.folder / runs.ENSEMBLE).exists():
            raise OutputError(f"{self.folder} holds folds. Add --folds, or choose another folder.")
        if resume and state.exists():
            stored = runs.read_run_file(state)
            if stored["bundle"] != bundle:
                raise RunError(f"{self.folder} is a {stored['bundle']} run. Resume it as that.")
            if (self.folder / runs.WEIGHTS).exists() and not (
                self.folder / runs.CHECKPOINT
            ).exists():
                raise RunError(
                    f"{self.folder} has weights, but no {runs.CHECKPOINT} to resume from. Put that "
                    "back; or give this folder as the bundle, to fine-tune it into another; or "
                    "give up its weights with --overwrite."
                )
            return stored
        if self.folder.is_file():
            raise OutputError(f"{self.folder} is a file. Give a folder for the run.")
        taken = [
            name
            for name in (*RESULTS, "configs", "docs", "LICENSE")
            if (self.folder / name).exists()
        ]
        if taken and not overwrite:
            raise OutputError(
                f"{self.folder} already holds {taken[0]}. Choose another folder, go on with the "
                "run in it (--resume), or start afresh there (--overwrite). Under monai.bundle run "
                "those are --resume True and --overwrite True. Resuming needs the run's state/."
            )
        return {}

    def _check_unchanged(self, stored: Layer, digest: str) -> None:
        before = check_settings(self.settings.bundle, stored)
        changed = differences(shareable(self.settings.values()), shareable(before.values()))
        if changed := [name for name in changed if name not in MAY_CHANGE]:
            raise RunError(
                f"{self.folder} was started with another {', '.join(changed)}. On resuming only "
                "the budget may change: leave the rest as it was, or train into another folder."
            )
        if digest != self.plan.digest:
            raise RunError(
                f"{self.folder} was started on other scans, labels or splits. Resume it with its "
                "own manifest, or train into another folder."
            )

    def _lock(self) -> None:
        make_folder(self.folder / "state")
        lock = FileLock(self.folder / "state/lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout as error:
            raise RunError(
                f"Another process is training into {self.folder}. Stop it, or use another folder."
            ) from error
        self.closers.append(weakref.finalize(self, lock.release))
        self.check_free()  # another process may have used the folder since this one looked

    def _prepare_folder(self, *, fresh: bool) -> None:
        for stale in [
            *self.folder.rglob(f".*{PARTIAL}"),
            *map(self.folder.joinpath, RESULTS * fresh),
        ]:
            stale.unlink(missing_ok=True)
        if fresh:
            shutil.rmtree(self.folder / "state" / TRACKING, ignore_errors=True)
        shutil.rmtree(self.folder / "state/cache", ignore_errors=True)  # earlier releases' voxels
        write_state(self.folder, self.settings, self.plan.digest, self.facts)
        write_configs(self.settings, self.folder, None if fresh else self.folder)
        if fresh:  # weights keep the terms of those that they started from
            homes = [self.donor.folder] if self.donor else []
            terms = [home / "LICENSE" for home in (*homes, self.settings.bundle.folder)]
            write_bytes(self.folder / "LICENSE", next(filter(Path.exists, terms)).read_bytes())

    def _publish(self, record: Record, digests: list[str]) -> None:
        facts = self.facts | {"weights_sha256": digests}
        self.provenance = runs.describe(self.settings, self.plan, record, **facts)
        runs.publish(self.folder, self.settings, record, self.provenance)

    def run(self, trainer: Trainer) -> Path:
        """Train, write the report, and return the run's folder."""
        several = f", with {self.ranks.size} ranks" * (self.ranks.size > 1)
        name, device = self.settings.bundle.name, self.job.device
        logger.info("Training %s on %s%s: %s", name, device, several, self.reasons)
        try:
            trainer.run()
            self.ranks.first(lambda: self.conclude(trainer.record))
            self.ranks.first(lambda: self.when_finished(self.folder))
        except KeyboardInterrupt:
            logger.info("Interrupted. Add --resume to the same command to go on.")
            raise
        finally:
            self.close()
        return self.folder

    def conclude(self, record: Record) -> None:
        """Write what needs the last weights and the whole history."""
        sampler, validation = self.start()
        method = self.settings.build().to(self.job.device)
        changes, facts = method.revision(record, validation, self.facts["planned"])
        settings = self.settings._replace(model=self.settings.model.model_copy(update=changes))
        if changes:
            write_configs(settings, self.folder, self.folder)
            method = settings.build().to(self.job.device)
        method.finish(self.folder, record, sampler, validation)
        self.provenance |= facts
        write_json(self.folder / "provenance.json", self.provenance)
        write_training_report(
            report := self.folder / "report.html", record.history, self.provenance
        )
        for notice in training_notices(record.history):
            logger.warning(notice)
        scores = list(record.kept_scores.items())[:1]
        best = "".join(f", validation {name} {value:.3f}" for name, value in scores)
        logger.info("Trained for %d steps%s. Curves: %s", record.step, best, report)
