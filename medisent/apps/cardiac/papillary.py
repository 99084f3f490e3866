"""Counting the papillary muscles and trabeculae as muscle, where a mask has them as blood."""

from dataclasses import replace

import numpy as np

from medisent.apps.cardiac.measures import LV, MYO
from medisent.apps.cardiac.wall import stack_of
from medisent.errors import ImageError
from medisent.io.volume import Volume

BLOOD, MUSCLE = CHOICES = "blood", "muscle"


def with_papillary_muscles(mask: Volume, image: Volume) -> Volume:
    """Return a mask in which the cavity's dark pixels are myocardium.

    Dark is nearer to that slice's myocardium than to its blood, which must be the brighter.
    """
    if MYO not in mask.classes:
        raise ImageError(
            "Papillary muscles are found by the intensity of the class `myo`, which this mask "
            "lacks. Count them as blood, with --papillary blood."
        )
    changed = replace(mask, array=mask.array.copy())
    for frame in range(mask.frames):
        labels, values = stack_of(changed.at(frame))[0], stack_of(image.at(frame))[0]
        for index in range(labels.shape[2]):
            plane, pixels = labels[..., index], values[..., index]
            cavity, wall = plane == mask.classes[LV], plane == mask.classes[MYO]
            if cavity.any() and wall.any():
                blood, muscle = np.percentile(pixels[cavity], 75), np.median(pixels[wall])
                plane[cavity & (pixels < (blood + muscle) / 2) & (blood > muscle)] = mask.classes[
                    MYO
                ]
    return changed
