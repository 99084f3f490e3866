"""A search over turns and all shifts, for the starts of the rigid stage."""

import itertools

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.fft import irfftn, rfftn

from medisent.apps.registration.levels import Level, centred, sampled
from medisent.apps.registration.mind import mind
from medisent.apps.registration.scan import grid_points

_AXES = np.vstack([np.eye(3), -np.eye(3)])
#: A patient lies turned by some degrees; a wrong header swaps or reverses axes.
TURNS = np.concatenate(
    [
        Rotation.create_group("O").as_matrix(),
        Rotation.from_rotvec(np.vstack([20 * _AXES, 50 * _AXES]), degrees=True).as_matrix(),
    ]
)
MIRRORS = np.array([np.diag(signs) for signs in 1 - 2 * np.eye(3)])
#: Turns whose matrices differ by less than this norm, about 12 degrees, lead to the same fit.
SAME_TURN = 0.3


class ShiftSearch:
    """Finds where a level's fixed scan lies in its moving scan, which should be the larger.

    One Fourier transform gives `Level.similarity` at every shift that leaves the middle of the
    fixed scan in view.
    """

    def __init__(self, level: Level) -> None:
        self.level, moving = level, level.moving
        code = centred(mind(moving.image, moving.steps), moving.known)
        self.maps = torch.cat([code, code.square().sum(0, keepdim=True)])
        self.spectra: dict[tuple[int, ...], Tensor] = {}

    def best(self, turn: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the highest similarity with this 3 x 3 part, and the 4 x 4 matrix that has it."""
        fixed, moving, matrix = self.level.fixed, self.level.moving, np.eye(4)
        matrix[:3, :3], steps, size = turn, np.array(moving.steps), moving.image.shape
        halves = np.minimum(np.abs(turn) @ fixed.extent_mm / steps // 2, size).astype(int)
        points = grid_points((2 * halves + 1).tolist(), moving.steps, moving.image.device)
        image, known = sampled(fixed, np.linalg.inv(matrix), points)
        code = centred(mind(image, moving.steps), known)
        shape = tuple(
            next_fast_len(int(max(n, half + 1) + half), real=True)
            for n, half in zip(size, halves, strict=True)
        )
        if shape not in self.spectra:
            self.spectra[shape] = rfftn(self.maps, shape)
        products = rfftn(torch.cat([code, known[None]]), shape).conj() * self.spectra[shape]
        sums = irfftn(torch.stack([products[:-1].sum(0), products[-1]]), shape)
        matched, energy = sums.roll(halves.tolist(), (1, 2, 3))[:, : size[0], : size[1], : size[2]]
        scores = matched / (code.norm() * energy.clamp(min=0.05 * energy.max()).sqrt() + 1e-12)
        place = np.unravel_index(int(scores.argmax()), size)
        matrix[:3, 3] = (place - (np.array(size) - 1) / 2) * steps
        return float(scores.max()), matrix

    def starts(self, turns: np.ndarray, matrices: list[np.ndarray], count: int) -> list[np.ndarray]:
        """Return the `count` best of 4 x 4 matrices that are turned, each at its best shift.

        A header may be wrong about the scan's axes or about the patient's, so an oblique scan is
        turned about both.
        """
        axes, tried = self.level.fixed.to_world[:3, :3], list[np.ndarray]()
        both = [*turns, *np.linalg.inv(axes) @ turns @ axes]
        if 1 in self.level.moving.image.shape and 1 in (shape := self.level.fixed.image.shape):
            across = shape.index(1)  # to turn a single slice over would be to mirror it
            both = [turn for turn in both if np.isclose(turn[across, across], 1)]
        for matrix, turn in itertools.product(matrices, both):
            turned = matrix[:3, :3] @ turn
            if all(np.linalg.norm(turned - other) > SAME_TURN for other in tried):
                tried.append(turned)
        found = sorted(map(self.best, tried), key=lambda each: -each[0])
        return [matrix for _, matrix in found[:count]]
