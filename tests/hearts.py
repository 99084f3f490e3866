"""Masks of hearts whose volumes are known in closed form, and phantom cines."""

from functools import cache

import numpy as np

from medisent import Volume
from medisent.data.phantoms.heart import CLASSES, cine_phantom
from tests.helpers import oblique

SPACING = 1.0, 1.25, 10.0
AFFINE = oblique(SPACING, 3)
#: The heart fills so many slices, and one at either end is empty.
SLICES = 8


def cylinders(radius=25.0, rv_width=30.0):
    """A cavity in a wall of constant area, beside a block 50 mm high."""
    x, y, z = np.indices((140, 80, SLICES + 2))
    x, y = (x - 44.5) * SPACING[0], (y - 39.5) * SPACING[1]
    squared = x**2 + y**2
    label = 2 * (squared < radius**2 + 500) + (squared < radius**2)
    label[(x > 45) & (x < 45 + rv_width) & (abs(y) < 25)] = 1
    return (label * (z > 0) * (z <= SLICES)).astype(np.uint8)


def beating(frames=12, ed=2):
    """The radius goes from 25 to 15 mm and back, and the block from 30 to 18 mm."""
    squeezes = (1 - np.cos(2 * np.pi * (np.arange(frames) - ed) / frames)) / 2
    return np.stack([cylinders(25 - 10 * squeeze, 30 - 12 * squeeze) for squeeze in squeezes], -1)


def as_mask(array, affine=AFFINE):
    return Volume(array, affine, classes=dict(CLASSES))


@cache
def phantom_cine(seed=1, vendor="A"):
    """Return six frames and their labels. ED is frame 1, and ES is frame 4."""
    pairs = [cine_phantom(seed, vendor, phase) for phase in (0.3, 0.0, 0.35, 0.7, 1.0, 0.65)]
    image, label = (
        np.stack([volume.array for volume in part], -1) for part in zip(*pairs, strict=True)
    )
    return Volume(image, pairs[0][0].affine), as_mask(label, pairs[0][0].affine)
