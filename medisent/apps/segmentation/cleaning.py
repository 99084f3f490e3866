"""Judging post-processing by its effect on the Dice of scans that a run was not trained on."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.data.cleanup import largest_component, largest_of_each, without_far_pieces
from medisent.data.manifests.classes import IGNORED
from medisent.metrics.segmentation import dice

logger = logging.getLogger(__name__)

#: The step that keeps the foreground's largest piece. The others are `organs: <class>`.
LARGEST = "largest_component"
#: A smaller change of the mean Dice is a matter of a few voxels, and no evidence.
NOISE = 0.001

#: By the name of each step, how much it adds to the Dice.
Gains = dict[str, float]


def cleanup_gains(
    mask: np.ndarray,
    confidence: np.ndarray,
    label: np.ndarray,
    classes: Mapping[str, int],
    spacing_mm: Sequence[float],
    *,
    each_class: bool,
) -> Gains:
    """Return the Dice that each post-processing step adds to one raw mask, slice axis last.

    `confidence` is the probability of the class that the mask gives each voxel.
    """

    def gain(cleaned: np.ndarray, value: int) -> float:
        before, after = (
            np.nan_to_num(dice((found == value) & (label != IGNORED), label == value), nan=1.0)
            for found in (mask, cleaned)
        )
        return float(after - before)

    largest = largest_of_each(mask, 2) if each_class else largest_component(mask)
    gains = {LARGEST: float(np.mean([gain(largest, value) for value in classes.values()]))}
    for name, value in classes.items():
        near = without_far_pieces(mask, [value], spacing_mm, lambda _: confidence)
        gains[f"organs: {name}"] = gain(near, value)
    return gains


def mean_gains(scans: Sequence[Gains]) -> Gains:
    """Return each post-processing step's mean gain, over the scans that it was tried on."""
    steps = {step: None for gains in scans for step in gains}
    return {step: float(np.mean([g[step] for g in scans if step in g])) for step in steps}


def revised_cleanup(
    model: SegmentationSettings, gains: Gains, planned: Collection[str], scans: str
) -> dict[str, Any]:
    """Return the settings that turn off any `planned` post-processing that lowered the Dice.

    None is turned on: no number of scans with one lesion shows that the next has no second.
    """
    changes: dict[str, Any] = {}
    for step, gain in gains.items():
        key, _, name = step.partition(": ")
        is_on = name in model.organs if name else model.largest_component
        if key in planned and is_on and gain < -NOISE:
            logger.info(
                "Post-processing: %s costs %.3f Dice on %s, so that step is turned off.",
                step,
                -gain,
                scans,
            )
            organs = changes.get(key, model.organs)
            changes[key] = [organ for organ in organs if organ != name] if name else False
        elif is_on:
            logger.info("Post-processing: %s adds %.3f Dice on %s.", step, max(gain, 0), scans)
    return changes
