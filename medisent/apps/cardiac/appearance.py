"""Flags from how a scan looks to the network: an unfamiliar style, and an unsteady mask."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.cardiac.checks import RESTYLED, STYLE
from medisent.data.augmentation.appearance import apply_gamma
from medisent.data.cutting import cut_mirrored
from medisent.networks.sdnet import SDNet

#: A range of styles needs this many training scans, and is taken from no more than so many.
FEWEST_SCANS, MOST_SCANS = 30, 200
#: The share of the training scans, in percent, whose style lies within a distance of 1.
COVERED = 99
#: Where the style is read, as percentiles of the heart along the slice axis.
STYLE_DEPTHS = (25, 50, 75)
#: The re-styling, and the lowest mean Dice with its mask that raises no flag.
GAMMA, STEADY_DICE = 0.6, 0.9


def heart_style(
    network: SDNet, image: np.ndarray, heart: np.ndarray, patch_size: Sequence[int]
) -> np.ndarray:
    """Return the mean style of patches about the middle of a heart, whatever the field of view.

    Args:
        network: In evaluation mode.
        image: `(C, x, y, z)`, on its grid.
        heart: Booleans `(x, y, z)`, not all false.
        patch_size: As in training.
    """
    voxels = np.argwhere(heart)
    x, y, _ = voxels.mean(0).round().astype(int).tolist()
    depths = np.percentile(voxels[:, 2], STYLE_DEPTHS, method="nearest")
    patches = np.stack([cut_mirrored(image, (x, y, z), patch_size) for z in depths.tolist()])
    batch = torch.from_numpy(patches).float().to(next(network.parameters()).device)
    with torch.inference_mode():
        return network.style_encoder(network.anatomy(batch), batch)[0].mean(0).cpu().numpy()


class StyleRange(NamedTuple):
    """The training scans' mean style, and a matrix that maps their styles into a unit ball."""

    mean: list[float]
    whitening: list[list[float]]

    @classmethod
    def of(cls, styles: np.ndarray) -> "StyleRange":
        """Fit the range to training styles `(n, Z)`.

        A floor on the variance keeps unused style dimensions from counting.
        """
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(styles.T)))
        whitening = axes / np.sqrt(variances.clip(0) + 0.01 * variances.mean() + 1e-12)
        distances = np.linalg.norm((styles - styles.mean(0)) @ whitening, axis=1)
        reach = np.percentile(distances, COVERED) or 1.0
        return cls(styles.mean(0).tolist(), (whitening / reach).tolist())

    def distance(self, style: np.ndarray) -> float:
        """Return the Mahalanobis distance, at which nearly all training scans lie within 1."""
        return float(np.linalg.norm((style - self.mean) @ np.array(self.whitening)))


def restyled(image: Tensor, segment: Callable[[Tensor], Tensor], *, mirror: bool) -> Tensor:
    """Return the output of `segment` for `(B, C, x, y, z)` under a gamma, and perhaps mirrored."""
    view = (2,) * mirror
    return segment(apply_gamma(image, GAMMA).flip(view)).flip(view)


def appearance_flags(checks: Mapping[str, float]) -> list[str]:
    """Return a flag for an unfamiliar style, and one for a mask that changes with the contrast."""
    flags = []
    if (distance := checks.get(STYLE, math.nan)) > 1:
        flags.append(
            f"Unfamiliar style: the scan's style vector is {distance:.2f} times as far from the "
            "training scans' mean as 99% of their style vectors are. Check that the scan is of "
            "the sequence that the model was trained on, and look over all contours."
        )
    if (agreement := checks.get(RESTYLED, math.nan)) < STEADY_DICE:
        flags.append(
            f"Unsteady mask: with its contrast changed, the scan gives a different mask (Dice "
            f"{agreement:.2f}). Check the contours, above all at the base and the apex."
        )
    return flags
