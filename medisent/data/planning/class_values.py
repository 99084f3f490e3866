"""Each class's value in a run's masks, which is its value in the user's labels where possible."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

import numpy as np

from medisent.data.manifests.classes import class_names
from medisent.data.manifests.manifest import Row
from medisent.data.manifests.segment_names import named_segments
from medisent.data.planning.choices import Choice
from medisent.errors import SettingsError, suggest
from medisent.limits import MAX_CLASS_VALUE


def choose_values(rows: Sequence[Row], classes: Sequence[str], given: Mapping[str, int]) -> Choice:
    """Keep the value of each class that has one in all labels, and number the other classes.

    Args:
        rows: The labelled rows.
        classes: Those to learn.
        given: The values that the user has set, which come first.
    """
    for name in given:
        if name not in classes:
            raise SettingsError(f"data.class_values names {name!r}. {suggest(name, classes)}")
    found: dict[str, dict[int | None, None]] = defaultdict(dict)
    for row in rows:
        for name, value in _values_in_file(row):
            found[name][value if value and value <= MAX_CLASS_VALUE else None] = None
    values, changed = dict(given), []
    for name in sorted(classes, key=lambda name: len(found[name]) > 1):
        if name not in values:
            free = [value for value in found[name] if value and value not in values.values()]
            values |= {name: free[0]} if free else {}
            changed += [name] * (not free or len(found[name]) > 1)
    unused = (value for value in count(1) if all(value not in each for each in found.values()))
    unused = (value for value in unused if value not in values.values())
    numbered = {name: values.get(name) or next(unused) for name in classes}
    if not changed:
        return Choice(numbered, "as in the labels")
    why = f"no single, distinct value up to {MAX_CLASS_VALUE:,} in the labels"
    return Choice(numbered, f"{', '.join(changed)}: {why}")


def _values_in_file(row: Row) -> Iterator[tuple[str, int | None]]:
    """Yield each class with each of its values. A format without values, as RTSTRUCT, has None."""
    names = class_names(row.classes)
    if row.naming.is_numbered or row.label is None:
        yield from ((name, value) for name in names for value in row.classes[name])
        return
    for segment in named_segments(row.label):
        value = row.naming.values.get(segment.key)
        yield from ((name, segment.number) for name in names if value in row.classes[name])


def renumbered(mask: np.ndarray, old: Sequence[int], new: Sequence[int]) -> np.ndarray:
    """Return a mask with `new[i]` in place of `old[i]`, in the smallest type that holds them.

    Example:
        >>> renumbered(np.array([0, 1, 2, 1]), [1, 2], [500, 3])
        array([  0, 500,   3, 500], dtype=uint16)
    """
    dtype = np.min_scalar_type(max(new, default=0))
    if list(old) == list(new):
        return mask.astype(dtype, copy=False)
    result, marked, order = np.zeros_like(mask, dtype), mask > 0, np.argsort(old)
    result[marked] = np.take(new, order)[np.searchsorted(np.take(old, order), mask[marked])]
    return result
