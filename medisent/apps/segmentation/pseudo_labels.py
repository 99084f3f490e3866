"""Pseudo-labels: a model's own masks of unlabelled scans, renewed during training."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from medisent.data.cache import Case, class_points

#: The most pseudo-labels that are held. The oldest gives way, so memory stays bounded.
POOL = 256
#: Voxels segmented for each voxel trained on. This makes it about a seventh of a step.
EFFORT = 0.6
#: Marks background that the network took for a class, until post-processing removed it.
MISTAKEN = -2
#: So many of those voxels get as many patches as a class does.
FEWEST_MISTAKEN = 100


class PseudoLabel(NamedTuple):
    """The compressed class indices of one frame of a case, and voxels to place patches on."""

    case: int
    frame: int
    packed: bytes
    points: list[list[int]]

    def label(self, shape: Sequence[int]) -> np.ndarray:
        """Return the class indices, `(x, y, z)`."""
        return np.frombuffer(zlib.decompress(self.packed), np.int16).reshape(shape, order="F")


class PseudoLabels:
    """A pool of pseudo-labels, renewed in turn at a fixed share of the training time."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.cases = cases
        self.order = np.random.default_rng(0).permutation(len(cases)).tolist()
        self.pool: list[PseudoLabel] = []
        self.turn, self.credit = 0, 0.0

    def renew(self, segment: Callable[[np.ndarray], np.ndarray], voxels_trained: int) -> None:
        """Pseudo-label the next scans, within the time that one more training step allows."""
        self.credit += EFFORT * voxels_trained
        while self.cases and self.credit > 0:
            index = self.order[self.turn % len(self.order)]
            case, random = self.cases[index], np.random.default_rng(self.turn)
            frame = int(random.integers(case.frames))
            label = segment(case.image(frame)).astype(np.int16)
            points, mistaken = class_points(label), label == MISTAKEN
            if mistaken.sum() >= FEWEST_MISTAKEN:
                points += class_points(mistaken)
            label[mistaken] = 0
            new = PseudoLabel(index, frame, zlib.compress(label.tobytes("F"), 1), points)
            self.pool = [*(old for old in self.pool if old.case != index), new][-POOL:]
            self.turn, self.credit = self.turn + 1, self.credit - math.prod(case.shape[1:])

    def state_dict(self, *, finished: bool = False) -> dict[str, Any]:
        """Return plain values, for a checkpoint. A finished run keeps no patient's mask."""
        pool = [] if finished else list(map(tuple, self.pool))
        return {"guesses": pool, "turn": self.turn, "credit": self.credit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the pseudo-labels from `state_dict`."""
        self.pool = [PseudoLabel(*values) for values in state["guesses"]]
        self.turn, self.credit = state["turn"], state["credit"]
