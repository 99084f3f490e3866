"""The page that shows where a model is unsure of its masks."""

from collections.abc import Sequence
from pathlib import Path

from medisent.reports.cases import CaseView, draw_case
from medisent.reports.page import Block, write_page

PAGE = "uncertainty.html"


def write_uncertainty_report(folder: Path, views: Sequence[CaseView], scans: int) -> None:
    """Draw some of a batch's scans, each with its most uncertain slice among those shown."""
    text = "Every edge is a little uncertain. Look for wide patches, and for whole slices."
    blocks = [Block(view.title, text * (view is views[0]), draw_case(view)) for view in views]
    headline = {"scans": scans, "drawn here": len(views)}
    write_page(folder / PAGE, "Uncertainty", blocks, headline=headline)
