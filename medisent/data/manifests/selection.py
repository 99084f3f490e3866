"""Choosing rows: splits by subject, the labelled subjects, and rows stacked as channels."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from medisent.data.manifests.manifest import Row
from medisent.data.manifests.splits import SPLITS
from medisent.errors import ManifestError, SettingsError
from medisent.io.names import name_key


def rows_of_split(rows: Sequence[Row], split: str | None) -> list[Row]:
    """Return the rows of a split, or of `all`. By default the test rows, or all if none is test."""
    if split is None:
        return [row for row in rows if row.split == "test"] or list(rows)
    if split.lower() == "all":
        return list(rows)
    if not SPLITS.get(split.lower()):
        raise SettingsError(f"Unknown split {split!r}. Choose train, val, test or all.")
    if not (chosen := [row for row in rows if row.split == SPLITS[split.lower()]]):
        raise ManifestError(f"No row of the manifest is marked {split!r}. Choose another split.")
    return chosen


def stack_channels(
    rows: Sequence[Row], channels: Sequence[str] | None, *, loose: bool = False
) -> tuple[list[Row], list[tuple[Row, str]]]:
    """Join the rows of each subject and phase into one, with the modalities in the given order.

    If `loose`, any one of them will do. They may not be aligned, so only the first's label counts.

    Returns:
        The joined rows, and a row and a message for each subject that lacks a modality.
    """
    if not channels:
        return list(rows), []
    absent = [name for name in channels if all(row.modality != name for row in rows)]
    if absent and (not loose or len(absent) == len(channels)):
        raise ManifestError(
            f"data.channels needs the modality {absent[0]!r}, but no row has it. The manifest's "
            f"`modality` column holds: {', '.join(sorted({repr(r.modality) for r in rows}))}."
        )
    if len(channels) == 1:
        return [row for row in rows if row.modality == channels[0]], []
    groups: dict[object, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        other = groups[row.person, row.domain, row.phase].setdefault(row.modality, row)
        if other is not row and row.modality in channels:
            raise ManifestError(
                f"{row.place}: subject {row.subject!r} has a second {row.modality!r} image "
                f"({other.place}), so channels cannot be paired. Give each visit its own `phase`."
            )
    stacked, incomplete = [], []
    for group in groups.values():
        if loose and (found := [group[name] for name in channels if name in group]):
            stacked.append(replace(found[0], extra=(*found[1:],), slots=(*channels,)))
            continue
        if lacking := [name for name in channels if name not in group]:
            row = next(iter(group.values()))
            message = (
                f"{row.place}: subject {row.subject!r} has no {lacking[0]!r} image, which "
                "data.channels needs. Add a row for it."
            )
            incomplete.append((row, message))
            continue
        first, *extra = ordered = [group[name] for name in channels]
        marked = next((row for row in [*ordered, *group.values()] if row.label), first)
        keys = "label", "classes", "naming", "regions", "sparse"
        of_label = {key: getattr(marked, key) for key in keys}
        stacked.append(replace(first, extra=(*extra,), **of_label))
    return stacked, incomplete


def shuffled_people(rows: Sequence[Row], seed: object) -> list[tuple[int, str]]:
    """Order people at random, whatever the order of rows, taking from each domain in turn."""
    by_domain = defaultdict(list)
    for person, domain in {row.person: row.domain for row in rows}.items():
        by_domain[domain].append((hashlib.sha256(f"{seed} {person[1]}".encode()).digest(), person))
    turns = itertools.zip_longest(*(sorted(by_domain[name]) for name in sorted(by_domain)))
    return [entry[1] for turn in turns for entry in turn if entry]


def split_rows(
    rows: Sequence[Row],
    *,
    validation: float,
    seed: int,
    keep: Sequence[Row] = (),
    masks: bool = True,
    classes: Mapping[Row, Collection[str]] | None = None,
) -> tuple[list[Row], list[Row]]:
    """Return the training rows and the validation rows. Test rows are in neither.

    If no row is marked `val`, a share of the unmarked, labelled subjects is drawn, but none with
    a row in `keep`, and not the last one whose label has one of the `classes` of its row. Unless
    `masks` are learnt, a row needs no label to validate.
    """
    usable = {row for row in rows if row.label or not masks}
    training = [row for row in rows if row.split in ("train", "")]
    marked = [row for row in rows if row.split == "val"]
    if marked or not validation:
        return training, [row for row in marked if row in usable and validation]
    kept = {row.person for row in keep}
    free = [row for row in training if row in usable and not row.split and row.person not in kept]
    people = shuffled_people(free, f"validation {seed}")
    labelled = len({row.person for row in training if row in usable})
    count = min(max(round(validation * len(people)), 1), max(labelled - 1, 0))
    holders, drawn = defaultdict(set), set[tuple[int, str]]()
    for row in training:
        for name in (classes or {}).get(row, ()):
            holders[name].add(row.person)
    for person in people:
        if len(drawn) < count and not any(held <= drawn | {person} for held in holders.values()):
            drawn.add(person)
    return (
        [row for row in training if row.person not in drawn],
        [row for row in training if row.person in drawn and row in usable],
    )


def limit_labels(
    rows: Sequence[Row], labelled: float | list[str] | None, *, seed: int
) -> list[Row]:
    """Return the rows with the labels of all but the chosen subjects removed."""
    if labelled is None:
        return list(rows)
    people = shuffled_people([row for row in rows if row.label], f"labelled {seed}")
    if isinstance(labelled, list):
        ids = {subject for _, subject in people}
        if unknown := [name for name in labelled if name_key(name) not in ids]:
            raise SettingsError(
                f"data.labelled names {unknown[0]!r}, which is no labelled training subject. "
                "Check the id and its split."
            )
        wanted = {name_key(name) for name in labelled}
        chosen = {person for person in people if person[1] in wanted}
    else:
        count = labelled if isinstance(labelled, int) else max(round(labelled * len(people)), 1)
        if count > len(people):
            raise SettingsError(
                f"data.labelled asks for {count} subjects, but only {len(people)} training "
                "subjects have labels. Lower it; to name subjects, give a list."
            )
        chosen = set(people[:count])
    return [row if row.person in chosen else replace(row, label=None) for row in rows]
