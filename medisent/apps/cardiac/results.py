"""The cardiac part of a results folder: `measures.csv`, page panels and a structured report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from medisent.apps.cardiac import body
from medisent.apps.cardiac.heart import NUMBERS, Details, Measured, measure_heart, numbers_of
from medisent.apps.cardiac.measures import CHAMBERS, LV, Phases
from medisent.apps.cardiac.pairs import PHASES, SingleFrame, phase_pairs, with_pair_flags
from medisent.apps.cardiac.papillary import MUSCLE
from medisent.apps.cardiac.report import heart_page, named_phases
from medisent.data.manifests.manifest import Row
from medisent.errors import ManifestError, SettingsError
from medisent.io.dicom.stack import Stack
from medisent.io.names import name_key
from medisent.io.volume import Volume
from medisent.reports.viewer import Viewer
from medisent.results.analysis import Analysis, Findings, Relation
from medisent.results.case import Case
from medisent.results.layouts import CALIBRATED, CASE_ID, VOLUMES, Layout
from medisent.results.record import Cells, Record

MEASURES = Layout(
    "measures.csv",
    (
        "case", "subject", "series", "model", "corrected", *NUMBERS, "flags", "slices_to_check",
        "phases_set", "papillary", "series_notes", CALIBRATED, CASE_ID,
    ),
)  # fmt: skip
#: The measures in the index, and their headings.
IN_THE_INDEX = {
    "lv_ef_percent": "LV EF, %", "lv_edv_ml": "LV EDV, mL", "rv_ef_percent": "RV EF, %",
    "rv_edv_ml": "RV EDV, mL", "mass_g": "Mass, g", "max_wall_mm": "Wall, mm",
}  # fmt: skip
AUTOMATIC = "auto"


@dataclass(kw_only=True)
class HeartFindings(Findings):
    """A case's findings, with its heart, its row's numbers, and its ED or ES partner's name."""

    heart: Measured
    numbers: dict[str, float]
    partner: str


class CardiacAnalysis(Analysis):
    """Measures a cine, or a single frame together with its ED or ES."""

    APP = "cardiac"
    LAYOUTS = (MEASURES, VOLUMES)
    IS_HEART = True

    def describe(self, record: Record, scan: Volume, row: Row) -> None:
        """Store the time step, body size, DICOM series and any user-set frames in the record."""
        details, cells = Details(**record.details), _cells(record)
        is_dicom = isinstance(stack := scan.header, Stack)
        if not is_dicom and body.is_repetition_time(scan.frame_ms, row.image):
            scan = replace(scan, frame_ms=None)
        details.body = body.body_of(scan, cells, record.name)
        # Trigger times are measured. Any other time step yields to a manifest's heart rate.
        has_rate = body.RATE in body.given_columns(cells) and body.RATE in details.body
        details.frame_ms = None if has_rate and not is_dicom else scan.frame_ms
        details.phases = _phases_in(row, scan.frames) or details.phases
        if is_dicom and stack.scan:
            numbers = sorted({frames[0].series_number for frames in stack.frames})
            notes = [stack.scan.reason, *(text[0].upper() + text[1:] for text in stack.remarks)]
            details.series = ",".join(map(str, numbers))
            details.series_notes = " ".join(notes).strip()
        record.details = details.model_dump(mode="json")

    def may_relate(self, record: Record) -> bool:
        """Return whether the case is one ED or ES frame, which is measured with its partner."""
        return record.attribute("phase") in PHASES and len(record.shape) == 3

    def relations(self, records: Sequence[Record]) -> dict[str, Relation]:
        """Pair each ED with its ES."""
        by_name, frames = {r.name: r for r in records if self.may_relate(r)}, []
        for name, record in by_name.items():
            person = name_key(record.attribute("subject"))
            path = record.sources[0].path if record.sources else name
            frames.append(SingleFrame.of(name, person, _cells(record), path, record.grid))
        pairs, flags = phase_pairs(frames)
        paired = {a: Relation(by_name[b]) for pair in pairs for a, b in (pair, pair[::-1])}
        return paired | {name: Relation(flag=flag) for name, flag in flags.items()}

    def findings(self, case: Case, partner: Case | None, flag: str) -> HeartFindings:
        """Return the row of `measures.csv`, and the flags."""
        details, heart, pair = Details(**case.record.details), _measured(case), None
        if partner:
            pair = heart, _measured(partner)
            pair = pair[::-1] if heart.is_systole else pair
            if not case.prediction or case.prediction.flags is not None:
                heart = with_pair_flags(*pair)[heart.is_systole]
        heart = heart._replace(flags=[*heart.flags, *[flag] * bool(flag)])
        numbers = numbers_of(heart, pair)
        row: Cells = {name: round(value, 3) for name, value in numbers.items()}
        row |= details.model_dump(include={"series", "series_notes", "papillary"})
        row["slices_to_check"] = " ".join(map(str, heart.doubtful_slices))
        row["phases_set"] = "by hand" if details.phases else "automatic" * bool(heart.phases)
        figures = {title: numbers[name] for name, title in IN_THE_INDEX.items() if name in numbers}
        return HeartFindings(
            flags=list(heart.flags),
            rows={MEASURES.file: [row]},
            phases=named_phases(heart),
            figures=figures if heart.frames > 1 or pair else None,
            heart=heart,
            numbers=numbers,
            partner=partner.record.name if partner else "",
        )

    def page(self, case: Case, findings: HeartFindings) -> tuple[str, Viewer]:
        """Return the page with the volume curves, the measures and the bull's-eye."""
        details = Details(**case.record.details)
        return heart_page(case, findings.heart, findings.numbers, details, findings.partner)

    def write_structured_report(self, path: Path, findings: HeartFindings, scan: Volume) -> None:
        """Write a cine's measures and flags after the template TID 1500."""
        from medisent.apps.cardiac.structured_report import write_structured_report

        write_structured_report(path, findings.heart, scan.header)


