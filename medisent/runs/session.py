"""One invocation of training: checking its input, preparing its folder, and training."""

import logging
import shutil
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from filelock import FileLock, Timeout

from medisent.catalogue.bundles import Layer, find_bundle, read_recipe
from medisent.catalogue.settings import Settings, check_settings, differences, shareable
from medisent.catalogue.shorthands import chosen_values, settled
from medisent.components import is_description
from medisent.data.manifests.manifest import Manifests, manifest_sha256, read_manifest
from medisent.data.planning.plan import Plan
from medisent.data.scratch import Scratch
from medisent.engine.devices import choose_device
from medisent.engine.learner import Learner
from medisent.engine.ranks import join
from medisent.engine.record import Record
from medisent.engine.trainer import TRACKING, Job, Trainer
from medisent.engine.validator import Loader
from medisent.engine.weights import load_tensors
from medisent.errors import OutputError, RunError, SettingsError
from medisent.io.atomic import PARTIAL, make_folder, write_bytes, write_json
from medisent.io.volume import PathLike
from medisent.reports.training import training_notices, write_training_report
from medisent.runs import folder as runs
from medisent.runs import migrations
from medisent.runs.preparation import Request
from medisent.runs.reasons import describe_plan, plan_rows
from medisent.runs.state import edits_of_config, stored_settings, write_state
from medisent.runs.subjects import Cohort, read_cohorts
from medisent.runs.tuning import PretrainedRun
from medisent.runs.upgrade import upgrade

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


def _as_attributes(entry: Any) -> Any:
    if not is_description(entry):
        return entry
    return SimpleNamespace(**{key: _as_attributes(value) for key, value in entry.items()})


