"""Deciding whether a subject's modalities are the channels of one scan, or scans of their own."""

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from medisent.data.loading import RowReader, align_channels, at_row
from medisent.data.manifests.manifest import Row, missing_files, refuse
from medisent.data.planning.choices import Choice, Choices
from medisent.data.settings import DataSettings
from medisent.errors import ImageError, ManifestError
from medisent.settings import is_plain

POOLED = "To train on each row as a scan of its own, --set data.stacked=false."


def choose_stacking(rows: Sequence[Row], data: DataSettings) -> Choices:
    """Stack aligned modalities that share a subject and a label; refuse an ambiguous manifest."""
    if data.channels or data.source or data.target:
        return {}
    if not (data.stacked or data.is_open("stacked")):
        return {}
    visits: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        if row.split != "test":
            visits[row.person, row.domain, row.phase].append(row)
    labelled = [visit for visit in visits.values() if any(row.label for row in visit)]
    refuse(missing_files(row for visit in labelled for row in visit))
    if data.stacked:
        return _stacked(labelled, "data.stacked is on")
    sharing = [pair for visit in labelled if (pair := _sharing_a_label(visit))]
    if not sharing:
        _refuse_one_labelled(labelled)
        return {}
    first, second = sharing[0]
    both = f"{first.place} and {second.place} share a subject and a label"
    if unnamed := [pair for pair in sharing if not all(row.modality for row in pair)]:
        raise ManifestError(
            f"{unnamed[0][0].place} and {unnamed[0][1].place} share a subject and a label, but "
            f"name no `modality`. Fill it in, to stack them as channels. {POOLED}"
        )
    if not _are_aligned(first, second):
        raise ManifestError(
            f"{both}, but lie on different grids, so they cannot be stacked as channels. Resample "
            f"one, train `dafnet`, or choose one with --set data.channels={first.modality}. "
            f"{POOLED}"
        )
    choices = _stacked(labelled, "these modalities share a subject, a grid and a label")
    names = choices["data.channels"].value
    if lacking := [visit for visit in labelled if {row.modality for row in visit} != set(names)]:
        name = next(n for n in names if n not in {row.modality for row in lacking[0]})
        raise ManifestError(
            f"{both}, as channels do, but {len(lacking)} of {len(labelled)} labelled scans lack a "
            f"modality, as {lacking[0][0].place} lacks {name!r}. Name the channels to use, as in "
            f"--set data.channels={','.join(names)}, which leaves out the scans that lack one; "
            f"or train `dafnet`, which takes any of them. {POOLED}"
        )
    return choices


def _stacked(visits: Sequence[Sequence[Row]], reason: str) -> Choices:
    for row in (row for visit in visits for row in visit if not is_plain(row.modality)):
        raise ManifestError(
            f"{row.place}: the `modality` {row.modality!r} cannot name a channel. Give it a word. "
            f"{POOLED}"
        )
    names = list(dict.fromkeys(row.modality for visit in visits for row in visit))
    return {"data.channels": Choice(names, reason)}


def _sharing_a_label(visit: Sequence[Row]) -> tuple[Row, Row] | None:
    """Return two rows with one label that are of two modalities, or two images of none."""
    for index, row in enumerate(visit):
        for other in visit[:index]:
            is_twin = (row.image, row.series) != (other.image, other.series)
            unnamed = is_twin and row.frame == other.frame and not row.modality
            if (row.modality != other.modality or unnamed) and _is_same(row.label, other.label):
                return other, row
    return None


def _is_same(label: Path | None, other: Path | None) -> bool:
    """Return whether two labels are one file, or equal copies."""
    if label is None or other is None:
        return False
    are_files = label.is_file() and other.is_file()
    return label == other or (are_files and filecmp.cmp(label, other, shallow=False))


def _refuse_one_labelled(visits: Sequence[Sequence[Row]]) -> None:
    """Ask the user about an unlabelled modality on a labelled scan's grid: it may be a channel."""
    for visit in visits:
        marked = next(row for row in visit if row.label)
        named = [row for row in visit if row.modality and marked.modality]
        other = next((r for r in named if not r.label and r.modality != marked.modality), None)
        if other is None:
            continue
        if _are_aligned(marked, other):
            raise ManifestError(
                f"{other.place} has no label, but the subject and the grid of {marked.place}. If "
                "the label holds for both, stack them with --set data.channels="
                f"{marked.modality},{other.modality}. {POOLED}"
            )
        return


def _are_aligned(first: Row, second: Row) -> bool:
    reader = RowReader()
    with at_row(first):
        volumes = [reader.channels(row)[0] for row in (first, second)]
    try:
        align_channels(volumes, [first.image, second.image])
    except ImageError:
        return False
    return True
