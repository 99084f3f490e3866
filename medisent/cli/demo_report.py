"""The demo's page, which joins the other reports."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medisent.apps.segmentation.sdnet.report import (
    Pictures,
    disentanglement_blocks,
    disentanglement_headline,
)
from medisent.reports.drawing import panels, show
from medisent.reports.evaluation import evaluation_blocks, evaluation_headline
from medisent.reports.page import Block, write_page
from medisent.reports.training import History, training_blocks
from medisent.reports.viewer import Viewer


def write_demo_report(
    path: Path,
    vendors: Mapping[str, np.ndarray],
    evaluation: tuple[pd.DataFrame, pd.DataFrame, Mapping[str, Viewer]],
    explanation: tuple[Mapping[str, Any], Pictures],
    history: History,
) -> None:
    """Write the demo's page, given one slice as each vendor images it."""
    figure, axes = panels(1, len(vendors), width=2.5, height=2.4)
    for plot, (name, image) in zip(axes[0], vendors.items(), strict=True):
        show(plot, image, f"vendor {name}", vmin=0, vmax=np.percentile(image, 99.5))
    text = (
        "SDNet trained on vendors A, B and C. The scores below are on new subjects from vendor D."
    )
    write_page(
        path,
        "medisent demo",
        [
            Block("One phantom, four vendors", text, figure),
            *evaluation_blocks(*evaluation, tolerance_mm=2.0),
            *disentanglement_blocks(*explanation),
            *training_blocks(history),
        ],
        headline={
            "mean Dice on the unseen vendor": evaluation_headline(*evaluation[:2])["mean Dice"]
        }
        | disentanglement_headline(explanation[0]),
        notices=[
            "These data are synthetic. The page shows how medisent works, and says nothing about "
            "its accuracy on real scans."
        ],
    )
