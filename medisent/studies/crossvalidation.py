"""`train --folds`: a study of one method, whose folder then acts as the ensemble of its runs."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medisent.apps.segmentation.cleaning import mean_gains, revised_cleanup
from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.catalogue.bundles import SECTIONS, find_bundle
from medisent.catalogue.settings import check_settings
from medisent.data.manifests.importers.nnunet import DESCRIPTION
from medisent.data.manifests.manifest import Manifests, each_manifest
from medisent.errors import OutputError, RunError, SettingsError, suggest
from medisent.inference.batch import listing
from medisent.io.atomic import write_json
from medisent.io.volume import PathLike
from medisent.runs import folder as runs
from medisent.runs.tuning import bundle_or_pretrained
from medisent.studies.design import design_of
from medisent.studies.given_splits import FILE_NAME
from medisent.studies.schedule import RESULT
from medisent.studies.study import MARKER, run_study

logger = logging.getLogger(__name__)

#: The keys of a study that a cross-validation takes too.
STUDY_KEYS = ("jobs", "slurm", "by", "tolerance_mm")


def cross_validate(
    bundle: str,
    manifest: Manifests,
    folder: Path,
    recipe: PathLike | None,
    overrides: Mapping[str, Any],
    *,
    folds: int | None,
    splits: PathLike | None,
    resume: bool,
    overwrite: bool,
    **options: Any,
) -> Path:
    """Train and score each fold. `options` are `dataset_dir`, `device`, `slurm` and `trust`."""
    bundle, overrides = bundle_or_pretrained(bundle, overrides)
    if not isinstance(check_settings(find_bundle(bundle)).model, SegmentationSettings):
        raise SettingsError(f"--folds is for bundles that segment. Train {bundle} without it.")
    for dotted in overrides:
        if (key := re.split("[.:#]", dotted)[0]) not in (known := (*SECTIONS, *STUDY_KEYS)):
            raise SettingsError(f"There is no section {key!r}. {suggest(key, known)}")
    _check_free(folder, resume=resume, overwrite=overwrite)
    given = Path(splits).expanduser().absolute() if splits else _splits_of_dataset(manifest)
    content = {
        "protocol": "kfold",
        "folds": folds,
        "splits": given and str(given),
        "methods": [bundle],
    }
    design = design_of(Path(bundle), content | {"recipe": recipe and str(recipe)}, overrides)
    members: list[Path] = []

    def begin(places: Sequence[Path]) -> None:
        members.extend(places)
        _write(folder, members, finished=False)

    result = run_study(
        design, manifest, folder, overwrite=overwrite, afresh=overwrite, begin=begin, **options
    )
    if result.failures:
        raise RunError(
            f"Some folds or their scans failed:\n{listing(result.failures)}\nRepeat the command "
            "with --resume."
        )
    _write(folder, members, finished=True, **_cleanup(folder, members))
    logger.info(
        "%s has the out-of-fold scores. As a --model, %s is now the ensemble of the folds.",
        folder / "scores.csv",
        folder,
    )
    return folder


def _splits_of_dataset(manifests: Manifests) -> Path | None:
    """Return the `splits_final.json` that lies in a data set's own folder, if there is one."""
    first, *others = each_manifest(manifests)
    if others or not isinstance(first, Path) or first.name != DESCRIPTION:
        return None
    if not (path := first.with_name(FILE_NAME)).is_file():
        return None
    logger.info("The folds are those of %s. To draw others, move that file away.", path)
    return path.absolute()


def _check_free(folder: Path, *, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise RunError("A run cannot be both resumed and overwritten. Ask for one of the two.")
    if (folder / runs.ENSEMBLE).exists():
        if not (resume or overwrite):
            raise OutputError(
                f"{folder} already holds folds. Choose another folder, go on with them (--resume), "
                "or start afresh there (--overwrite)."
            )
    elif (folder / "configs").exists() or (folder / MARKER).exists():
        raise OutputError(f"{folder} holds a single run or a study. Choose another folder.")


def _write(folder: Path, members: Sequence[Path], **facts: Any) -> None:
    places = [member.relative_to(folder).as_posix() for member in members]
    content = {"format_version": runs.FORMAT_VERSION, "members": places, "model": {}}
    write_json(folder / runs.ENSEMBLE, content | facts)


def _cleanup(folder: Path, members: Sequence[Path]) -> dict[str, Any]:
    """Try each step of post-processing that any fold has on the masks of all, out of fold."""
    jobs = (folder / "jobs" / member.relative_to(folder / "runs") for member in members)
    results = [runs.read_run_file(job / RESULT) for job in jobs]
    gains = mean_gains([scan for result in results for scan in result["cleanup"]])
    models: list[Any] = [runs.trained_settings(member).model for member in members]
    steps = {
        "largest_component": any(model.largest_component for model in models),
        "each_class": any(model.each_class for model in models),
        "organs": list({name: None for model in models for name in model.organs}),
    }
    planned = runs.read_provenance(members[0])["planned"]
    candidate = models[0].model_copy(update=steps)
    steps |= revised_cleanup(candidate, gains, planned, "the scans out of fold")
    return {"model": steps, "cleanup": gains}
