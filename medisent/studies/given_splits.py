"""The folds of an nnU-Net `splits_final.json`, as rows of a manifest."""

import json
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from medisent.data.manifests.channel_names import NUMBER
from medisent.data.manifests.manifest import Row
from medisent.errors import ManifestError, MedisentWarning, suggest
from medisent.io import formats
from medisent.io.tables import decode, read_small_file

FILE_NAME = "splits_final.json"


class Split(BaseModel):
    """The names of one fold's training cases and scored cases."""

    train: list[str] = Field(min_length=1)
    val: list[str] = Field(min_length=1)


def read_splits(path: Path) -> list[Split]:
    """Return the folds of the file."""
    try:
        content = json.loads(decode(read_small_file(path), path))
        if splits := TypeAdapter(list[Split]).validate_python(content):
            return splits
    except (json.JSONDecodeError, ValidationError):
        pass
    raise ManifestError(
        f'{path} is no list of folds. Give a splits_final.json, as nnU-Net writes it: [{{"train": '
        '["case", ...], "val": ["case", ...]}, ...].'
    )


def rows_of_splits(path: Path, rows: Sequence[Row]) -> list[tuple[list[Row], list[Row]]]:
    """Return each fold's training rows and its scored rows. Unlabelled rows train every fold."""
    by_name, folds = _rows_by_name(rows), []

    def named(names: Sequence[str]) -> set[Row]:
        for name in names:
            if name not in by_name:
                raise ManifestError(
                    f"{path} names the case {name!r}, which is no labelled training scan of the "
                    f"manifest. {suggest(name, by_name)}"
                )
        return {row for name in names for row in by_name[name]}

    for number, split in enumerate(read_splits(path), 1):
        training, scored = named(split.train), named(split.val)
        if shared := {row.subject for row in training} & {row.subject for row in scored}:
            warnings.warn(
                f"Fold {number} of {path} has {len(shared)} subjects on both sides, such as "
                f"{min(shared)}. The fold is scored on those subjects' `val` scans, and trains "
                "on none of their scans.",
                MedisentWarning,
                stacklevel=1,
            )
        sources = [row for row in rows if row in training or not row.label or row.split == "val"]
        folds.append((sources, [row for row in rows if row in scored]))
    used = {row for fold in folds for side in fold for row in side}
    if unused := [row for row in rows if row not in used and row.split != "test"]:
        message = f"{path} leaves out {len(unused)} labelled images, such as {unused[0].case}."
        warnings.warn(message, MedisentWarning, stacklevel=1)
    return folds


def _rows_by_name(rows: Sequence[Row]) -> dict[str, set[Row]]:
    """Return the rows of each name: of a case or an image with its channels, or of a subject."""
    scans, by_subject = defaultdict(set), defaultdict(set)
    for row in rows:
        if row.label and row.split != "test":
            scans[row.person, row.phase, row.label].add(row)
            by_subject[row.subject].add(row)
    by_case: dict[str, set[Row]] = defaultdict(set)
    for scan in scans.values():
        for row in scan:
            are_channels = len({other.modality for other in scan}) == len(scan)
            for name in (row.case, NUMBER.sub("", formats.stem(row.image))):
                by_case[name] |= scan if are_channels else {row}
    return by_subject | by_case
