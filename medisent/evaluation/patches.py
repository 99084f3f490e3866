"""Sampling patches of real scans, on which disentanglement is measured."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.data.cutting import cut
from medisent.data.grid import NetworkGrid
from medisent.data.loading import RowReader, at_row
from medisent.inference.inputs import Input
from medisent.inference.model import Model
from medisent.progress import track

#: Patches from each scan, and the most scans that are read, by the number of spatial axes.
PER_SCAN = {2: 6, 3: 1}
MAX_SCANS = {2: 60, 3: 80}
VOXELS_AT_ONCE = 2**18


class ScanPatches(NamedTuple):
    """Normalised patches `(n, C, *patch)`, and the scan that each is from."""

    images: Tensor
    inputs: list[Input]


def sample_patches(inputs: Sequence[Input], model: Model, title: str) -> ScanPatches:
    """Cut patches of the training size, centred on the labelled structures or else on the scan.

    Whole slices would flatter the measures, since air is solid and ignores gamma.
    """
    data = model.settings.data
    size = data.patch_size or ()
    chosen = np.unique(np.linspace(0, len(inputs) - 1, MAX_SCANS[len(size)]).round().astype(int))
    reader, images, sources = RowReader(), [], []
    for scan in track([inputs[index] for index in chosen], title):
        with at_row(scan.row):
            volumes = [volume.at(0) for volume in scan.read(reader)]
            grid = NetworkGrid.of(volumes[0], data.spacing_mm or ())
        is_edited = "preprocessing" in model.edits and model.settings.model.PREPROCESSES
        image = (
            model.prepare(volumes)["image"] if is_edited else grid.image(volumes, data)
        ).numpy()
        low, high = np.zeros(3), np.array(image.shape[1:]) - 1
        if scan.row.label and (label := reader.label(scan.row).array).any():
            voxels = np.argwhere(grid.label((label > 0).astype(np.int16)))
            low, high = (voxels.min(0), voxels.max(0)) if len(voxels) else (low, high)
        middle = ((low + high + 1) // 2).astype(int).tolist()
        places = np.linspace(low[2], high[2], PER_SCAN[len(size)] + 2)[1:-1]
        for place in np.unique(places.round().astype(int)):
            images.append(torch.from_numpy(cut(image, [*middle[:2], place], size)))
            sources.append(scan)
    return ScanPatches(torch.stack(images), sources)


def middle_slices(batch: Tensor) -> np.ndarray:
    """Return `(n, C, x, y)` of 2D or 3D patches, to draw."""
    return (batch if batch.ndim == 4 else batch[..., batch.shape[-1] // 2]).cpu().numpy()
