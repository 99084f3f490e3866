"""A study's folds as nnU-Net data sets, with the same labelled and validation subjects."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medisent.data.loading import RowReader
from medisent.data.manifests.classes import IGNORED
from medisent.data.manifests.manifest import Row
from medisent.data.manifests.regions import is_unnamed_part
from medisent.data.manifests.selection import stack_channels
from medisent.data.sparse import known_indices
from medisent.errors import SettingsError
from medisent.io.atomic import refuse_existing, write_json
from medisent.io.volume import Volume
from medisent.progress import track
from medisent.studies.schedule import Run

logger = logging.getLogger(__name__)

FIRST_ID, LAST_ID = 501, 999


def export_nnunet(runs: Sequence[Run], folder: Path, *, overwrite: bool) -> None:
    """Write a data set for each fold, amount of labels and seed, as the first method sees it."""
    chosen = {run.dataset: run for run in reversed(runs) if run.trains}
    if not 0 < len(chosen) <= LAST_ID - FIRST_ID + 1:
        raise SettingsError(
            f"This study has {len(chosen)} training sets, but between 1 and "
            f"{LAST_ID - FIRST_ID + 1} can be exported. Change its methods, domains or seeds."
        )
    names = [f"Dataset{number}_{name}" for number, name in enumerate(sorted(chosen), FIRST_ID)]
    refuse_existing(*map(folder.joinpath, names), overwrite=overwrite)
    for name in names:
        partial = folder / f".{name}"
        shutil.rmtree(partial, ignore_errors=True)
        _export(chosen[name.partition("_")[2]], partial)
        shutil.rmtree(folder / name, ignore_errors=True)
        partial.rename(folder / name)
    logger.info("Wrote %d data sets. Use %s as nnUNet_raw.", len(names), folder)


def _labels(
    classes: Sequence[str], regions: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Any], list[int]]:
    """Return the `labels` of dataset.json, and for nested regions their `regions_class_order`.

    nnU-Net paints regions from the largest on, each with one value. So it is given regions only if
    each has exactly one class that no smaller region has.
    """
    values = {name: value for value, name in enumerate(classes, 1)}
    named = {name: [name] for name in classes if not is_unnamed_part(name, regions)}
    entries = sorted(({**regions} | named).items(), key=lambda entry: -len(entry[1]))
    own = [
        set(parts).difference(*(p for _, p in entries[n + 1 :]))
        for n, (_, parts) in enumerate(entries)
    ]
    if not regions or any(len(parts) != 1 for parts in own):
        return values, []
    labels = {name: [values[part] for part in parts] for name, parts in entries}
    return labels, [values[min(parts)] for parts in own]


def _export(run: Run, folder: Path) -> None:
    assert run.method.settings is not None
    data = run.method.settings.data.model_copy(update={"labelled": run.labelled})
    plan = run.method.settings.model.plan(run.fold.sources, data, run.seed)
    classes, reader = plan.data.classes or [], RowReader()
    training, ignore, ignored = [row for row in plan.training if row.label], len(classes) + 1, False

    def write_image(row: Row, part: str) -> list[Volume]:
        for index, volume in enumerate(channels := reader.channels(row)):
            Volume(volume.array, volume.affine).save(
                folder / part / f"{row.case}_{index:04d}.nii.gz"
            )
        return channels

    for row in track(training + plan.validation, f"Exporting {run.dataset}"):
        channels = write_image(row, "imagesTr")
        label = known_indices(row, reader.label(row), channels, row.classes, classes)[0]
        # Where a row leaves a class out, its background may be that class.
        label[(label == IGNORED) | ((label == 0) & bool(set(classes) - set(row.classes)))] = ignore
        ignored |= bool((label == ignore).any())
        indices = Volume(label.astype(np.uint16), channels[0].affine)
        indices.save(folder / f"labelsTr/{row.case}.nii.gz")
    for row in stack_channels(run.fold.tests, plan.data.channels)[0]:
        if row.label:
            write_image(row, "imagesTs")
    modalities = plan.data.channels or ["CT" if plan.data.normalisation == "window" else "image"]
    labels, order = _labels(classes, plan.data.regions)
    about = {
        "channel_names": {str(index): name for index, name in enumerate(modalities)},
        "labels": {"background": 0} | labels | ({"ignore": ignore} if ignored else {}),
        "numTraining": len(training + plan.validation),
        "file_ending": ".nii.gz",
    }
    write_json(folder / "dataset.json", about | ({"regions_class_order": order} if order else {}))
    # nnU-Net cannot do without validation cases, so with none it gets the training ones.
    split = {"train": training, "val": plan.validation or training}
    cases = {part: [row.case for row in rows] for part, rows in split.items()}
    write_json(folder / "splits_final.json", [cases])
