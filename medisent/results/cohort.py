"""How every command on a results folder starts and ends."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from medisent.inference.batch import Failures, noting_failure
from medisent.io.atomic import write_text
from medisent.progress import track
from medisent.reports.page import is_page
from medisent.results import migration
from medisent.results.analysis import Analysis, Relation, analysis_of
from medisent.results.case import state_of
from medisent.results.folder import ResultsFolder
from medisent.results.index import INDEX, flag_kinds, index_page
from medisent.results.layouts import Layout
from medisent.results.record import Record, digest
from medisent.results.refresh import refresh_case
from medisent.results.sheet import read_sheet
from medisent.results.tables import take_user_cells, write_table

logger = logging.getLogger(__name__)

#: With more flagged cases than this, the log counts the flags and leaves them to the index.
FLAGGED_IN_FULL = 3


def open_for_writing(path: Path, *analyses: Analysis) -> ResultsFolder:
    """Open a folder, refuse tables that are something else, and save any converted records."""
    results = ResultsFolder(path)
    for layout in layouts_of(results, analyses):
        read_sheet(path / layout.file)
    if results.migrated:
        with results.exclusive():
            for record in results.migrated:
                results.save(record)
            migration.remove_replaced_pages(path)
    return results


def layouts_of(results: ResultsFolder, further: Iterable[Analysis] = ()) -> list[Layout]:
    """Return the tables that a folder's cases have rows in."""
    apps = {
        app for record in results.records.values() for app in (record.app, *record.earlier_apps)
    }
    analyses = [*map(analysis_of, sorted(apps)), *further]
    return list(dict.fromkeys(layout for analysis in analyses for layout in analysis.LAYOUTS))


def conclude(results: ResultsFolder, asked: Sequence[str], *, report: bool) -> Failures:
    """Measure every case whose files have changed, and rebuild the tables and the index.

    Args:
        results: The folder.
        asked: The names of the cases that the command was given, in their order.
        report: Whether to write pages. An index that is there is kept up to date in any case.

    Returns:
        What went wrong for those of the asked cases that have no numbers, or lack a file.
    """
    failures: Failures = {}
    for record, relation, state in track(list(_outdated(results, asked, report)), "Measuring"):
        with noting_failure(record.name, failures):
            refresh_case(results, record, report=report, relation=relation, relation_state=state)
        if record.measured.is_corrected:
            logger.info("%s has been corrected, and the corrected mask is measured.", record.name)
    with results.exclusive():
        results.reload()
        _write_tables(results, list(dict.fromkeys([*asked, *results.records])))
        _write_index(results, report=report)
    failures |= {n: r.measured.problem for n, r in results.records.items() if r.measured.problem}
    for name in failures.keys() - set(asked):
        logger.warning("%s: %s", name, failures[name])
    _log_flags(results, [results.records[name] for name in dict.fromkeys(asked)])
    return {name: failures[name] for name in asked if name in failures}


def _outdated(
    results: ResultsFolder, asked: Sequence[str], report: bool
) -> Iterator[tuple[Record, Relation, str]]:
    """Yield the cases to measure again, each with its partner case and a hash of that partner."""
    relations, wants_page = dict[str, Relation](), set(asked if report else ())
    # Another program's mask may have been moved since. Its last numbers then stay.
    records = [
        record
        for record in results.records.values()
        if record.mask is None or (results.path.resolve() / record.mask).is_file()
    ]
    states = {record.name: state_of(results, record) for record in records}
    for app in {record.app for record in records}:
        relations |= analysis_of(app).relations([r for r in records if r.app == app])
    for record in records:
        partner, flag = relation = relations.get(record.name, Relation())
        state = digest(partner and states[partner.name], flag) if any(relation) else ""
        lacks_page = record.name in wants_page and not results.files(record).has(record.page_file)
        is_changed = (record.measured.state, record.measured.relation) != (
            states[record.name],
            state,
        )
        if is_changed or (lacks_page and not record.measured.problem):
            yield record, relation, state


def _write_tables(results: ResultsFolder, order: Sequence[str]) -> None:
    """Write the folder's tables from the records.

    The user's cells are saved in the records before any table is replaced.
    """
    records = results.records
    sheets = {layout: read_sheet(results.path / layout.file) for layout in layouts_of(results)}
    for layout, sheet in sheets.items():
        for record in take_user_cells(sheet, layout, records):
            results.save(record)
    for layout, sheet in sheets.items():
        write_table(results.path / layout.file, sheet, layout, records, order)
    for record in records.values():
        if record.listed_attributes != record.attributes:
            record.listed_attributes = record.attributes
            results.save(record)


def _write_index(results: ResultsFolder, *, report: bool) -> None:
    if is_page(path := results.path / INDEX) or (report and not path.exists()):
        write_text(path, index_page(results.records.values(), list(results.failures().values())))
    elif report:
        logger.warning(
            "%s was not written by medisent, so it is kept and the cases have no index. Move "
            "that file away.",
            path,
        )


def _log_flags(results: ResultsFolder, records: Sequence[Record]) -> None:
    if not records:
        return
    flagged = [record for record in records if record.measured.flags]
    if len(flagged) <= FLAGGED_IN_FULL:
        for record in flagged:
            for flag in record.measured.flags:
                logger.warning("%s: %s", record.name, flag)
    kinds = Counter(kind for record in flagged for kind in flag_kinds(record.measured.flags))
    counts = ", ".join(f"{kind} ({count})" for kind, count in kinds.most_common())
    tables = " and ".join(str(results.path / layout.file) for layout in layouts_of(results))
    logger.info("Flagged %d of %d%s.", len(flagged), len(records), counts and f": {counts}")
    logger.info("Measures and flags: %s", tables)
    if is_page(results.path / INDEX):
        logger.info("To review the masks, open %s", results.path / INDEX)
