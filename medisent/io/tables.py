"""Tables as people save them, and as spreadsheets open them safely."""

import csv
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import chardet

from medisent import limits
from medisent.errors import ManifestError, suggest
from medisent.io.atomic import write_text

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

Lines = Iterable[list[str]]

#: How far down a file the header may stand.
HEADER_WITHIN = 50
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
#: What Excel and Notepad write, by the language of Windows.
CODE_PAGES = (*(f"cp{n}" for n in range(1250, 1257)), "cp932", "cp949", "big5", "gb18030")
#: What a spreadsheet would run: these signs first, unless all that follows is a number.
FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.,]*(?:[eE][+-]?\d+)? ?%?\Z)")


class Table(NamedTuple):
    """A table as text.

    Attributes:
        columns: The column names, in lower case.
        rows: Each row's cells, by its number as a spreadsheet shows it.
        headings: The column names as they were typed, by their lower-case forms.
    """

    columns: list[str]
    rows: dict[int, dict[str, str]]
    headings: Mapping[str, str] = {}


def read_table(path: Path, *, required: Collection[str]) -> Table:
    """Read a CSV or XLSX file as text. Its header is the first row with the required columns."""
    lines, header = read_lines(path, required=required)
    return _table(lines[header], enumerate(lines[header + 1 :], header + 2), path)


def table_of(frame: Any, name: Path) -> Table:
    """Return a pandas data frame's cells as text. A named index counts as a column."""
    frame = frame.reset_index() if any(frame.index.names) else frame
    cells = frame.convert_dtypes().astype("string").fillna("").to_numpy().tolist()
    lines = ([cell.strip() for cell in line] for line in cells)
    return _table(list(map(str, frame.columns)), enumerate(lines), name)


def column_names(header: Iterable[str]) -> list[str]:
    """Return a header's cells in lower case, with single spaces."""
    return [" ".join(cell.lower().split()) for cell in header]


def read_lines(path: Path, *, required: Collection[str]) -> tuple[list[list[str]], int]:
    """Return the cells of every line of a table, and the index of its header."""
    content = read_small_file(path)
    nearest: list[str] = []
    try:
        for lines in _sheets(content) if content[:2] == b"PK" else _dialects(content, path):
            rest, top = ([cell.strip() for cell in line] for line in lines), []
            for cells in rest:
                top.append(cells)
                columns = column_names(cells)
                if set(required) <= set(columns):
                    return [*top, *rest], len(top) - 1
                nearest = max(nearest, columns, key=lambda row: _likeness(row, required))
                if len(top) > HEADER_WITHIN:
                    break
    except (csv.Error, zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ManifestError(
            f"{path}: not a readable table ({error}). Save it again as CSV or XLSX."
        ) from error
    if not any(nearest):
        raise ManifestError(f"{path} is empty. It needs the columns {', '.join(required)}.")
    missing = next(name for name in required if name not in nearest)
    raise ManifestError(
        f"{path}: no column is called {missing!r}. The header must name "
        f"{' and '.join(map(repr, required))}: add or rename a column."
        + "".join(
            f" For {name!r}: {hint}"
            for name in nearest
            if name not in required and (hint := suggest(name, [missing])).startswith("Did")
        )
    )


def read_small_file(path: Path) -> bytes:
    """Return the content of a table or list, within the limit on its size."""
    try:
        if path.stat().st_size > limits.MAX_TABLE_BYTES:
            raise ManifestError(
                f"{path}: too large for a table, over the limit of "
                f"{limits.MAX_TABLE_BYTES // 10**6} MB. Check the path, or split the table."
            )
        return path.read_bytes()
    except OSError as error:
        raise ManifestError(
            f"{path}: cannot open it ({error.strerror}). Check the path."
        ) from error


def decode(content: bytes, path: Path) -> str:
    """Turn bytes into text. A code page can only be guessed, so the log names it."""
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=UNICODE + CODE_PAGES
    )
    if (encoding := found["encoding"]) is None:
        raise ManifestError(
            f"{path}: not a text file. Save it as UTF-8 text (a table: CSV or XLSX)."
        )
    if encoding.lower() not in UNICODE:
        logger.warning(
            "%s is not UTF-8, and was read as %s. If a name looks wrong, save it as UTF-8.",
            path, encoding,
        )  # fmt: skip
    return content.decode(encoding, "replace")


def _likeness(row: list[str], required: Collection[str]) -> tuple[int, int]:
    return len(set(row) & set(required)), sum(map(bool, row))


def _dialects(content: bytes, path: Path) -> Iterator[Lines]:
    text = decode(content, path)
    for delimiter in ",;\t|":
        yield csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )


def _sheets(content: bytes) -> Iterator[Lines]:
    import openpyxl

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
        book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    for sheet in book.worksheets:
        # A merged cell stands for each of its rows, but only the first holds its value.
        merged = {
            (row, area.min_col): area.start_cell
            for area in sheet.merged_cells.ranges
            for row in range(area.min_row, area.max_row + 1)
        }
        yield (
            [_shown(merged.get((cell.row, cell.column), cell)) for cell in row]
            for row in sheet.iter_rows()
        )


def _shown(cell: Any) -> str:
    """Return a cell as the spreadsheet shows it: the number 7 in the format 000 is `007`."""
    value = cell.value
    if type(value) in (int, float) and value == int(value):
        zeros = cell.number_format if re.fullmatch("0+", cell.number_format or "") else ""
        return str(int(value)).zfill(len(zeros))
    return "" if value is None else str(value)


def _holds_rows(cell: str, width: int) -> bool:
    """A note may run over several lines, but they do not look like rows of the table."""
    return any(line.count(d) >= max(width - 1, 1) for line in cell.split("\n")[1:] for d in ",;\t")


def _table(header: list[str], lines: Iterator[tuple[int, list[str]]], path: Path) -> Table:
    columns = column_names(header)
    named = [name for name in columns if name]
    if twice := {name for name in named if named.count(name) > 1}:
        raise ManifestError(f"{path}: two columns are called {min(twice)!r}. Rename or remove one.")
    rows = {}
    for number, cells in lines:
        if not any(cells) or [cell.lower() for cell in cells] == columns:
            continue
        if any(cells[len(columns) :]):
            raise ManifestError(
                f"{path}, row {number}: {len(cells)} cells under {len(columns)} columns. "
                "Put quotes around any cell that contains the separator."
            )
        if any(_holds_rows(cell, len(named)) for cell in cells):
            raise ManifestError(
                f"{path}, row {number}: a quote is not closed, and swallows the rows below. "
                "Close or remove it."
            )
        padded = [*cells, *[""] * len(columns)]
        rows[number] = {
            name: without_quote(cell) for name, cell in zip(columns, padded, strict=False) if name
        }
        if len(rows) > limits.MAX_ROWS:
            raise ManifestError(
                f"{path}: too many rows, over the limit of {limits.MAX_ROWS:,}. Split the table."
            )
    return Table(named, rows, dict(zip(columns, header, strict=True)))


def inert(cell: Any) -> Any:
    """Put a quote before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def without_quote(cell: str) -> str:
    """Undo `inert`. A quote before a negative number goes too."""
    return cell[1:] if re.match(r"'[=+\-@\t\r]", cell) else cell


def write_csv(path: Path, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a CSV file, with every cell `inert`."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (columns, *rows):
        writer.writerow(map(inert, row))
    write_text(path, text.getvalue())


def write_table(path: Path, table: "pd.DataFrame") -> None:
    """Write a data frame as a CSV file, with text kept as text."""
    write_csv(path, table.columns, table.itertuples(index=False))
