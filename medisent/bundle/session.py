"""One sitting of a training run: checking its input, preparing its folder, and training."""

import hashlib
import logging
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from medisent.bundle import runs
from medisent.bundle.catalogue import Layer, find_bundle, read_recipe
from medisent.bundle.inherit import inherited_layer, load_translator
from medisent.bundle.render import write_configs
from medisent.bundle.settings import Settings, as_stored, check_settings, differences
from medisent.bundle.styles import write_style_range
from medisent.bundle.tuning import Donor
from medisent.data.artefacts import Artefacts
from medisent.data.batch import Streams
from medisent.data.cache import Case, cache_pairs, cache_rows
from medisent.data.manifest import Manifests, Row, manifest_paths, read_manifest
from medisent.data.modalities import choose_modalities, pair_rows
from medisent.data.patches import Patches
from medisent.data.plan import Plan, make_plan
from medisent.engine.devices import choose_device
from medisent.engine.record import Record
from medisent.engine.trainer import Job, Trainer
from medisent.errors import OutputError, RunError
from medisent.io.atomic import PARTIAL, make_folder, write_bytes, write_json
from medisent.io.volume import PathLike
from medisent.reports.training import write_training_report

logger = logging.getLogger(__name__)

BATCH_SIZE = {2: 8, 3: 2}
MAY_CHANGE = (
    "training.minutes",
    "training.steps",
    "training.checkpoint_seconds",
    "training.start_from",
    "data.cache_dir",
)
#: What starting afresh in a run's folder removes. The state comes first, so that it is never stale.
RESULTS = (
    runs.CHECKPOINT,
    runs.WEIGHTS,
    runs.STYLES,
    "provenance.json",
    "history.csv",
    "report.html",
)


def _planned(rows: list[Row], given: Settings) -> tuple[Plan, Settings]:
    """Return what to train on, and the settings with nothing left open."""
    model, training = given.model, given.training
    rows, data = choose_modalities(rows, given.data, needed=model.TWO_MODALITIES)
    dims, supervised = model.spatial_dims, model.TASK == "segmentation"
    plan = make_plan(rows, data, spatial_dims=dims, seed=training.seed, supervised=supervised)
    training = training.model_copy(update={"batch_size": training.batch_size or BATCH_SIZE[dims]})
    return plan, Settings(given.bundle, model.resolved(plan), plan.data, training)


