"""Bringing one case's numbers, page and exports up to date with its mask."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from medisent.errors import MedisentError
from medisent.io.atomic import write_text
from medisent.io.volume import Volume
from medisent.results import exports
from medisent.results.analysis import Analysis, Findings, Relation, analysis_of
from medisent.results.case import Case, load_case, state_of
from medisent.results.files import CaseFiles
from medisent.results.folder import ResultsFolder
from medisent.results.index import flag_kinds
from medisent.results.layouts import CALIBRATED, EXPECTED_DICE, REMOVED_ML, VOLUMES
from medisent.results.record import AS_MEASURED, Cells, Measurement, Record, digest
from medisent.results.volumes import sparse_flags, volume_rows, voxel_counts

logger = logging.getLogger(__name__)


def refresh_case(
    results: ResultsFolder,
    record: Record,
    *,
    report: bool,
    scan: Sequence[Volume] = (),
    relation: Relation | None = None,
    relation_state: str = "",
) -> None:
    """Measure a case as it is now, renew its files, and save its record.

    A mask that cannot be measured loses its numbers, and its record says why.

    Args:
        results: The folder.
        record: The case's.
        report: Whether to write its page. If not, a page that shows another mask is removed.
        scan: Its channels, if they are at hand.
        relation: What it takes from another case.
        relation_state: A hash of the relation, and of the other case's files.

    Raises:
        MedisentError: A page or an export could not be written. The numbers are saved even so.
    """
    analysis, files, before = analysis_of(record.app), results.files(record), record.measured
    states = {"state": state_of(results, record), "relation": relation_state}
    try:
        try:
            case = load_case(results, record, scan)
            if case.prediction and not (case.corrected or case.prediction.voxels):
                case.prediction.voxels = voxel_counts(case.mask)
            findings = analysis.findings(case, *_related(results, relation or Relation()))
            findings.flags += sparse_flags(case)
        except MedisentError as error:
            record.measured = _refused(before, str(error)).model_copy(update=states)
            for name in [n for n in record.files if n.endswith((".dcm", ".html"))]:
                files.remove(name)
            return
        record.measured = _measurement(case, findings).model_copy(update=states)
        _renew_page(files, analysis, case, findings, before, report=report)
        if record.prediction:
            _renew_exports(files, analysis, case, findings)
    finally:
        results.save(record)


def _related(results: ResultsFolder, relation: Relation) -> tuple[Case | None, str]:
    if relation.partner:
        with suppress(MedisentError):  # the partner's own record says what is wrong with its mask
            return load_case(results, relation.partner), relation.flag
    return None, relation.flag


def _measurement(case: Case, findings: Findings) -> Measurement:
    prediction, volumes = case.prediction, volume_rows(case)
    checks = prediction.checks if prediction and not case.corrected else {}
    common: Cells = {
        "model": prediction.model if prediction else "",
        "corrected": "yes" if case.corrected else "no",
        "flags": " | ".join(findings.flags),
    }
    common |= {
        name: round(checks[name], 3) for name in (EXPECTED_DICE, REMOVED_ML) if name in checks
    }
    if EXPECTED_DICE in checks:
        common[CALIBRATED] = "no" if "uncalibrated" in checks else "yes"
    first_frame = volumes[: len(volumes) // case.mask.frames]
    brief = common | {"flags": " | ".join(flag_kinds(findings.flags))}  # for a cine's later rows
    rows = {VOLUMES.file: [r | (common if r in first_frame else brief) for r in volumes]}
    rows |= {file: [common | row for row in of_file] for file, of_file in findings.rows.items()}
    unit, column = ("pixels", "voxels") if case.record.is_picture else ("mL", "volume_ml")
    sizes = {f"{row['class']}, {unit}": float(row[column] or 0) for row in first_frame}
    return Measurement(
        is_corrected=bool(case.corrected),
        flags=findings.flags,
        expected_dice=checks.get(EXPECTED_DICE),
        is_uncalibrated="uncalibrated" in checks,
        rows=rows,
        phases=findings.phases,
        figures=sizes if findings.figures is None else findings.figures,
    )


def _refused(before: Measurement, problem: str) -> Measurement:
    """Return the case's rows with no numbers, so that a user's cells stay in view."""
    flag: Cells = {"flags": "Not measured: see index.html, or run `medisent measure`."}
    rows = {
        file: [{key: row.get(key) for key in VOLUMES.keys} | flag for row in of_file]
        for file, of_file in before.rows.items()
    }
    return Measurement(problem=problem, rows=rows)


def _renew_page(
    files: CaseFiles,
    analysis: Analysis,
    case: Case,
    findings: Findings,
    before: Measurement,
    *,
    report: bool,
) -> None:
    record, name = files.record, files.record.page_file
    shows = digest(record.measured.state, record.measured.relation)
    if files.has(name) and record.files[name].shows == shows:
        record.measured.thumbnail = before.thumbnail
    elif not report:
        files.remove(name)
    elif files.is_persons(name):
        logger.warning(
            "%s is not as medisent wrote it, so it is kept and may be out of date. Move it away "
            "to get a new page.",
            files.folder / name,
        )
    else:
        text, viewer = analysis.page(case, findings)
        with files.writing(name, shows=shows) as path:
            write_text(path, text)
        record.measured.thumbnail = viewer.thumbnail


def _renew_exports(files: CaseFiles, analysis: Analysis, case: Case, findings: Findings) -> None:
    record, name = files.record, f"{files.record.name}.{exports.REPORT}"
    shows = digest(findings.rows, findings.flags)
    current = (shows, AS_MEASURED) if not case.corrected and not case.given else (shows,)
    if name in record.files and record.files[name].shows not in current:
        files.remove(name)
    lacking = exports.renew_exports(files, case.mask, case.dicom_scan, is_heart=analysis.IS_HEART)
    if exports.SEG in record.exports and findings.phases and not files.has(name):
        if scan := case.dicom_scan():
            with files.writing(name, shows=shows) as path:
                analysis.write_structured_report(path, findings, scan)
        else:
            lacking.append(name)
    if lacking:
        logger.warning(
            "%s: %s cannot be brought up to date without the scan's DICOM files, and are not in "
            "the folder now. To get them back, run `segment` on the scan again.",
            record.name, ", ".join(lacking),
        )  # fmt: skip
