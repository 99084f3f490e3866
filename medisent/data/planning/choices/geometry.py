"""Slices or volumes, at which resolution, and in which patches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from medisent.data.planning.choices import Choice, Choices
from medisent.data.planning.survey import Facts, structures_by_class
from medisent.data.settings import DataSettings
from medisent.settings import per_axis

#: Volumes are learnt in 3D if they have so many slices, and voxels less than twice as long as wide.
FEWEST_SLICES, MOST_ANISOTROPY = 16, 2.0
#: Thicknesses in voxels. Half the resolution would blur a THIN class away. A BULKY one needs a
#: wide view. A grid is never made so coarse that the thinnest class has less than ENOUGH,
#: or that any piece of a label gets THIN.
THIN, ENOUGH, BULKY = 3.0, 5.0, 8.0
#: The side of a patch in voxels, by the number of spatial axes.
SMALL, USUAL, LARGE = {2: 64, 3: 24}, {2: 96, 3: 46}, {2: 128, 3: 46}


class Sizes(NamedTuple):
    """The labels' sizes in mm: each class's thickness, their overall width, the smallest piece."""

    thickness: dict[str, float]
    span: float
    smallest: float

    @classmethod
    def of(cls, facts: Sequence[Facts]) -> "Sizes | None":
        """Take the medians over the scans; None if there are no labels."""
        thickness = {
            name: float(np.median([structure.thickness_mm for structure in found]))
            for name, found in structures_by_class(facts).items()
        }
        ends = [[each.ends_mm for each in scan.structures.values()] for scan in facts]
        spans = [np.ptp(np.concatenate(corners), axis=0)[:2].max() for corners in ends if corners]
        pieces = [each.smallest_mm for scan in facts for each in scan.structures.values()]
        return cls(thickness, float(np.median(spans)), min(pieces)) if thickness else None

    @property
    def thinnest(self) -> str:
        """The name of the thinnest class."""
        return min(self.thickness, key=self.thickness.__getitem__)


def choose_geometry(
    facts: Sequence[Facts], data: DataSettings, dims: int | None, stem_stride: int | None
) -> Choices:
    """Choose 2D or 3D, spacing, stride, patch and widths. Each builds on the earlier values."""
    median = np.median([scan.spacing_mm for scan in facts], axis=0)
    in_plane, across, sizes = float(np.sqrt(median[0] * median[1])), median[2], Sizes.of(facts)
    choices = {"model.spatial_dims": _dims(facts, in_plane, across, data)}
    if choices["model.spatial_dims"].value == 3 and sizes and _outspan(sizes, in_plane):
        reason = "thin classes lie further apart than the 3D patch that this budget allows"
        choices["model.spatial_dims"] = Choice(2, reason, provisional=True)
    dims = dims or choices["model.spatial_dims"].value
    choices["data.spacing_mm"] = _spacing(in_plane, across, dims, sizes)
    spacing = per_axis(data.spacing_mm or choices["data.spacing_mm"].value, dims)
    choices["model.stem_stride"] = _stem_stride(sizes, spacing[0])
    thin = choices["model.stem_stride"].value == 1 and stem_stride in (None, 1)

    side, why = _patch_side(sizes, spacing[0], dims, thin=thin)
    patch = patch_size(facts, spacing, side)
    choices["data.patch_size"] = Choice(patch, f"the median scan's size, reduced {why}")
    choices["model.widths"] = four_levels()
    if side == SMALL[dims] and max(data.patch_size or patch) <= SMALL[2]:
        choices["model.widths"] = Choice(
            [16, 32, 64], "a U-Net of three levels sees the whole of this small patch"
        )
    warp, elastic, reason = 1.0, 0.2, "no class is so thin that interpolation would blur it"
    if thin:
        warp, elastic, reason = 0.3, 0.0, "interpolation would blur a thin class"
    return choices | {"data.warp": Choice(warp, reason), "data.elastic": Choice(elastic, reason)}


def _dims(facts: Sequence[Facts], in_plane: float, across: float, data: DataSettings) -> Choice:
    slices = int(np.median([scan.shape[2] for scan in facts]))
    voxels = f"voxels of {in_plane:.3g} x {in_plane:.3g} x {across:.3g} mm"
    if slices < FEWEST_SLICES:
        return Choice(2, f"the median scan has only {slices} slice{'s' * (slices > 1)}")
    if max(across / in_plane, in_plane / across) >= MOST_ANISOTROPY:
        return Choice(2, f"{voxels} are far from cubic")
    if max(data.patch_size or [1]) > SMALL[2]:
        return Choice(2, "the given patch size is too large for 3D")
    return Choice(3, f"{voxels} are nearly cubic, in {slices} slices")


def _outspan(sizes: Sizes, voxel_mm: float) -> bool:
    """Return whether several classes get so small a 3D patch that it never shows their layout."""
    thin = _stem_stride(sizes, voxel_mm).value == 1
    side = _patch_side(sizes, voxel_mm, 3, thin=thin)[0]
    return side == SMALL[3] and len(sizes.thickness) > 1 and sizes.span / voxel_mm > side


def _spacing(in_plane: float, across: float, dims: int, sizes: Sizes | None) -> Choice:
    reason = "the median spacing of the training scans"
    if sizes:
        coarser = min(sizes.span / LARGE[dims], sizes.thickness[sizes.thinnest] / ENOUGH)
        if (coarser := min(coarser, sizes.smallest / THIN)) > 1.25 * in_plane:
            in_plane, across = coarser, max(across, coarser)
            reason = "coarser than the scans, so that a patch holds more of these large structures"
    return Choice([float(f"{mm:.4g}") for mm in (in_plane, in_plane, across)[:dims]], reason)


def _stem_stride(sizes: Sizes | None, voxel_mm: float) -> Choice:
    if not sizes:
        return Choice(2, "there are no labels to measure thickness on")
    voxels = sizes.thickness[sizes.thinnest] / voxel_mm
    about = f"the thinnest class, {sizes.thinnest}, is {voxels:.1f} voxels thick"
    if voxels < THIN:
        return Choice(1, f"{about}, and needs full resolution")
    return Choice(2, f"{about}, so half resolution is enough for this budget")


def _patch_side(sizes: Sizes | None, voxel_mm: float, dims: int, *, thin: bool) -> tuple[int, str]:
    """Return the patch's side in voxels, with the reason.

    Smaller patches give more steps in the same time, but several classes need context.
    """
    if not sizes:
        return LARGE[dims], "to a size that trains quickly"
    span, thickest = sizes.span / voxel_mm, max(sizes.thickness.values()) / voxel_mm
    if thin and thickest < BULKY and (len(sizes.thickness) == 1 or span < USUAL[2]):
        return SMALL[dims], "so that full resolution trains quickly"
    side = USUAL[dims] if span < 0.85 * USUAL[dims] else LARGE[dims]
    return side, f"for labels that span {span:.0f} voxels"


def four_levels() -> Choice:
    """Return the usual widths of the U-Net."""
    return Choice([16, 32, 64, 128], "a U-Net of four levels sees the whole patch")


def patch_size(facts: Sequence[Facts], spacing: Sequence[float], side: int) -> list[int]:
    """Return the median scan's shape, cut down to the voxels of a square or cube of `side`.

    The side that is longest in mm is shortened first.
    """
    extent_mm = np.median([np.multiply(scan.shape, scan.spacing_mm) for scan in facts], axis=0)
    shape = extent_mm[: len(spacing)] / spacing
    step = 8 if side == SMALL[len(spacing)] else 16  # as often as the encoder halves it
    patch = [max(step * round(n / step), 8) for n in shape]
    while math.prod(patch) > side ** len(patch):
        longest = max(range(len(patch)), key=lambda a: patch[a] * spacing[a] * (patch[a] > 8))
        patch[longest] = max(patch[longest] - step, 8)
    return patch
