"""A results folder's tables: taking the user's cells into the records, and writing them anew.

The user's order of rows and columns stays, and so do rows that belong to no case.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from medisent.io.tables import write_csv
from medisent.results.layouts import CASE_ID, Layout
from medisent.results.record import Cells, Record
from medisent.results.sheet import REPEAT, CaseFinder, Sheet, column_id, is_respelt

logger = logging.getLogger(__name__)

#: In `case_id`: the row is from a mask that is gone, and must not pass to a newcomer of its name.
NO_CASE = "none"
#: Stands before a manifest's heading that is also one of medisent's.
FROM_MANIFEST = "manifest_"


def take_user_cells(
    sheet: Sheet, layout: Layout, records: Mapping[str, Record], ours: Collection[str] = ()
) -> list[Record]:
    """Store the cells that a person typed in each case's record. Return the changed records.

    Args:
        sheet: The table as it is on disk.
        layout: What medisent writes into it.
        records: By their names.
        ours: The columns that medisent wrote, if an earlier release had fewer than the layout.
    """
    theirs = [c for c in sheet.headings if c not in (ours or layout.columns) or c == "subject"]
    headings = {column: _typed_heading(column, sheet, layout) for column in theirs}
    typed: dict[str, dict[str, list[dict[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for row, record in zip(sheet.rows, _owners(sheet, records), strict=True):
        if record:
            typed[record.name][_row_key(row, layout)].append(row)
    changed, shown = [], set(map(column_id, headings.values()))
    for name, of_case in typed.items():
        record = records[name]
        listed = _by_id(_attributes(record.listed_attributes, layout))
        before = record.user_cells.get(layout.file, {})
        after = dict(before)
        for key, rows in of_case.items():
            cells = {}
            for column, heading in headings.items():
                texts = [text for row in rows if (text := row.get(column))]
                if edits := [t for t in texts if not is_respelt(t, listed.get(column, ""))]:
                    cells[heading] = " | ".join(dict.fromkeys(edits))
            # A column that the file lacks comes back, unless its text has only moved to another.
            absent = {h: t for h, t in before.get(key, {}).items() if column_id(h) not in shown}
            renamed = {text for h, text in cells.items() if h not in before.get(key, {})}
            after[key] = {h: text for h, text in absent.items() if text not in renamed} | cells
            _keep_erased(record, key, before.get(key, {}), after[key])
        if (after := {key: cells for key, cells in after.items() if cells}) != before:
            record.user_cells = record.user_cells | {layout.file: after}
            changed.append(record)
    return changed


def _keep_erased(record: Record, row: str, before: dict[str, str], after: dict[str, str]) -> None:
    """Keep the text of an emptied cell, since an older table may have been saved over it."""
    for heading, text in before.items():
        if column_id(heading) not in _by_id(after) and text not in after.values():
            record.erased_cells = [*record.erased_cells, (row.replace(REPEAT, " "), heading, text)]
            logger.warning(
                "%s: the cell under %r is now empty. Its text, %r, is kept in records/%s.json.",
                record.name, heading, text, record.name,
            )  # fmt: skip


def write_table(
    path: Path, sheet: Sheet, layout: Layout, records: Mapping[str, Record], order: Sequence[str]
) -> None:
    """Write a table from the records, laid out as `sheet` is. New rows follow in `order`."""
    headings = sheet.headings | {c: c for c in layout.columns if c not in sheet.headings}
    waiting = {name: dict(_rows(records[name], layout, headings)) for name in order}
    rows: list[Mapping[str, object]] = []
    for row, record in zip(sheet.rows, _owners(sheet, records), strict=True):
        if record is None:
            rows += _without_case(row, layout)
        elif renewed := waiting[record.name].pop(_row_key(row, layout), None):
            rows.append(renewed)
    rows += [row for of_case in waiting.values() for row in of_case.values()]
    if rows or path.exists():
        lines = [*sheet.above, list(headings.values())]
        lines += ([row.get(column) for column in headings] for row in rows)  # type: ignore[misc]
        write_csv(path, lines[0], lines[1:])


def typed_attributes(record: Record) -> dict[str, str]:
    """Return a case's attributes, with the cells that a person typed in any of its rows."""
    cells = {column_id(heading): (heading, text) for heading, text in record.attributes.items()}
    for rows in record.user_cells.values():
        for row in reversed(rows.values()):
            cells |= {column_id(h): (h, text) for h, text in row.items() if REPEAT not in h}
    return dict(cells.values())


def _typed_heading(column: str, sheet: Sheet, layout: Layout) -> str:
    """Return the heading of a user's column, renamed if medisent now has a column of that name."""
    heading = sheet.headings[column] + "".join(column.partition(REPEAT)[1:])
    return f"my_{heading}" if column in layout.columns and column != "subject" else heading


def _owners(sheet: Sheet, records: Mapping[str, Record]) -> Iterator[Record | None]:
    by_id, finder = {record.case_id: record for record in records.values()}, CaseFinder(records)
    for row in sheet.rows:
        if row.get(CASE_ID):
            yield by_id.get(row[CASE_ID])
        else:
            record = records.get(finder.find(row.get("case", "")) or "")
            is_added = record and row.get("class") and not row.get("model")
            yield (
                None
                if is_added and record and row["class"] not in (*record.classes, *record.regions)
                else record
            )


def _row_key(row: Mapping[str, object], layout: Layout) -> str:
    """Return the key that identifies a table row within its case.

    Pandas saves the frame 3 as `3.0`, if other rows have no frame.
    """
    cells = ("" if (cell := row.get(key)) is None else str(cell) for key in layout.keys)
    return REPEAT.join(cell.removesuffix(".0").removesuffix(",0") for cell in cells)


def _attributes(attributes: Mapping[str, str], layout: Layout) -> dict[str, str]:
    return {
        FROM_MANIFEST * (column_id(h) in layout.columns and h != "subject") + h: text
        for h, text in attributes.items()
    }


def _by_id(cells: Mapping[str, str]) -> dict[str, str]:
    return {column_id(heading): text for heading, text in cells.items()}


def _rows(
    record: Record, layout: Layout, headings: dict[str, str]
) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield a case's rows by their keys, and add the columns that they need to `headings`.

    A row that is no longer measured stays, with no numbers, while it has a user's cells.
    """
    typed = record.user_cells.get(layout.file, {})
    measured = {_row_key(row, layout): row for row in record.measured.rows.get(layout.file, ())}
    attributes = _attributes(record.attributes, layout)
    for heading in (*attributes, *(heading for row in typed.values() for heading in row)):
        headings.setdefault(column_id(heading), heading.partition(REPEAT)[0])
    common = _by_id(attributes) | {"case": record.name, CASE_ID: record.case_id}
    for key in measured | typed:
        keys: Cells = dict(zip(layout.keys, key.split(REPEAT), strict=False))
        numbers = {c: cell for c, cell in measured.get(key, {}).items() if c in layout.columns}
        yield key, {**keys, **numbers, **common, **_by_id(typed.get(key, {}))}


def _without_case(row: dict[str, str], layout: Layout) -> list[dict[str, str]]:
    """Return a row of the user's own as it is, and of a case that was dropped the user's cells."""
    if row.get(CASE_ID, "") in ("", NO_CASE):
        return [row | {CASE_ID: NO_CASE} if row.get("model") else row]
    cells = {column: text for column, text in row.items() if column not in layout.columns}
    names = {column: row.get(column, "") for column in ("case", "subject", *layout.keys, CASE_ID)}
    return [cells | names] * any(cells.values())
