"""Estimating a mask's Dice from the class probabilities, with no reference label."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from scipy import ndimage
from torch import Tensor

from medisent.data.cleanup import bounding_box
from medisent.data.grid import NetworkGrid
from medisent.io.volume import Doubt

#: Among a mask's checks.
EXPECTED = "expected_dice"
#: Probabilities count within so many voxels of a structure. Those further off were cleaned away.
REACH = (2, 2, 1)
#: A voxel is in doubt if its less likely answer has this probability, as have its neighbours'.
IN_DOUBT = 0.1
#: A slice is worth a look if such voxels come to this share of a structure's mean area.
DOUBTFUL_AREA = 0.08
#: The flag is raised at so many times the usual error, and with no calibration below this Dice.
TIMES_USUAL, LOW_DICE = 2, 0.7


class Signs(NamedTuple):
    """The features of one structure's probabilities from which its Dice is estimated.

    Attributes:
        edges: One minus its soft Dice with its own softened probabilities. Small, thin and ragged
            structures have more edge.
        patches: The doubt that is wider than an edge, such as over a whole end slice, by volume.
        slices: Where that is large, along the last axis.
    """

    edges: float
    patches: float
    slices: list[int]


class Calibration(BaseModel):
    """A linear map from `Signs` to Dice errors. Its defaults were fitted on two cardiac models.

    Attributes:
        edges: The loss of Dice for each unit of that sign, and `patches` likewise.
        spread: In nine cases of ten, the log of a volume is off by less than this times that loss.
        usual_dice: The median that was expected of the validation scans.
        always: The classes that every scan has, so that an absent one is a miss.
    """

    edges: float = 0.6
    patches: float = 1.1
    spread: float = 1.7
    usual_dice: float | None = None
    always: list[str] = []

    def error(self, signs: Signs) -> float:
        """Return one minus the expected Dice."""
        return min(self.edges * signs.edges + self.patches * signs.patches, 1.0)

    def doubt(self, signs: Mapping[str, Signs], grid: NetworkGrid, organs: Sequence[str]) -> Doubt:
        """Return a frame's expected Dice and uncertain slices. `organs` are added to `always`."""
        errors = {name: self.error(of_class) for name, of_class in signs.items()}
        missed = dict.fromkeys([*self.always, *organs], 0.0)
        count, depth = grid.orientation.shape[2], grid.shape[2]
        marked = {index for of_class in signs.values() for index in of_class.slices}
        places = [z for z in range(count) if int((z + 0.5) * depth / count) in marked]
        return Doubt(
            missed | {name: 1 - error for name, error in errors.items()},
            {name: math.exp(self.spread * error) for name, error in errors.items()},
            sorted(count - z if 2 in grid.orientation.flips else z + 1 for z in places),
        )

    def flags(self, expected_dice: float) -> list[str]:
        """Return the flag `Low expected Dice`, if the estimate is low for this model."""
        usual = self.usual_dice
        if not expected_dice < (LOW_DICE if usual is None else 1 - TIMES_USUAL * (1 - usual)):
            return []
        beside = ", with no calibration" if usual is None else f", where {usual:.2f} is usual"
        return [
            (
                "Low expected Dice: the model estimates its mask's Dice as "
                f"{expected_dice:.2f}{beside}. Check the contours, and that the scan is of the "
                "kind "
                "that the model was trained on."
            )
        ]


def mean_dice(doubts: Sequence[Doubt]) -> float:
    """Return the mean over frames and classes; NaN for an empty mask that may well be right."""
    scores = [score for doubt in doubts for score in doubt.dice.values()]
    return float(np.mean(scores)) if scores else math.nan


def signs_of(
    probabilities: np.ndarray, mask: np.ndarray, classes: Mapping[str, int]
) -> dict[str, Signs]:
    """Return the two measures of uncertainty for each class in the mask.

    Args:
        probabilities: `(K, x, y, z)`.
        mask: The cleaned class indices. They cover the same field of view, at any resolution.
        classes: Each name's index.
    """
    found = {}
    for value, box, near in _surroundings(mask, probabilities.shape[1:]):
        found[value] = sums = _Sums()
        sums.add(torch.from_numpy(probabilities[value][box]), near, box[2].start)
    return {name: found[value].signs() for name, value in classes.items() if value in found}


