"""Registration with no training: rigid, affine and deformable stages, from coarse to fine."""

from typing import Literal, get_args

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from medisent.apps.registration.levels import Level, transformed
from medisent.apps.registration.result import Registration, load_pair
from medisent.apps.registration.scan import Scan
from medisent.apps.registration.stages import Waves, fit_matrix
from medisent.data.orientation import Orientation
from medisent.engine.devices import choose_device
from medisent.errors import SettingsError, suggest
from medisent.io.volume import PathLike, Volume

Kind = Literal["rigid", "affine", "deformable"]
#: The voxels of the coarsest level and, at most, of the finest.
FEWEST_VOXELS, MOST_VOXELS = 5_000, 600_000
#: Beside the headers' and the centres', starts are tried that are turned by so many degrees.
TURN_DEGREES = 20
#: Each stage's most steps, at the finest level and at the others.
STEPS = {"rigid": (6, 15), "affine": (4, 8), "deformable": (4, 10)}


def register(
    moving: PathLike | Volume,
    fixed: PathLike | Volume,
    *,
    transform: Kind = "deformable",
    device: str = "auto",
) -> Registration:
    """Align one 3D scan with another, of any contrast and grid. It needs no trained model.

    Args:
        moving: A path, a volume, or an image of another library.
        fixed: Likewise. Results are on its grid.
        transform: The last stage: `rigid`, `affine` or `deformable`.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
    """
    if transform not in (kinds := get_args(Kind)):
        raise SettingsError(f"There is no transform {transform!r}. {suggest(transform, kinds)}")
    pair = load_pair(moving, fixed)
    return Registration.of(*pair, find_displacement(*pair, transform, choose_device(device)))


def levels_of(moving: Scan, fixed: Scan, device: torch.device) -> list[Level]:
    """Return the scans from coarse to fine. The finest is no finer than the coarser scan."""

    def voxel_for(count: int) -> float:
        sizes = min(fixed.steps) * 1.05 ** np.arange(300)
        shapes = np.clip(fixed.extent_mm / sizes[:, None], 1, fixed.image.shape)
        return float(sizes[np.argmax(shapes.prod(1) <= count)])

    finest = max(voxel_for(MOST_VOXELS), min(moving.steps))
    is_flat = min(fixed.image.shape) < 4
    coarsest = max(voxel_for(FEWEST_VOXELS // (5 if is_flat else 1)), finest)
    sizes = np.geomspace(coarsest, finest, 1 + int(np.ceil(np.log2(coarsest / finest) - 0.1)))
    return [Level(moving, fixed, float(size), device) for size in sizes]


def _starts(level: Level) -> list[np.ndarray]:
    """Scans of one exam line up by their headers; those of two may be anywhere."""
    by_headers = np.linalg.solve(level.moving.to_world, level.fixed.to_world)
    starts, turns = [by_headers], TURN_DEGREES * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
    for turn in Rotation.from_rotvec(turns, degrees=True).as_matrix():
        start = np.eye(4)
        start[:3, :3] = by_headers[:3, :3] @ turn
        start[:3, 3] = level.moving.centre_of_mass() - start[:3, :3] @ level.fixed.centre_of_mass()
        starts.append(start)
    return starts


@torch.inference_mode()
def find_displacement(
    moving: Volume, fixed: Volume, kind: Kind, device: torch.device
) -> np.ndarray:
    """Return `(x, y, z, 3)` on the fixed grid, in RAS and mm, so that p + u matches p."""
    scans = Scan.of(moving), Scan.of(fixed)
    levels = levels_of(*scans, device)

    def steps(stage: str, level: Level) -> int:
        return STEPS[stage][level is not levels[-1] or len(levels) == 1]

    first, second = levels[0], levels[min(1, len(levels) - 1)]
    found = [
        fit_matrix(first, start, steps("rigid", first), rigid=True) for start in _starts(first)
    ]
    matrix = max(found, key=second.similarity)
    for level in levels[1:] if kind == "rigid" else [second]:
        matrix = fit_matrix(level, matrix, steps("rigid", level), rigid=True)
    for level in {"rigid": [], "affine": levels[1:] or levels, "deformable": [second]}[kind]:
        matrix = fit_matrix(level, matrix, steps("affine", level), rigid=False)

    points = scans[1].points().to(device)
    moved = points
    if kind == "deformable":
        waves = Waves(levels[-1])
        amplitudes = points.new_zeros(3, *waves.counts)
        for level in levels[1:] or levels:
            amplitudes = waves.fit(level, matrix, amplitudes, steps("deformable", level))
        moved = points + waves.field(amplitudes, points.shape[1:])
    moved = transformed(scans[0].to_world @ matrix, moved)
    shifts = (moved - transformed(scans[1].to_world, points)).cpu().numpy()
    return np.stack(list(map(Orientation.of(fixed).undo, shifts)), -1)
