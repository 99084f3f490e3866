"""`measures.csv`: a row for each scan in a folder of masks."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from medisent.apps.cardiac.checks import pair_flags
from medisent.apps.cardiac.coverage import CUT_STACK, cut_flags
from medisent.apps.cardiac.heart import NUMBERS, Measured, numbers_of
from medisent.errors import ManifestError, OutputError
from medisent.io.atomic import locked
from medisent.io.tables import column_names, inert, read_lines, write_csv

FILE = "measures.csv"
COLUMNS = (
    "case", "subject", "series", "model", "corrected", *NUMBERS, "flags", "slices_to_check",
    "phases_set", "papillary", "series_notes",
)  # fmt: skip


def phase_pairs(scans: Sequence[Measured]) -> list[tuple[Measured, Measured]]:
    """Return ED and ES of each subject and modality that has one single frame of either."""
    groups: dict[object, list[Measured]] = defaultdict(list)
    for scan in scans:
        if scan.row.phase in ("ED", "ES") and scan.frames == 1:
            groups[scan.row.person, scan.row.domain, scan.row.modality].append(scan)
    ordered = (sorted(group, key=lambda scan: scan.row.phase) for group in groups.values())
    return [(pair[0], pair[1]) for pair in ordered if [s.row.phase for s in pair] == ["ED", "ES"]]


def with_pair_flags(scans: Sequence[Measured]) -> list[Measured]:
    """Give an ED and its ES the flags that they earn together. Both also show their ends better."""
    flags = {}
    for ed, es in phase_pairs(scans):
        shared, is_judged = pair_flags(ed.curves, es.curves), bool(ed.ends and es.ends)
        shared += cut_flags([ed.ends or {}, es.ends or {}])
        for scan in (ed, es):
            alone = [flag for flag in scan.flags if not (is_judged and flag.startswith(CUT_STACK))]
            flags[scan.row.case] = *alone, *shared
    return [scan._replace(flags=flags.get(scan.row.case, scan.flags)) for scan in scans]


def earlier_table(path: Path, *, overwrite: bool) -> tuple[list[list[str]], int]:
    """Return the lines that other batches and the user left, and the index of the header."""
    if path.exists():
        try:
            return read_lines(path, required=("case",))
        except ManifestError as error:
            if not overwrite:
                raise OutputError(
                    f"{path} exists, but is no table with a column `case`. Move it away, choose "
                    "another output folder, or add --overwrite."
                ) from error
    return [list(COLUMNS)], 0


def write_measures(path: Path, scans: Sequence[Measured]) -> None:
    """Add the scans' rows to the file, or renew them. Other rows and columns stay as they are."""
    with locked(path):
        _update(path, _rows(scans))


def _rows(scans: Sequence[Measured]) -> dict[str, dict[str, Any]]:
    """Return each case's cells: all of `COLUMNS`, and then its attributes."""
    pairs = {scan.row.case: pair for pair in phase_pairs(scans) for scan in pair}
    rows = {}
    for scan in scans:
        numbers = {
            name: round(n, 3) for name, n in numbers_of(scan, pairs.get(scan.row.case)).items()
        }
        texts = {name: text for name, text in scan.columns.items() if name not in NUMBERS}
        ours = {"case": inert(scan.row.case), "flags": " | ".join(scan.flags), **numbers}
        ours["slices_to_check"] = " ".join(map(str, scan.doubtful_slices))
        rows[ours["case"]] = dict.fromkeys(COLUMNS, "") | texts | ours
    return rows


def _update(path: Path, new_rows: dict[str, dict[str, Any]]) -> None:
    lines, header_index = earlier_table(path, overwrite=True)
    width = max(map(len, lines[header_index:]))
    header = lines[header_index] + [""] * (width - len(lines[header_index]))
    names = dict.fromkeys([*COLUMNS, *(name for cells in new_rows.values() for name in cells)])
    header += [name for name in names if name not in column_names(header)]
    places = {name: column_names(header).index(name) for name in names}
    rows: list[list[Any]] = [
        line + [""] * (len(header) - len(line)) for line in lines[header_index + 1 :] if any(line)
    ]
    listed = {row[places["case"]] for row in rows}
    for case in new_rows:
        if case not in listed:
            rows.append([case if place == places["case"] else "" for place in range(len(header))])
    for row in rows:
        for name in NUMBERS:  # a spreadsheet may have saved them with decimal commas
            row[places[name]] = row[places[name]].replace(",", ".")
        for name, cell in new_rows.get(row[places["case"]], {}).items():
            row[places[name]] = cell
    table: list[list[Any]] = [*lines[:header_index], header, *rows]
    write_csv(path, table[0], (map(_as_written, row) for row in table[1:]))


def _as_written(cell: Any) -> Any:
    """A negative number that was read back as text would be taken for a formula."""
    try:
        return float(cell) if isinstance(cell, str) and cell.startswith("-") else cell
    except ValueError:
        return cell
