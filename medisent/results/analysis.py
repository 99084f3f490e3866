"""Measuring and drawing a case's mask. An app for one organ, such as the heart, extends this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from medisent.data.manifests.manifest import Row
from medisent.errors import OutputError
from medisent.io.volume import Volume
from medisent.reports.viewer import Viewer
from medisent.results.case import Case
from medisent.results.case_page import case_page, case_viewer
from medisent.results.layouts import VOLUMES, Layout
from medisent.results.record import Cells, Record


class Relation(NamedTuple):
    """A case's partner, such as an ED scan's ES scan, or a flag that says why it has none."""

    partner: Record | None = None
    flag: str = ""


@dataclass
class Findings:
    """The flags and measures of a case, other than its rows of `volumes.csv`.

    Attributes:
        rows: The measured cells of further tables, by their file names.
        phases: The frames that exports name, such as `ED`.
        figures: The numbers for the index, by their headings. By default each class's volume.
    """

    flags: list[str]
    rows: dict[str, list[Cells]] = field(default_factory=dict)
    phases: dict[str, int] = field(default_factory=dict)
    figures: dict[str, float] | None = None


class Analysis:
    """Measures a case and draws its page. `apps/<name>/results.py` may have one as `ANALYSIS`."""

    #: The app's name, which records store.
    APP: ClassVar[str] = ""
    #: The tables that its cases have rows in.
    LAYOUTS: ClassVar[tuple[Layout, ...]] = (VOLUMES,)
    #: Whether the classes `lv` and `rv` are the ventricles of a heart.
    IS_HEART: ClassVar[bool] = False

    def describe(self, record: Record, scan: Volume, row: Row) -> None:
        """Store facts from the scan's headers and manifest row in the record's `details`."""

    def relations(self, records: Sequence[Record]) -> dict[str, Relation]:
        """Return the partner case of each case that needs one, such as an ED scan's ES scan."""
        return {}

    def may_relate(self, record: Record) -> bool:
        """Return whether a case's page must wait until the rest of its batch is known."""
        return False

    def findings(self, case: Case, partner: Case | None, flag: str) -> Findings:
        """Return a case's flags and measures. A model's flags do not hold for a corrected mask."""
        flags = case.prediction.flags if case.prediction else case.mask.flags
        return Findings([] if case.corrected else list(flags or ()))

    def page(self, case: Case, findings: Any) -> tuple[str, Viewer]:
        """Return the text of a case's page, and its viewer."""
        viewer = case_viewer(case)
        return case_page(case, viewer), viewer

    def write_structured_report(self, path: Path, findings: Any, scan: Volume) -> None:
        """Write the measures as a DICOM structured report. Only findings with `phases` get one."""
        raise NotImplementedError


@cache
def analysis_of(app: str) -> Analysis:
    """Return the analysis that a record names."""
    if not app:
        return Analysis()
    try:
        return import_module(f"medisent.apps.{app}.results").ANALYSIS
    except ImportError:
        raise OutputError(f"A record names the unknown app {app!r}. Upgrade medisent.") from None


def finite(checks: dict[str, float]) -> dict[str, float]:
    """Return the numbers that JSON can hold."""
    return {name: float(value) for name, value in checks.items() if math.isfinite(value)}
