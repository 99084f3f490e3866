"""Scans beside their pseudo-healthy versions, and the table of how good those are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medisent.data.orientation import Orientation
from medisent.io.volume import Volume
from medisent.reports.drawing import Bearings, colour_bar, mark, outline, panels, show
from medisent.reports.page import Block, as_rows, write_page

WARNING = "Pseudo-healthy images are synthetic. They are a guess, and show no real tissue."
HEADINGS = {
    "image": "Image", "healthiness": "Healthiness", "identity": "Identity",
    "deformation_correction": "Deformation correction", "texture_error": "Texture error",
    "told_from_tissue": "Told from tissue, AUC", "lesion_free_ssim": "SSIM, no lesion",
}  # fmt: skip


class SynthesisView(NamedTuple):
    """Oriented slices `(x, y, n)`. The reference and the inpainting are there only if scored."""

    title: str
    numbers: Sequence[int]
    aspect: float
    bearings: Bearings | None
    scan: np.ndarray
    healthy: np.ndarray
    mask: np.ndarray
    reference: np.ndarray | None = None
    inpainted: np.ndarray | None = None


def synthesis_view(
    title: str, scan: Volume, healthy: np.ndarray, mask: np.ndarray, *scored: np.ndarray
) -> SynthesisView:
    """Cut out two slices: that with the most lesion, and one nearer to its end."""
    orientation = Orientation.of(scan)
    arrays = list(map(orientation.apply, (scan.array, healthy, mask, *scored)))
    areas = (np.array(arrays[2:4]) > 0).sum((0, 1, 2))
    ranked = np.argsort(-areas)[: np.count_nonzero(areas)]
    chosen = np.unique(ranked[[0, 2 * len(ranked) // 3]] if len(ranked) else [len(areas) // 2])
    numbers = (len(areas) - chosen if 2 in orientation.flips else chosen + 1).tolist()
    aspect = orientation.spacing_mm[1] / orientation.spacing_mm[0]
    slices = (array[..., chosen] for array in arrays)
    return SynthesisView(title, numbers, aspect, Bearings.of(scan), *slices)


def _draw(view: SynthesisView) -> Figure:
    figure, axes = panels(
        len(view.numbers), 4 + (view.inpainted is not None), width=2.05, height=2.1
    )
    low, high = np.percentile(view.scan, (0.5, 99.8))
    grey: dict[str, Any] = {"vmin": low, "vmax": high, "aspect": view.aspect}
    signed = grey | {"vmin": (low - high) / 2, "vmax": (high - low) / 2, "cmap": "RdBu_r"}
    for z, row in enumerate(axes):
        scan, healthy, first = view.scan[..., z], view.healthy[..., z], z == 0
        show(row[0], scan, "scan" * first, **grey)
        show(row[1], healthy, "pseudo-healthy" * first, **grey)
        show(row[2], scan - healthy, "difference" * first, **signed)
        show(row[3], scan, "mask" * first, **grey)
        outline(row[3], view.mask[..., z], int(view.mask.max()), linewidths=1)
        if view.reference is not None and view.inpainted is not None:
            outline(row[3], 2 * (view.reference[..., z] > 0), 2, linewidths=0.7)
            show(row[4], view.inpainted[..., z], "classical inpainting" * first, **grey)
        row[0].set_ylabel(f"slice {view.numbers[z]}")
        colour_bar(row[2:3], "")
    mark(axes[0, 0], view.bearings)
    return figure


def synthesis_blocks(
    table: pd.DataFrame, leakage: Mapping[str, float], views: Sequence[SynthesisView]
) -> list[Block]:
    """Return the measures, and then the cases."""
    text = (
        "Healthiness is the share of the lesion that a separate segmentor no longer finds "
        "(--judge). Identity is the SSIM outside the true lesion. A flat fill wins both, so "
        "read them beside the texture: against the other side of the body, an error near the real "
        "slices' and an AUC near 0.5 mean tissue. Deformation correction is how healthy the edges "
        "look to a classifier, from the copy's value up to the real slices'."
    )
    rows = [list(HEADINGS.values()), *table[list(HEADINGS)].itertuples(index=False)]
    hidden = (
        "From the pseudo-healthy image and the mask, the reconstructor brings back "
        f"{leakage['with_mask']:.1%} of what was removed from the true lesion. With an empty mask "
        f"it brings back {leakage['without_mask']:.1%}; much would mean that the image hides it."
    )
    legend = "The model's mask is blue, and the reference orange."
    return [
        Block("Pseudo-healthy synthesis", text, table=rows),
        Block("Hidden information", hidden),
        *(Block(view.title, legend, _draw(view)) for view in views),
    ]


def write_synthesis_report(
    path: Path, views: Sequence[SynthesisView], table: pd.DataFrame, failures: Mapping[str, str]
) -> None:
    """Write the page of the `pseudo-healthy` command."""
    text = "Each lesion's volume, and the furthest that tissue was moved back around it."
    blocks = [
        Block("Lesions", text, table=as_rows(table[table["case"].isin([v.title for v in views])]))
    ]
    blocks += [
        Block(view.title, "No lesion was found." * (not view.mask.any()), _draw(view))
        for view in views
    ]
    notices = [WARNING, *(f"{case} gave no output: {why}" for case, why in failures.items())]
    headline = {"scans": table["case"].nunique(), "shown here": len(views)}
    write_page(path, "Pseudo-healthy scans", blocks, headline=headline, notices=notices)
