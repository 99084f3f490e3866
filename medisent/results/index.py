"""`index.html`: all cases of a results folder, with those most in need of review first."""

from collections import Counter
from collections.abc import Collection, Sequence

from medisent.io.names import without_folders
from medisent.reports.page import Cell, fill
from medisent.results.record import Attempt, Record

INDEX = "index.html"
#: These keep the page under 5 MB and 1280 pixels: its rows, notices, pictures and measures.
MOST_ROWS, MOST_NOTICES, MOST_THUMBNAILS, MOST_FIGURES = 4000, 200, 1000, 6


def index_page(records: Collection[Record], failed: Sequence[Attempt]) -> str:
    """Return the text of the page."""
    problems = [(scan.name, scan.cause) for scan in failed]
    problems += [(r.name, r.measured.problem) for r in records if r.measured.problem]
    measured = sorted((record for record in records if not record.measured.problem), key=_urgency)
    headline = {
        "cases": len(measured),
        "flagged": sum(bool(record.measured.flags) for record in measured),
        "corrected": sum(record.measured.is_corrected for record in measured),
        "failed": len(problems),
    }
    notices = [f"{name} failed: {without_folders(cause)[:1000]}" for name, cause in problems]
    if len(notices) > MOST_NOTICES:
        notices[MOST_NOTICES:] = [f"{len(notices) - MOST_NOTICES} more failures are in records/."]
    if len(measured) > MOST_ROWS:
        notices.append(f"The first {MOST_ROWS:,} cases are listed here. volumes.csv has all.")
    counts = Counter(title for record in measured for title in record.measured.figures)
    titles = [title for title, _ in counts.most_common(MOST_FIGURES)]
    rows = [
        _row(r, titles, is_drawn=n < MOST_THUMBNAILS) for n, r in enumerate(measured[:MOST_ROWS])
    ]
    caveat = " (not calibrated)" * any(record.measured.is_uncalibrated for record in measured)
    header = ["", "Case", "Flags", f"Expected Dice{caveat}", "Corrected", *titles]
    values = {"headline": headline, "notices": notices, "header": header, "rows": rows}
    return fill(INDEX, __package__, title="Results", **values)


def flag_kinds(flags: Sequence[str]) -> list[str]:
    """Return the words that start each flag, such as `Low expected Dice`."""
    return list(dict.fromkeys(flag.partition(":")[0].partition(". ")[0] for flag in flags))


def _urgency(record: Record) -> tuple[object, ...]:
    found = record.measured
    return not found.flags, found.is_corrected, found.expected_dice or 0, record.name


def _row(record: Record, titles: Sequence[str], *, is_drawn: bool) -> list[Cell]:
    found = record.measured
    numbers = (found.figures.get(title) for title in titles)
    return [
        Cell(picture=found.thumbnail * is_drawn),
        Cell(record.name, link=record.page_file * (record.page_file in record.files)),
        Cell(", ".join(flag_kinds(found.flags)), len(found.flags)),
        Cell.number(found.expected_dice, 2),
        Cell("yes" if found.is_corrected else "no"),
        *(Cell.number(number, 1 if (number or 0) >= 1 else 3) for number in numbers),
    ]