class Session:
    """Checks the input, builds the method and fills the cache, and only then writes the run.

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
    ) -> None:
        began, self.folder = time.monotonic(), Path(output_dir).expanduser()
        stored = self._stored(bundle, resume=resume, overwrite=overwrite)
        layers = read_recipe(str(recipe)) if recipe else {}, overrides
        found = find_bundle(bundle)
        given = check_settings(found, stored.get("settings") or as_stored(found, base), *layers)
        resuming = bool(stored) and (self.folder / runs.CHECKPOINT).exists()
        donor = None
        if given.training.start_from and not resuming:
            donor = Donor.read(given.training.start_from)
            donor.check(bundle, self.folder)
            if not stored:
                given = check_settings(found, *donor.layers(as_stored(found, base)), *layers)
        if lender := None if resuming else getattr(given.model, "translator", None):
            given = check_settings(found, given.values(), inherited_layer(lender, given))
        Artefacts(given.data.artefacts or {}, [1.0] * given.model.spatial_dims)
        device = choose_device(device)
        self.plan, self.settings = _planned(read_manifest(manifest, dataset_dir), given)
        self.settings = donor.fitted(self.settings) if donor else self.settings
        method = self.settings.build()
        if resuming:
            self._check_unchanged(stored)
        if donor:
            donor.give(method, self.settings.data.classes or [])
        if lender:
            load_translator(lender, method.network, self.settings)

        paths = manifest_paths(manifest)
        self.facts = {
            "recipe": Path(recipe).name if recipe else stored.get("recipe"),
            "manifest_sha256": hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest(),
            "device": device.type,
            "started_from": donor.facts() if donor else stored.get("started_from"),
        }
        self.unlock = self._lock()
        try:
            self.patches, validation = self._fill_cache(method.streams)
            self._prepare_folder(donor, fresh=not resuming)
        except BaseException:
            self.unlock()
            raise
        checkpoint, training = self.folder / runs.CHECKPOINT, self.settings.training
        self.job = Job(method, validation, training, device, checkpoint, began, self._publish)

    def _fill_cache(self, streams: Streams) -> tuple[Patches, list[Case]]:
        """Return the training patches, and the validation cases."""
        plan, data, paired = self.plan, self.plan.data, []
        cache = Path(data.cache_dir or self.folder / "state/cache").expanduser()
        if streams.pairs:
            paired = pair_rows(plan.training, data.source or "", data.target or "")
        used = [row for row in plan.training if row.label or streams.reads_unlabelled]
        cases = cache_rows(used + plan.validation, plan, cache)
        patches = Patches(
            cases[: len(used)],
            data,
            batch_size=self.settings.training.batch_size or 1,
            streams=streams,
            pairs=cache_pairs(paired, plan, cache),
        )
        return patches, cases[len(used) :]

    def _stored(self, bundle: str, *, resume: bool, overwrite: bool) -> dict[str, Any]:
        """Return the state of the run to resume, and refuse a folder that is not free to use."""
        state = self.folder / runs.STATE
        if resume and overwrite:
            raise RunError("A run cannot be both resumed and overwritten. Ask for one of the two.")
        if resume and state.exists():
            stored = runs.read_run_file(state)
            if stored["bundle"] != bundle:
                raise RunError(f"{self.folder} is a {stored['bundle']} run. Resume it as that.")
            return stored | {"settings": as_stored(find_bundle(bundle), stored["settings"])}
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

    def _check_unchanged(self, stored: Mapping[str, Any]) -> None:
        before: Settings = check_settings(self.settings.bundle, stored["settings"])
        changed = differences(self.settings.values(), before.values())
        if changed := [name for name in changed if name not in MAY_CHANGE]:
            raise RunError(
                f"{self.folder} was started with another {', '.join(changed)}. On resuming only "
                "the budget may change: leave the rest as it was, or train into another folder."
            )
        if stored["data_sha256"] != self.plan.digest:
            raise RunError(
                f"{self.folder} was started on other scans, labels or splits. Resume it with its "
                "own manifest, or train into another folder."
            )

    def _lock(self) -> weakref.finalize:
        make_folder(self.folder / "state")
        lock = FileLock(self.folder / "state/lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout as error:
            raise RunError(
                f"Another process is training into {self.folder}. Stop it, or use another folder."
            ) from error
        return weakref.finalize(self, lock.release)

    def _prepare_folder(self, donor: Donor | None, *, fresh: bool) -> None:
        for stale in [
            *self.folder.rglob(f".*{PARTIAL}"),
            *map(self.folder.joinpath, RESULTS * fresh),
        ]:
            stale.unlink(missing_ok=True)
        state = {
            "format_version": runs.FORMAT_VERSION,
            "bundle": self.settings.bundle.name,
            "recipe": self.facts["recipe"],
            "started_from": self.facts["started_from"],
            "data_sha256": self.plan.digest,
            "settings": self.settings.values(),
            "validation_subjects": sorted({row.subject for row in self.plan.validation}),
            "labelled_subjects": sorted({row.subject for row in self.plan.training if row.label}),
        }
        write_json(self.folder / runs.STATE, state)
        write_configs(self.settings, self.folder)
        if fresh:  # weights keep the terms of those that they started from
            homes = [donor.folder] if donor else []
            terms = [own / "LICENSE" for own in (*homes, self.settings.bundle.folder)]
            write_bytes(self.folder / "LICENSE", next(filter(Path.exists, terms)).read_bytes())

    def _publish(self, record: Record) -> None:
        self.provenance = runs.describe(self.settings, self.plan, record, **self.facts)
        runs.publish(self.folder, self.settings, record, self.provenance)

    def run(self, trainer: Trainer) -> Path:
        """Train, write the report, and return the run's folder."""
        data, plan = self.plan.data, self.plan
        logger.info(
            "Training %s on %s: %d scans (%d labelled), and %d to validate; classes %s; patches "
            "of %s at %s mm.",
            self.settings.bundle.name, self.job.device, len(plan.training),
            len(self.patches.labelled), len(plan.validation), ", ".join(data.classes or ["none"]),
            data.patch_size, data.spacing_mm,
        )  # fmt: skip
        try:
            trainer.run()
            write_style_range(
                self.folder, self.settings, trainer.record.kept, self.patches.labelled
            )
            report = self.folder / "report.html"
            write_training_report(report, trainer.record.history, self.provenance)
        except KeyboardInterrupt:
            logger.info("Interrupted. Add --resume to the same command to go on.")
            raise
        finally:
            self.unlock()
        scores = list(trainer.record.kept_scores.items())[:1]
        best = "".join(f", validation {name} {value:.3f}" for name, value in scores)
        logger.info("Trained for %d steps%s. Curves: %s", trainer.record.step, best, report)
        return self.folder
