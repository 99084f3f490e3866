"""Choosing the rows of a source and a target modality, and pairing them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from medisent.data.manifests.manifest import Row
from medisent.data.settings import DataSettings
from medisent.errors import ManifestError, SettingsError, suggest
from medisent.settings import is_plain


def choose_modalities(
    rows: Sequence[Row], data: DataSettings, *, needed: bool
) -> tuple[list[Row], DataSettings]:
    """Return the rows of the two modalities, the target's without labels, and name both.

    Args:
        rows: Of the manifest.
        data: If it names neither modality, and they are not `needed`, nothing changes.
        needed: Whether the method cannot do without two.
    """
    if not (needed or data.source or data.target):
        return list(rows), data
    if data.channels:
        raise SettingsError(
            "data.channels stacks modalities into one input, which a run from data.source to "
            "data.target keeps apart. Leave it unset."
        )
    training = [row for row in rows if row.split in ("train", "")]
    present = list(dict.fromkeys(row.modality for row in training if row.modality))
    if len(present) < 2:
        raise ManifestError(
            f"This needs training rows of two modalities, but has {''.join(present) or 'none'}. "
            "Fill in the `modality` column, or add the other modality's manifest."
        )
    for key in ("source", "target"):
        if (name := getattr(data, key)) and name not in present:
            raise ManifestError(
                f"data.{key} is {name!r}, but no training row has that `modality`. "
                f"{suggest(name, present)}"
            )
    labelled = {row.modality for row in training if row.label} - {data.target}
    free = [name for name in present if name != data.target]
    source = data.source or _only([name for name in free if name in labelled] or free, "source")
    target = data.target or _only([name for name in present if name != source], "target")
    chosen = [
        replace(row, label=None, classes={}) if row.modality == target else row
        for row in rows
        if row.modality in (source, target)
    ]
    return chosen, data.model_copy(update={"source": source, "target": target})


def _only(names: Sequence[str], key: str) -> str:
    if len(names) > 1:
        raise SettingsError(
            f"The {key} modality could be {' or '.join(names)}. Choose one, as in "
            f"--set data.{key}={names[0]}."
        )
    return names[0]


def pair_rows(rows: Sequence[Row], moving: str, fixed: str) -> list[tuple[Row, Row]]:
    """Return the moving and the fixed row of each subject and phase that has both."""
    groups: dict[object, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[row.person, row.phase][row.modality].append(row)
    pairs = []
    for group in groups.values():
        if group[moving] and len(group[fixed]) > 1:
            first, second, *_ = group[fixed]
            raise ManifestError(
                f"{second.place}: subject {second.subject!r} has a second {fixed!r} image "
                f"({first.place}), so scans cannot be paired. Give each visit its own `phase`."
            )
        pairs += [(row, other) for row in group[moving] for other in group[fixed]]
    return pairs


def choose_channels(rows: Sequence[Row], data: DataSettings) -> DataSettings:
    """Name the modalities to fuse: by default all, from the most often labelled."""
    if data.source or data.target:
        raise SettingsError("dafnet has no data.source or data.target. Give data.channels.")
    training = [row for row in rows if row.split in ("train", "") and row.modality]
    labelled = Counter(row.modality for row in training if row.label)
    present = sorted(dict.fromkeys(row.modality for row in training), key=lambda n: -labelled[n])
    if len(present) < 2:
        raise ManifestError(
            f"Fusion needs training rows of two modalities, but has {''.join(present) or 'none'}. "
            "Fill in the `modality` column, with a row for each of a subject's scans."
        )
    for name in data.channels or present:
        if name not in present or not is_plain(name):
            raise ManifestError(
                f"{name!r} is no training row's `modality`, or cannot stand in a config. "
                f"{suggest(name, present)}"
            )
    return data.model_copy(update={"channels": data.channels or present})
