"""Names for outputs, such that no two inputs share one."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path


def unique_names(wanted: Sequence[tuple[str, Path]], *, taken: Iterable[str] = ()) -> list[str]:
    """Return each wanted name, with folders of its path in front where it would clash.

    Letter case does not tell names apart, since it does not on every disk.

    Example:
        >>> unique_names([("t1", Path("a/t1.nii")), ("T1", Path("b/T1.nii")), ("x", Path("x"))])
        ['a_t1', 'b_T1', 'x']
    """
    names, reserved = [name for name, _ in wanted], {name.casefold() for name in taken}
    folders = [Path(os.path.abspath(path)).parent.parts[1:] for _, path in wanted]
    clashes: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        clashes.setdefault(name.casefold(), []).append(index)
    for indices in clashes.values():
        if len(distinct := {folders[index] for index in indices}) > 1:
            depth = 1
            while len({parts[-depth:] for parts in distinct}) < len(distinct):
                depth += 1
            for index in indices:
                names[index] = "_".join([*folders[index][-depth:], names[index]])[-200:]
    used, counts = reserved | {name.casefold() for name in names}, Counter[str](reserved)
    for index, name in enumerate(names):
        counts[name.casefold()] += 1
        if (number := counts[name.casefold()]) > 1:
            while f"{name}_{number}".casefold() in used:
                number += 1
            names[index] = f"{name}_{number}"
            used.add(names[index].casefold())
    return names