ANALYSIS = CardiacAnalysis()


def analysis_for(mask: Volume) -> Analysis:
    """Treat another program's mask as a heart if it has `lv`, alone or with `myo` or `rv`."""
    names = set(mask.classes)
    return (
        ANALYSIS
        if LV in names and (len(names) == 1 or len(names & set(CHAMBERS)) > 1)
        else Analysis()
    )


def apply_options(
    records: Sequence[Record],
    *,
    ed: str | None = None,
    es: str | None = None,
    papillary: str | None,
) -> None:
    """Store `--ed`, `--es` and `--papillary` in cardiac records; None keeps the stored value."""
    hearts = [record for record in records if record.app == ANALYSIS.APP]
    if (ed or es or papillary) and not hearts:
        raise SettingsError(
            "--ed, --es and --papillary are for hearts, and these masks are not of hearts. "
            "Leave those options out."
        )
    if (ed or es) and len(records) > 1:
        raise SettingsError(
            f"--ed and --es are for one mask. Name it, such as {hearts[0].mask_file}."
        )
    for record in hearts:
        if ed or es:
            record.details = record.details | {"phases": _phases_given(ed, es, record.grid.frames)}
        if papillary:
            record.details = record.details | {"papillary": papillary}


def _measured(case: Case) -> Measured:
    details = Details(**case.record.details)
    image = case.channels[0] if details.papillary == MUSCLE and case.channels else None
    heart = measure_heart(case.mask, details, case.prediction, case.corrected, image)
    return heart._replace(is_systole=case.record.attribute("phase") == "ES")


def _cells(record: Record) -> dict[str, str]:
    return {heading.lower(): text for heading, text in record.attributes.items()}


def _phases_in(row: Row, frames: int) -> Phases | None:
    cells = [row.attributes.get(name, "").removesuffix(".0") for name in ("ed_frame", "es_frame")]
    if not any(cells) or frames == 1:
        return None
    if not all(cell.isdecimal() and int(cell) < frames for cell in cells) or cells[0] == cells[1]:
        raise ManifestError(
            f"{row.place}: `ed_frame` and `es_frame` need two frames from 0 to {frames - 1}."
        )
    return int(cells[0]), int(cells[1])


def _phases_given(ed: str | None, es: str | None, frames: int) -> list[int] | None:
    if {ed, es} <= {AUTOMATIC, None}:
        return None
    given = [int(text) for text in (ed, es) if text and text.isdecimal()]
    if len(set(given)) != 2 or max(given) >= frames:
        raise SettingsError(
            f"Give both --ed and --es, as two frames from 0 to {frames - 1}; or both as auto."
        )
    return given