class Session:
    """Checks the input, and plans the run. Only `start` takes the folder and writes to it.

    It is a config's `plan`: it has the planned `model`, `data` and `training`, each argument of
    `network_def` by its name, and the augmentation's values in `chosen`. Under `torchrun` every
    rank has one, and rank 0 alone writes the run.

    Args:
        bundle: The bundle's name.
        manifest: One manifest or several. Without it, or `output_dir`, nothing is planned.
        output_dir: The run's folder.
        recipe: A recipe's name or file, laid over `base`.
        overrides: Laid over the recipe.
        base: The values in the config file. On resuming, the run's own take their place.
        edit: Changes the settings last.
        dataset_dir: Where relative paths start, if not at the manifest.
        device: `auto`, or a torch device.
        resume: Whether to go on from the folder's checkpoint, if it has one.
        overwrite: Whether to start afresh in a folder that is in use.
        trust: Whether the settings may name any code.
        when_finished: Is given the folder of the finished run.
    """

    def __init__(
        self,
        bundle: str,
        manifest: Manifests | None,
        output_dir: PathLike | None,
        recipe: PathLike | None,
        overrides: Layer,
        *,
        base: Layer | None = None,
        edit: Callable[[Settings], Settings] = lambda settings: settings,
        dataset_dir: PathLike | None = None,
        device: Any,
        resume: bool,
        overwrite: bool = False,
        trust: bool,
        when_finished: Callable[[Path], None] = lambda folder: None,
    ) -> None:
        self.began, self.folder = time.monotonic(), Path(output_dir or "").expanduser()
        self.missing = "manifest" if manifest is None else "output_dir" * (output_dir is None)
        self.manifest, self.recipe, self.when_finished = manifest, recipe, when_finished
        self.read_rows = cache(lambda: read_manifest(manifest, dataset_dir, for_training=True))
        self.check_free = partial(self._stored, bundle, resume=resume, overwrite=overwrite)
        self.closers: list[Callable[[], object]] = []
        self.ranks = ranks = join()
        self.stored = {} if self.missing else ranks.first(self.check_free)
        has_checkpoint = (self.folder / runs.CHECKPOINT).exists
        self.resuming = bool(self.stored) and ranks.first(has_checkpoint)
        with ranks.agreeing():
            layers = [read_recipe(str(recipe)) if recipe else {}, overrides]
            self.before = self.stored and stored_settings(
                self.folder, self.stored, self.read_rows()
            )
            if self.resuming:
                layers.insert(0, edits_of_config(self.folder, find_bundle(bundle), self.before))
            how = {"stored": self.before, "resuming": self.resuming, "trust": trust}
            request = Request.of(find_bundle(bundle), base or {}, layers, **how)  # type: ignore[arg-type]
            self.request = request._replace(settings=edit(request.settings))
            pretrained = request.pretrained
            if (
                pretrained
                and not self.missing
                and pretrained.folder.resolve() == self.folder.resolve()
            ):
                raise OutputError(
                    f"{self.folder} is the run to start from. Train into another folder."
                )
            self.device = choose_device(device)

    def prepare(self) -> None:
        """Read the scans, choose the settings that are open, and draw the first weights."""
        given, stored, pretrained = self.request.settings, self.stored, self.request.pretrained
        self.settings, choices, weights = given, dict[str, Any](), dict[str, Any]()
        if (
            self.missing and pretrained
        ):  # `monai.bundle.load` puts the pretrained run's weights into the network
            self.settings = given._replace(
                model=pretrained.settings.model, data=pretrained.settings.data
            )
        if not self.missing:
            with self.ranks.agreeing():
                self.settings, self.plan, method = self.request.prepare(
                    self.read_rows(), self.device
                )
            choices, weights = self.plan.choices, method.state_dict()
            self._check_ranks_alike()
            if self.resuming:
                self._check_unchanged(self.before, stored["data_sha256"])
            chosen = (name.removeprefix("model.") for name in choices)
            model = given.model
            planned = [key for key in chosen if key in model.AT_INFERENCE and model.is_open(key)]
            self.facts: dict[str, Any] = {
                "recipe": Path(self.recipe).name if self.recipe else stored.get("recipe"),
                "manifest_sha256": manifest_sha256(self.manifest),
                "device": self.device.type,
                "federation": None,
                "started_from": pretrained.facts() if pretrained else stored.get("started_from"),
                "cohorts": self._cohorts(pretrained, stored),
                "planned": stored.get("planned", []) if stored else planned,
                "reasons": stored.get("reasons") or plan_rows(given, self.settings, self.plan),
            }
        _, self.model, self.data, self.training, _ = self.settings
        self.chosen = SimpleNamespace(**chosen_values(choices))
        self.network = _as_attributes(self.settings.network_def())
        checkpoint = self.folder / runs.CHECKPOINT

        def read(learner: Learner) -> dict[str, Any]:
            return migrations.checkpoint_of(load_tensors(checkpoint), learner)

        self.job = Job(
            self.training, self.device, weights, checkpoint, read if self.resuming else None,
            self.began, self.start, self._publish, self.ranks,
        )  # fmt: skip

    def __getattr__(self, name: str) -> Any:
        """Return an argument of `network_def`. Any network may ask for its sizes."""
        if "network" not in vars(self):
            raise AttributeError(name)
        outputs, inputs = len(self.model.outputs(self.data)), self.model.channels(self.data)
        sizes = {"spatial_dims": self.model.spatial_dims, "in_channels": inputs}
        known = sizes | {"out_channels": outputs} | vars(self.network)
        return known[name] if name in known else object.__getattribute__(self, name)

    def rows(self) -> Plan:
        """Return the rows of the run, or refuse a config that has none."""
        if self.missing:
            raise SettingsError(f"--{self.missing} is missing. Add it to the command.")
        return self.plan

    def start(self, patches: Loader, scans: Loader) -> Sequence[Any]:
        """Lock the folder, fill the cache and write the configs. Return the loaders' data."""
        self.rows()
        scratch = Scratch()
        self.closers.append(lambda: scratch.remove())  # the scans last as long as this does
        try:
            self.ranks.first(self._lock)
            self.cached = self._fill_cache(scratch.path, patches, scans)
            self.ranks.first(lambda: self._prepare_folder(fresh=not self.resuming))
        except BaseException:
            self.close()
            raise
        return self.cached

    def close(self) -> None:
        """Remove the resampled scans, and free the folder for other processes."""
        for close in self.closers:
            close()

    def _cohorts(
        self, pretrained: PretrainedRun | None, stored: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        """Return hashes of the run's subjects, and of the subjects of any pretrained run."""
        inherited = [c._asdict() for c in read_cohorts(pretrained.folder)] if pretrained else None
        return [Cohort.of(self.plan)._asdict(), *(inherited or stored.get("cohorts", [])[1:])]

    def _fill_cache(self, scratch_here: Path, *loaders: Loader) -> Sequence[Any]:
        """Fill the cache on rank 0 first, so that ranks with the same disk find it filled."""
        first = self.ranks.first(lambda: scratch_here)
        scratch = first if first.exists() else scratch_here
        folder = Path(self.data.cache_dir or scratch).expanduser()
        for turn in (True, False):
            with self.ranks.agreeing():
                if turn == (self.ranks.rank == 0):
                    data = [loader.load(folder) for loader in loaders]
        return data

    def _check_ranks_alike(self) -> None:
        values = self.settings.values() | {"manifest": {"scans": self.plan.digest}}
        first, *others = self.ranks.gather(values)
        for rank, of_rank in enumerate(others, 1):
            if changed := [
                name for name in differences(of_rank, first) if name != "data.cache_dir"
            ]:
                raise RunError(
                    f"Rank {rank} has a different {', '.join(changed)} than rank 0. Give every "
                    "node the same command and the same files."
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
                raise RunError(
                    f"{self.folder} is a {stored['bundle']} run. Resume it with that bundle's name."
                )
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
        before = before._replace(parts=settled(before.parts, self.plan.choices))
        changed = differences(shareable(self.settings.values()), shareable(before.values()))
        if changed := [name for name in changed if name not in MAY_CHANGE]:
            raise RunError(
                f"{self.folder} was started with a different {', '.join(changed)}. On resuming, "
                "only the budget may change: keep the other settings, or train into a new folder."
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
        if not fresh and (self.folder / runs.TRAIN).exists():
            upgrade(self.folder)
        write_state(self.folder, self.settings, self.plan.digest, self.facts)
        runs.write_configs(self.settings, self.folder, keeps_edits=not fresh)
        if fresh:  # weights keep the terms of those that they started from
            homes = [self.request.pretrained.folder] if self.request.pretrained else []
            terms = [home / "LICENSE" for home in (*homes, self.settings.bundle.folder)]
            write_bytes(self.folder / "LICENSE", next(filter(Path.exists, terms)).read_bytes())

    def _publish(self, record: Record, digests: list[str]) -> None:
        facts = self.facts | {"weights_sha256": digests}
        self.provenance = runs.describe(self.settings, self.plan, record, **facts)
        runs.publish(self.folder, self.settings, record, self.provenance)

    def run(self, trainer: Trainer) -> Path:
        """Train, write the report, and return the run's folder."""
        several = f", with {self.ranks.size} ranks" * (self.ranks.size > 1)
        reasons = describe_plan(self.request.settings, self.settings, self.rows())
        logger.info(
            "Training %s on %s%s: %s", self.settings.bundle.name, self.device, several, reasons
        )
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
        """Write the files that need the final weights and the whole history, such as the report."""
        sampler, validation = self.cached
        method = self.settings.build().to(self.job.device)
        changes, facts = method.revision(record, validation, self.facts["planned"])
        settings = self.settings._replace(model=self.settings.model.model_copy(update=changes))
        if changes:
            runs.write_configs(settings, self.folder, keeps_edits=True)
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
        if record.kept_step < record.step:
            best = f" and kept the weights of step {record.kept_step}{best}"
        logger.info("Trained for %d steps%s. Curves: %s", record.step, best, report)
