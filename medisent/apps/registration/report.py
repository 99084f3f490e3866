"""The page of one registration: the scans in a viewer, the stages, the labels, the deformation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from medisent.apps.registration.result import Registration, VolumeChange
from medisent.apps.registration.solver import DISTINCT, WEAK
from medisent.data.manifests.classes import label_values
from medisent.data.orientation import Orientation
from medisent.io.colours import colour
from medisent.io.volume import Volume
from medisent.reports.drawing import Bearings, colour_bar, mark, panels, show
from medisent.reports.page import Block, write_page
from medisent.reports.viewer import viewer_of

SLICES, LINES = 4, 20
#: The most classes that the viewer can number.
MOST_CLASSES = 255


def write_registration_report(
    path: Path,
    result: Registration,
    names: Sequence[str],
    *,
    before: np.ndarray,
    labels: Mapping[str, Volume],
    changes: Mapping[str, Mapping[str, VolumeChange]],
) -> None:
    """Write the page.

    Args:
        path: Of the page.
        result: The registration.
        names: Of the moving scan and the fixed one.
        before: The moving scan on the fixed grid, as the headers place it.
        labels: The warped labels, by their files' names.
        changes: For each of those files, each class's change of volume.
    """
    scans = {
        "Fixed": result.fixed,
        "Registered": result.warped,
        "Before": replace(result.warped, array=before),
    }
    masks = {"Warped labels": _joined(labels)} if labels else {}
    blocks = [
        Block(
            "The scans",
            "Choose the scan 'Registered' and blend it with the fixed one: their edges should "
            "coincide in all three planes. 'Before' is the moving scan where its header puts it.",
            viewer=viewer_of(scans, masks),
        ),
        Block(
            "Stages",
            "A stage is kept only if it clearly raises the mutual information of the two scans. "
            "Distinctness says how far the match stands out from wrong alignments nearby: under "
            f"{DISTINCT:g} it may be chance, and under {WEAK:g} it is weak.",
            table=[["stage", "result"]]
            + [[name, "kept" if kept else "dropped"] for name, kept in result.stages.items()],
        ),
    ]
    if result.stages.get("rigid") or result.stages.get("affine"):
        motion = [["turn, degrees", *result.turn_degrees], ["shift, mm", *result.shift_mm]]
        text = (
            "The motion from the middle of the fixed scan to the matching point of the moving "
            "scan, without any scaling or deformation. The turn is a rotation vector."
        )
        header = ["", "right", "anterior", "superior"]
        blocks.append(Block("Turn and shift", text, table=[header, *motion]))
    if rows := [
        [file, name, change.moving_ml, change.warped_ml, change.in_words]
        for file, of_file in changes.items()
        for name, change in of_file.items()
    ]:
        text = "The warped volume also lacks whatever lies outside the fixed scan."
        header = ["file", "class", "moving, ml", "warped, ml", "change by the transform"]
        blocks.append(Block("Volumes of the labels", text, table=[header, *rows]))
    if result.stages.get("deformable"):
        text = (
            "Above, a grid that was square on the moving scan. Below, the Jacobian determinant: at "
            "1 a volume is kept, and at 0 or less the field folds, which black dots mark."
        )
        blocks.append(Block("The deformation", text, _deformation(result)))
    lengths = np.linalg.norm(result.displacement_mm, axis=-1)
    headline = {
        "distinctness of the match": f"{result.distinctness:.1f}",
        "mean displacement, mm": f"{lengths.mean():.1f}",
        "largest displacement, mm": f"{lengths.max():.1f}",
        "of the voxels are folded": f"{result.folded_share:.3%}",
    }
    title = "Registration of {} to {}".format(*names)
    write_page(path, title, blocks, headline=headline, notices=result.flags)


def _joined(labels: Mapping[str, Volume]) -> Volume:
    """Return all labels as one mask. Where they overlap, the later one is shown."""
    first = next(iter(labels.values()))
    array, classes = np.zeros(first.array.shape, np.uint8), dict[str, int]()
    for file, label in labels.items():
        names = {value: name for name, value in label.classes.items()}
        for value in label_values(label.array)[: MOST_CLASSES - len(classes)]:
            name = f"{file}: {names.get(value, value)}"
            array[label.array == value] = classes[name] = len(classes) + 1
    return replace(first, array=array, classes=classes)


def _deformation(result: Registration) -> Figure:
    """Draw some slices, among them the one that is compressed most."""
    orientation = Orientation.of(result.fixed)
    warped, jacobian = map(orientation.apply, (result.warped.array, result.jacobian))
    depth, to_voxels = warped.shape[2], np.linalg.inv(result.fixed.affine[:3, :3])
    shifts = [
        orientation.apply(result.displacement_mm @ to_voxels[axis].astype(np.float32))
        * (-1 if place in orientation.flips else 1)
        for place, axis in enumerate(orientation.order[:2])
    ]
    chosen = np.linspace(0, depth - 1, SLICES + 2)[1:-1].round().astype(int)
    worst = jacobian.min((0, 1)).argmin()
    chosen[np.abs(chosen - worst).argmin()] = worst
    chosen = np.unique(chosen)
    low, high = np.percentile(warped, (0.5, 99.5))
    aspect = orientation.spacing_mm[1] / orientation.spacing_mm[0]
    step = max(max(warped.shape[:2]) / LINES, 2)
    figure, maps = panels(2, len(chosen), width=2.45, height=2.6)
    for (above, below), z in zip(maps.T, chosen, strict=True):
        title = f"slice {depth - z if 2 in orientation.flips else z + 1}"
        show(above, warped[..., z], title, vmin=low, vmax=high, aspect=aspect)
        for indices, shift in zip(np.indices(warped.shape[:2]), shifts, strict=True):
            places = indices + shift[..., z]
            lines = np.arange(places.min(), places.max(), step)
            above.contour(places.T, lines, colors=[colour(4)], linewidths=0.6)
        show(below, jacobian[..., z], "", cmap="RdBu", vmin=0, vmax=2, aspect=aspect)
        if (folds := np.argwhere(jacobian[..., z] <= 0)).size:
            below.scatter(*folds.T, s=4, color="black")
    colour_bar(maps[1], "ratio of volumes")
    mark(maps[0, 0], Bearings.of(result.fixed))
    return figure
