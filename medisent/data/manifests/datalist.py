"""Decathlon-style JSON lists of images, read as manifest rows."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from medisent import limits
from medisent.data.manifests.datalist_subjects import subjects_of
from medisent.errors import ManifestError
from medisent.io import formats
from medisent.io.segments import Segment
from medisent.io.tables import Table, decode, read_small_file

#: The Decathlon's `test` images have no labels, but they are still never trained on.
SECTIONS = {"training": "", "validation": "val", "test": "test", "testing": "test"}


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file."""
    try:
        content = json.loads(decode(read_small_file(path), path))
    except json.JSONDecodeError as error:
        raise ManifestError(f"{path}: not valid JSON ({error}). Correct it.") from error
    if not isinstance(content, dict):
        raise ManifestError(f"{path}: must hold a JSON object, such as a Decathlon dataset.json.")
    return content


def plain_name(text: str) -> str:
    """Turn a description into a class or modality name.

    Example:
        >>> plain_name("Non-enhancing tumor")
        'non_enhancing_tumor'
    """
    return re.sub(r"[\W_]+", "_", text.lower()).strip("_")


def classes_cell(content: Mapping[str, Any], path: Path) -> str:
    """Turn a dataset.json's `labels`, by value (Decathlon) or by name (nnU-Net), into a cell.

    A region's value in `regions_class_order` comes first, so that masks get that value.
    """
    labels = content.get("labels", {})
    try:
        by_value = all(key.isdigit() for key in labels)
        pairs = [(name, value) for value, name in labels.items()] if by_value else labels.items()
        values = [(n, list(map(int, v if isinstance(v, list) else [v]))) for n, v in pairs]
        values = [(name, given) for name, given in values if any(given)]
        painted = [int(value) for value in content.get("regions_class_order") or ()]
    except (AttributeError, TypeError, ValueError) as error:
        raise ManifestError(
            f"{path}: its `labels` must give each name a whole number, or a list of them."
        ) from error
    # Names such as `node+` and `node-` have one plain name, and keep their signs as words.
    keys = {name: Segment(name).key for name, _ in values}
    uses = Counter(plain for plain, _ in {(plain_name(name), key) for name, key in keys.items()})
    names = {n: key if uses[plain_name(n)] > 1 else plain_name(n) for n, key in keys.items()}
    ordered = ((name, sorted(given, key=lambda v: v not in painted)) for name, given in values)
    return " ".join(f"{names[name]}={'+'.join(map(str, given))}" for name, given in ordered)


def read_datalist(path: Path, classes: str | None = None) -> Table:
    """Read a datalist. Several modalities, as files or along the fourth axis, get a row each."""
    content, rows = read_json(path), []
    try:
        classes = classes or classes_cell(content, path)
        modalities = [plain_name(name) for name in content.get("modality", {}).values()]
        entries = [
            ({"image": item} if isinstance(item, str) else item, split)
            for section, split in SECTIONS.items()
            for item in content.get(section, ())
        ]
        subjects = _subjects(entry for entry, _ in entries)
        for entry, split in entries:
            common = {"label": entry.get("label") or "", "classes": classes, "split": split}
            rows += [common | channel for channel in _channels(entry, modalities, subjects)]
    except ManifestError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ManifestError(
            f"{path}: not a Decathlon datalist. It needs a `training` or `test` list, each entry "
            "with an `image` and perhaps a `label`."
        ) from error
    if not rows or len(rows) > limits.MAX_ROWS:
        raise ManifestError(
            f"{path}: lists {len(rows)} images under `training`, `validation` and `test`, but "
            f"must list from 1 to {limits.MAX_ROWS:,}."
        )
    return Table(list(rows[0]), dict(enumerate(rows, 1)))


def datalist_rows(
    entries: Any, split: str, classes: Sequence[str], modalities: Sequence[str], id_: str
) -> list[dict[str, str]]:
    """Return a manifest's rows for a list such as MONAI's `Dataset` takes.

    Label values count from 1 in the order of `classes`. An entry's further keys are columns.
    """
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, dict) and entry.get("image") for entry in entries
    ):
        raise ManifestError(f"{id_} must be a list of entries like {{image: PATH, label: PATH}}.")
    numbered = " ".join(f"{name}={value}" for value, name in enumerate(classes, 1))
    subjects = _subjects(entries)
    return [
        {"classes": numbered, "split": split}
        | entry
        | {key: cell for key, cell in channel.items() if cell}
        for entry in entries
        for channel in _channels(entry, list(modalities), subjects)
    ]


def _subjects(entries: Iterable[dict[str, Any]]) -> dict[str, str]:
    return subjects_of(os.fspath(e["image"]) for e in entries if not isinstance(e["image"], list))


def _channels(
    entry: dict[str, Any], modalities: list[str], subjects: Mapping[str, str]
) -> list[dict[str, str]]:
    separate = isinstance(entry["image"], list)
    images = entry["image"] if separate else [entry["image"]] * max(len(modalities), 1)
    names = modalities or ([f"channel_{n}" for n in range(len(images))] if separate else [""])
    first = Path(images[0])
    # The files of separate channels are often named alike in each folder.
    by_path = first.parent / formats.stem(first) if separate else subjects[os.fspath(images[0])]
    subject = str(entry.get("subject") or by_path)
    return [
        {
            "subject": subject,
            "image": image,
            "modality": name,
            "frame": str(index) if len(images) > 1 and not separate else "",
        }
        for index, (image, name) in enumerate(zip(images, names, strict=True))
    ]
