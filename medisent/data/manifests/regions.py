"""Overlapping regions, such as BraTS's whole tumour and tumour core, as unions of classes.

A voxel has one class. So overlapping entries of `classes` are cut into the parts that no entry
divides. Those parts are the classes that a model learns, and the entries are scored and measured.
"""

from collections.abc import Iterable, Mapping, Sequence

from medisent.errors import ManifestError

#: The names of each region's classes.
Regions = dict[str, tuple[str, ...]]
#: Each name's label values, or the names of its segments.
Entries = dict[str, list[int | str]]


def split_regions(entries: Entries, text: str) -> tuple[Entries, Regions]:
    """Return the classes, which share no value, and the regions that they make up.

    Args:
        entries: Those of a `classes` cell, without `background` and `ignore`.
        text: The cell, for messages.

    Example:
        >>> split_regions({"whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]}, "")[0]
        {'whole_only': [1], 'core_only': [2], 'enhancing': [3]}
        >>> split_regions({"a": [1], "b": [2], "both": ["a", "b"]}, "")
        ({'a': [1], 'b': [2]}, {'both': ('a', 'b')})
    """
    entries = {name: _by_value(name, entries) for name in entries}
    sets = {name: set(members) for name, members in entries.items()}
    for name, members in entries.items():
        twin = next(other for other in sets if sets[other] == sets[name])
        if twin != name or len(members) > len(sets[name]):
            raise ManifestError(
                f"the classes {text!r} name the value {max(members, key=members.count)} twice. "
                "Give each value one class."
            )
    classes: Entries = {}
    for name, members in entries.items():
        for member in members:
            holders = [other for other in sets if member in sets[other]]
            smallest = [a for a in holders if not any(sets[b] < sets[a] for b in holders)]
            if name == smallest[0]:
                is_whole = all(sets[name] <= sets[b] for b in sets if sets[name] & sets[b])
                part = name if is_whole else _part_name(smallest)
                if part != name and part in entries:
                    raise ManifestError(
                        f"the classes {text!r} have overlapping regions, one part of which needs "
                        f"the name {part!r}. Rename the entry of that name."
                    )
                classes.setdefault(part, []).append(member)
    regions = {
        name: tuple(part for part, members in classes.items() if members[0] in sets[name])
        for name in entries
        if name not in classes
    }
    return classes, regions


def _by_value(name: str, entries: Entries) -> list[int | str]:
    """Return an entry's members. A sum of numbered classes, `a+b`, stands for their values."""
    parts = [entries.get(str(member), ()) for member in entries[name] if isinstance(member, str)]
    is_sum = len(parts) == len(entries[name]) > 1 and all(
        part and all(isinstance(value, int) for value in part) for part in parts
    )
    return list(dict.fromkeys(v for part in parts for v in part)) if is_sum else entries[name]


def _part_name(regions: Sequence[str]) -> str:
    return "_and_".join(regions) if regions[1:] else f"{regions[0]}_only"


def is_unnamed_part(name: str, regions: Mapping[str, Sequence[str]]) -> bool:
    """Return whether a class is only a part of regions that its user gave no name to."""
    holders = {region: set(parts) for region, parts in regions.items() if name in parts}
    smallest = [a for a, parts in holders.items() if not any(b < parts for b in holders.values())]
    return bool(smallest) and name == _part_name(smallest)


def regions_within(regions: Mapping[str, Sequence[str]], classes: Iterable[str]) -> Regions:
    """Return the regions whose classes are all among the given ones."""
    known = set(classes)
    return {name: tuple(parts) for name, parts in regions.items() if set(parts) <= known}