@dataclass
class _Sums:
    """The sums behind one class's `Signs`. `areas` counts each slice's uncertain voxels."""

    size: int = 0
    slices: int = 0
    softened: float = 0.0
    softened_inside: float = 0.0
    wide: float = 0.0
    areas: dict[int, int] = field(default_factory=dict)

    def add(self, probability: Tensor, near: np.ndarray, first_slice: int) -> None:
        """Count the voxels of a box that are near the class."""
        chance = probability.float().clamp(0, 1).mul_(torch.from_numpy(near))
        inside, against = chance.round(), 1 - chance
        sizes = inside.sum((0, 1))
        self.size, self.slices = self.size + int(sizes.sum()), self.slices + int((sizes > 0).sum())
        wide = torch.from_numpy(_spread(torch.minimum(chance, against).numpy(), (1, 1), np.minimum))
        self.wide += float(wide.sum())
        self.areas |= enumerate(wide.gt_(IN_DOUBT).sum((0, 1)).tolist(), first_slice)
        # A network is too sure of itself. This halves its logits.
        softened = chance.sqrt_().div_(against.sqrt_().add_(chance))
        self.softened += float(softened.sum())
        self.softened_inside += float(softened.mul_(inside).sum())

    def signs(self) -> Signs:
        """Return each class's measures of uncertainty, over all voxels counted so far."""
        size = self.size or 1
        least = DOUBTFUL_AREA * size / (self.slices or 1)
        slices = [index for index, area in self.areas.items() if area > least]
        return Signs(
            1 - 2 * self.softened_inside / (self.softened + size), self.wide / size, slices
        )


class SlabSigns:
    """Accumulates a large scan's `Signs` slab by slab, so that no whole volume is held.

    Args:
        depth: The number of slices of all slabs.
        mask: As for `signs_of`. By default each voxel has its most probable class.
    """

    def __init__(self, depth: int, mask: np.ndarray | None = None) -> None:
        self.depth, self.mask, self.passed = depth, mask, 0
        self.sums: dict[int, _Sums] = defaultdict(_Sums)

    def _marked(self, slab: Tensor) -> np.ndarray:
        """Return where the next slab has each class but the background."""
        first, self.passed = self.passed, self.passed + slab.shape[3]
        if self.mask is None:
            return (slab[1:] == slab.amax(0)).numpy()
        sizes = zip(self.mask.shape, (*slab.shape[1:3], self.depth), strict=True)
        x, y, z = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in sizes)
        nearest = self.mask[np.ix_(x, y, z[first : self.passed])]
        return nearest == np.arange(1, len(slab)).reshape(-1, 1, 1, 1)

    def watch(self, slabs: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the slabs of probabilities. Each is counted once the slice after it is known."""
        marked = ((slab, self._marked(slab)) for slab in slabs)
        start, before = 0, None
        for (slab, own), following in itertools.pairwise(itertools.chain(marked, [None])):  # type: ignore[misc]
            halo = [own[..., :1] if before is None else before[..., -1:], own]
            halo.append(own[..., -1:] if following is None else following[1][..., :1])
            for index, parts in enumerate(zip(*halo, strict=True), 1):
                self._count(index, slab[index], np.concatenate([p.T for p in parts]).T, start)
            start, before = start + slab.shape[3], own
            yield slab

    def _count(self, index: int, probability: Tensor, inside: np.ndarray, start: int) -> None:
        if inside.any():
            x, y, _ = bounding_box(inside)
            x, y = (
                slice(max(a.start - n, 0), a.stop + n) for a, n in ((x, REACH[0]), (y, REACH[1]))
            )
            near = _spread(inside[x, y], REACH, np.logical_or)[..., 1:-1]
            self.sums[index].add(probability[x, y], near, start)

    def of(self, classes: Mapping[str, int]) -> dict[str, Signs]:
        """Return the `Signs` of the given classes, which map names to indices."""
        return {name: self.sums[index].signs() for name, index in classes.items()}


def _spread(array: np.ndarray, reach: Sequence[int], combine: np.ufunc) -> np.ndarray:
    """Dilate or erode an array by `reach` voxels. SciPy's filters take ten times as long."""
    for axis in np.repeat(range(len(reach)), reach):
        before, array = array.swapaxes(0, axis), array.copy(order="K")
        after = array.swapaxes(0, axis)
        combine(after[1:], before[:-1], out=after[1:])
        combine(after[:-1], before[1:], out=after[:-1])
    return array


def _surroundings(
    mask: np.ndarray, shape: Sequence[int]
) -> Iterator[tuple[int, tuple[slice, ...], np.ndarray]]:
    """Yield each class, its bounding box on a grid of `shape`, and the voxels near the class."""
    if not mask.any():
        return
    around, scales = bounding_box(mask), np.divide(shape, mask.shape)
    part = np.ascontiguousarray(mask[around])
    for value, within in enumerate(ndimage.find_objects(part), 1):
        if within is None:
            continue
        box, marked = [], part[within] == value
        for axis, (scale, reach) in enumerate(zip(scales, REACH, strict=True)):
            start, length = around[axis].start + within[axis].start, marked.shape[axis]
            low = max(math.floor(start * scale) - reach, 0)
            high = min(math.ceil((start + length) * scale) + reach, shape[axis])
            sources = ((np.arange(low, high) + 0.5) / scale).astype(int) - start
            padded = np.pad(marked, [(1, 1) if a == axis else (0, 0) for a in range(3)])
            marked = padded.take(sources + 1, axis, mode="clip")
            box.append(slice(low, high))
        yield value, tuple(box), _spread(marked, REACH, np.logical_or)
