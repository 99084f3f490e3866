"""`measures.csv`: a row for each scan in a folder of masks."""

import csv
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from medisent.cardiac.checks import CHECKS, pair_flags
from medisent.cardiac.measures import (
    CHAMBERS,
    Curves,
    Measures,
    find_phases,
    measure_pair,
    measures_at,
)
from medisent.data.manifest import Row
from medisent.errors import OutputError
from medisent.io.tables import inert, write_csv

FILE = "measures.csv"
VOLUMES = tuple(f"{name}_ml" for name in CHAMBERS)
COLUMNS = ("case", "frames", *Measures._fields, *VOLUMES, *CHECKS, "flag_count", "flags")


class Measured(NamedTuple):
    """What is kept of one mask."""

    row: Row
    curves: Curves
    flags: Sequence[str] = ()
    checks: dict[str, float] | None = None

    @property
    def frames(self) -> int:
        """The length of its curves."""
        return max(map(len, self.curves.values()))


def phase_pairs(scans: Sequence[Measured]) -> list[tuple[Measured, Measured]]:
    """Return ED and ES of each subject and modality that has one single frame of either."""
    groups: dict[object, list[Measured]] = defaultdict(list)
    for scan in scans:
        if scan.row.phase in ("ED", "ES") and scan.frames == 1:
            groups[scan.row.person, scan.row.domain, scan.row.modality].append(scan)
    ordered = (sorted(group, key=lambda own: own.row.phase) for group in groups.values())
    return [(own[0], own[1]) for own in ordered if [s.row.phase for s in own] == ["ED", "ES"]]


def with_pair_flags(scans: Sequence[Measured]) -> list[Measured]:
    """Add to both of an ED and ES the flags that they earn together."""
    more = {
        own.row.case: pair_flags(ed.curves, es.curves)
        for ed, es in phase_pairs(scans)
        for own in (ed, es)
    }
    return [own._replace(flags=(*own.flags, *more.get(own.row.case, ()))) for own in scans]


def earlier_rows(path: Path, *, overwrite: bool) -> list[list[str]]:
    """Return the rows that other batches left, and refuse a file that is not as they left it."""
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            header, *rows = filter(None, csv.reader(stream))
    except (csv.Error, ValueError):
        header, rows = [], []
    if header == list(COLUMNS):
        return rows
    if not overwrite:
        raise OutputError(
            f"{path} exists, but has other columns than medisent writes. Move it away, choose "
            "another output folder, or add --overwrite."
        )
    return []


def write_measures(path: Path, scans: Sequence[Measured]) -> None:
    """Add the scans' rows to the file, in place of any that they have in it."""
    paired = {
        own.row.case: measure_pair(*(own.curves for own in pair))
        for pair in phase_pairs(scans)
        for own in pair
    }
    rows: dict[str, list[Any]] = {row[0]: row for row in earlier_rows(path, overwrite=True)}
    for scan in scans:
        measures = paired.get(scan.row.case) or measures_at(scan.curves, find_phases(scan.curves))
        single = scan.curves if scan.frames == 1 else {}
        numbers = [
            *measures,
            *(single[name][0] if name in single else None for name in CHAMBERS),
            *map((scan.checks or {}).get, CHECKS),
        ]
        cells = ["" if n is None or math.isnan(n) else round(n, 3) for n in numbers]
        case, flags = inert(scan.row.case), " | ".join(scan.flags)
        rows[case] = [case, scan.frames, *cells, len(scan.flags), flags]
    write_csv(path, COLUMNS, ([row[0], *map(_as_written, row[1:])] for row in rows.values()))


def _as_written(cell: Any) -> Any:
    """A negative number that was read back as text would be taken for a formula."""
    try:
        return float(cell) if isinstance(cell, str) and cell.startswith("-") else cell
    except ValueError:
        return cell
