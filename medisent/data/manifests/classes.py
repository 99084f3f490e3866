"""What the values in a label file mean, as the manifest's `classes` column says."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from medisent.data.manifests.regions import Entries, Regions, regions_within, split_regions
from medisent.errors import ManifestError
from medisent.io.segments import Segment

BACKGROUND, IGNORE = "background", "ignore"
#: The index of voxels that count neither in a loss nor in a score.
IGNORED = -1

#: Each name's values in the label file, in the order given.
ClassValues = dict[str, tuple[int, ...]]

_NAME = r"\w[\w.+-]*"
#: A `+` belongs to a segment's name, as in `node+`, if no further segment follows it.
_SIGN = rf"\+(?=\s*\+|[\s,;]*$|[\s,;]+{_NAME}\s*=)"
_VALUE = rf"(?:\d+|#[0-9a-fA-F]{{6}}|\w*[^\W\d][\w.-]*(?:{_SIGN})?)"
_ENTRY = re.compile(rf"[\s,;]*({_NAME})\s*=\s*({_VALUE}(?:\s*\+\s*{_VALUE})*)(?:[\s,;]+|$)")


class Naming(NamedTuple):
    """How the segments that a label file names become the values of a row's classes.

    Attributes:
        values: Each segment's value, by its `Segment.key`. If empty, the file's own values count.
        is_numbered: Whether the manifest gave the classes' values. If not, they are ours.
        note: What `check` should point out.
        fault: Why the label cannot be used.
    """

    values: Mapping[str, int] = {}
    is_numbered: bool = True
    note: str = ""
    fault: str = ""


def parse_classes(text: str) -> ClassValues:
    """Read classes that are given by value, such as `lv=1 myo=2+3+4`.

    Example:
        >>> parse_classes("LV = 1, myo=2+3")
        {'lv': (1,), 'myo': (2, 3)}
    """
    classes, naming = parse_cell(text)
    if naming.values:
        raise ManifestError(f"cannot read the classes {text!r}. Write them like 'lv=1 myo=2+3'.")
    return classes


def parse_cell(text: str) -> tuple[ClassValues, Naming]:
    """Read a manifest's `classes`, which may give segments' names in place of values.

    Example:
        >>> classes, naming = parse_cell("lv=Left_Ventricle myo=wall+scar")
        >>> classes, naming.values
        ({'lv': (1,), 'myo': (2,)}, {'left_ventricle': 1, 'wall': 2, 'scar': 2})
    """
    entries = _classes_and_regions(text)[0]
    members = [member for listed in entries.values() for member in listed]
    if twice := [member for member in members if members.count(member) > 1]:
        raise ManifestError(
            f"the classes {text!r} name the value {twice[0]} twice. Give each value one class."
        )
    classes = {
        name: tuple(m for m in listed if isinstance(m, int)) for name, listed in entries.items()
    }
    if any(0 in classes[name] for name in class_names(classes)):
        raise ManifestError(f"the classes {text!r} use 0, which is background. Number from 1.")
    numbers = [member for member in members if isinstance(member, int)]
    values: dict[str, int] = {}
    is_numbered, free = (
        all(map(classes.get, class_names(classes))),
        count(max(numbers, default=0) + 1),
    )
    for name, listed in entries.items():
        if name != BACKGROUND:
            classes[name] = classes[name] or (next(free),)
        value = 0 if name == BACKGROUND else classes[name][0]
        values |= {member: value for member in listed if isinstance(member, str)}
    return {name: given for name, given in classes.items() if given}, Naming(values, is_numbered)


def parse_regions(text: str) -> Regions:
    """Read the regions of a manifest's `classes`: the entries that hold or overlap others.

    Example:
        >>> parse_regions("kidney=1+2 tumour=2")
        {'kidney': ('kidney_only', 'tumour')}
    """
    return _classes_and_regions(text)[1]


@lru_cache(maxsize=64)  # most rows of a manifest have the same cell
def _classes_and_regions(text: str) -> tuple[Entries, Regions]:
    entries = _entries(text)
    reserved = {name: entries[name] for name in (BACKGROUND, IGNORE) if name in entries}
    classes, regions = split_regions({n: v for n, v in entries.items() if n not in reserved}, text)
    return (classes | reserved, regions) if regions else (entries, {})


def _entries(text: str) -> Entries:
    """Return each class's values and segments. A list of bare names stands for `name=name`."""
    spelt_out = text if "=" in text else re.sub(r"[^\s,;]+", r"\g<0>=\g<0>", text)
    entries: Entries = {}
    start = 0
    while start < len(spelt_out):
        if not (entry := _ENTRY.match(spelt_out, start)) or (
            spelt_out != text and entry[1].isdigit()
        ):
            raise ManifestError(
                f"cannot read the classes {text!r}. Write them like 'lv=1 myo=2+3', with no "
                "spaces inside a name."
            )
        parts = re.split(r"\+(?!\s*\+|$)", entry[2])
        members = (member.strip().replace("#", "colour_") for member in parts)
        listed = entries.setdefault(entry[1].lower(), [])
        listed += [int(member) if member.isdecimal() else Segment(member).key for member in members]
        start = entry.end()
    return entries


def class_names(classes: ClassValues) -> list[str]:
    """Return the class names, without `background` and `ignore`."""
    return [name for name in classes if name not in (BACKGROUND, IGNORE)]


def numbered_classes(values: Iterable[int]) -> ClassValues:
    """Name the values of a label whose row names none: `class_1` and so on."""
    return {f"class_{value}": (value,) for value in sorted(values) if value}


def label_values(label: np.ndarray) -> list[int]:
    """Return the distinct values of a label, other than 0."""
    flat = label.ravel("K")  # only the first voxel of each run is sorted
    values = np.unique(np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]]))
    return values[values != 0].tolist()


def check_values(
    values: Iterable[int], classes: ClassValues, source: object, *, given_in: str = "`classes`"
) -> None:
    """Refuse a label value that no class names."""
    known = {value for values in classes.values() for value in values}
    if stray := sorted(set(values) - known - {0}):
        shown = ", ".join(map(str, stray[:8])) + (", ..." if len(stray) > 8 else "")
        raise ManifestError(
            f"{source} holds the label value {shown}, which has no class. Add it to {given_in}: "
            f"as name={stray[0]}, background={stray[0]} or ignore={stray[0]}."
        )


def to_indices(label: np.ndarray, classes: ClassValues, names: Sequence[str]) -> np.ndarray:
    """Renumber a label so that `names[i]` is `i + 1`. Any other class becomes background."""
    indices = np.zeros_like(label, dtype=np.int16)
    for index, name in [*enumerate(names, 1), (IGNORED, IGNORE)]:
        for value in classes.get(name, ()):
            indices[label == value] = index
    return indices


def classes_text(
    classes: ClassValues, naming: Naming | None = None, regions: Mapping[str, Sequence[str]] = {}
) -> str:
    """Return classes and regions as a manifest's `classes` cell, by segment names if known."""
    members: dict[str, Sequence[object]] = dict(classes)
    if naming and naming.values:
        for name, values in (classes | {BACKGROUND: (0, *classes.get(BACKGROUND, ()))}).items():
            segments = [key for key, value in naming.values.items() if value in values]
            members[name] = segments or [name] * (name in class_names(classes))
    for name, parts in regions_within(regions, members).items():
        members[name] = [member for part in parts for member in members[part]]
    return " ".join(
        f"{name}={'+'.join(map(str, given))}" for name, given in members.items() if given
    )
