"""Calibrating a run's expected Dice on its validation scans, both clean and corrupted."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.doubt import Calibration, Signs, signs_of
from medisent.data.augmentation.appearance import blur, gin, random_curve, uniform
from medisent.data.cache import Case
from medisent.data.manifests.classes import IGNORED
from medisent.metrics.segmentation import dice
from medisent.progress import track

#: Ways to make a scan harder that keep its label true, each of a random strength.
CORRUPTIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: blur(x, uniform(x, 1, 4)),
    lambda x: gin(x, uniform(x, 0.5, 1)),
    lambda x: x + torch.randn_like(x) * x.std() * uniform(x, 0.3, 1.5),
    random_curve,
)
#: Voxels segmented for each voxel trained on, which adds about a twentieth to a run; and at most.
EFFORT, MOST_VOXELS, MOST_SCANS = 0.2, 500_000_000, 40
#: With fewer uncorrupted scans the defaults stay. A 90% interval of volumes needs nine structures.
FEWEST_SCANS, FEWEST_STRUCTURES, COVERAGE = 3, 9, 0.9

#: From an image `(1, C, x, y, z)` to its probabilities `(K, x, y, z)` and its cleaned mask.
Segment = Callable[[Tensor], tuple[np.ndarray, np.ndarray]]


class Outcome(NamedTuple):
    """One predicted structure of a calibration scan, with its uncertainty and its true error.

    Attributes:
        scan: The number of its scan, or None if the scan was corrupted.
        error: One minus its Dice.
        volume_ratio: Its volume over its label's; NaN if the label has none.
    """

    scan: int | None
    signs: Signs
    error: float
    volume_ratio: float


def calibrate(
    segment: Segment, cases: Sequence[Case], classes: Mapping[str, int], trained_voxels: float
) -> Calibration | None:
    """Return a calibration, unless there are too few scans or it would lengthen the run much.

    `trained_voxels` counts those of all patches, over the views that segmenting takes.
    """
    cases = [case for case in cases if any(case.annotated)]
    cases = cases[:: -(-len(cases) // MOST_SCANS) or 1]
    trials = list(_affordable(cases, min(EFFORT * trained_voxels, MOST_VOXELS)))
    if sum(corrupt is None for _, corrupt in trials) < FEWEST_SCANS:
        return None
    outcomes = []
    with torch.random.fork_rng([]), torch.inference_mode():
        torch.default_generator.manual_seed(0)
        for number, corrupt in track(trials, "Calibrating the expected Dice"):
            image = torch.from_numpy(cases[number].image().astype(np.float32))[None]
            probabilities, mask = segment(corrupt(image) if corrupt else image)
            label = cases[number].label()
            for name, signs in signs_of(probabilities, mask, classes).items():
                found, truth = (mask == classes[name]) & (label != IGNORED), label == classes[name]
                if cases[number].annotated[classes[name] - 1] and found.any():
                    ratio = found.sum() / truth.sum() if truth.any() else math.nan
                    scan = None if corrupt else number
                    outcomes.append(Outcome(scan, signs, 1 - dice(found, truth), ratio))
    return fit(outcomes).model_copy(update={"always": _always(cases, classes)})


def _affordable(
    cases: Sequence[Case], voxels: float
) -> Iterator[tuple[int, Callable[[Tensor], Tensor] | None]]:
    """Choose scans within the time allowed: each clean and corrupted once, before any twice."""
    for turn in range(len(CORRUPTIONS)):
        for number, case in enumerate(cases):
            corrupt = CORRUPTIONS[(number + turn) % len(CORRUPTIONS)]
            for change in (corrupt,) if turn else (None, corrupt):
                if (voxels := voxels - math.prod(case.shape[1:])) < 0:
                    return
                yield number, change


def _always(cases: Sequence[Case], classes: Mapping[str, int]) -> list[str]:
    return [
        name
        for name, value in classes.items()
        if len(marked := [case for case in cases if case.annotated[value - 1]]) >= FEWEST_SCANS
        and all((case.label() == value).any() for case in marked)
    ]


def fit(outcomes: Sequence[Outcome]) -> Calibration:
    """Fit the expected error to the uncertainty by weighted least squares.

    Large errors scatter more, and so get less weight.
    """
    default = Calibration()
    # Two made-up structures follow the defaults, and settle what few real ones leave open.
    anchors = [Signs(0.1, 0.0, []), Signs(0.0, 0.05, [])]
    signs = np.array([row[:2] for row in (*(outcome.signs for outcome in outcomes), *anchors)])
    errors = np.array([*(outcome.error for outcome in outcomes), *map(default.error, anchors)])
    trust = 1 / np.sqrt(errors + 0.03)
    from scipy.optimize import nnls  # slow to import, and idle at inference

    edges, patches = nnls(signs * trust[:, None], errors * trust)[0].tolist()
    fitted = Calibration(edges=edges, patches=patches)

    clean = [outcome for outcome in outcomes if outcome.scan is not None]
    expected = np.array([fitted.error(outcome.signs) for outcome in clean])
    scans = np.array([outcome.scan for outcome in clean])
    if clean:
        fitted.usual_dice = 1 - float(np.median([expected[scans == n].mean() for n in {*scans}]))
    off = np.abs(np.log([outcome.volume_ratio for outcome in clean])) / expected.clip(1e-3)
    if len(off := np.sort(off[np.isfinite(off)])) >= FEWEST_STRUCTURES:
        fitted.spread = float(off[math.ceil(COVERAGE * (len(off) + 1)) - 1])  # a conformal quantile
    return fitted
