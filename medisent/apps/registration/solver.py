"""The stages of a registration, each of which is kept only if the scans clearly favour it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medisent.apps.registration.evidence import Distinctness, MutualInformation
from medisent.apps.registration.levels import Level, transformed, voxel_sizes
from medisent.apps.registration.scan import Scan, grid_points
from medisent.apps.registration.search import MIRRORS, TURNS, ShiftSearch
from medisent.apps.registration.stages import Waves, fit_matrix
from medisent.errors import ImageError
from medisent.io.resample import resample
from medisent.io.volume import Volume

Kind = Literal["rigid", "affine", "deformable"]
#: How many of the search's starts are fitted at the coarsest level, and how many at the next.
STARTS, FINALISTS = 8, 2
#: Each stage's most steps, at the finest level and at the others.
STEPS = {"rigid": (4, 10), "affine": (4, 6), "deformable": (4, 8)}
#: A stage is kept if mutual information rises by at least this share, beyond its uncertainty.
CLEAR_GAIN = 0.03
#: An alignment of lower distinctness may be chance: the search takes unrelated scans up to 5.
DISTINCT = 6.0
#: A scan that was moved is flagged below the first distinctness. Below the second, it is flagged
#: unless the move also raised mutual information by `STRONG_GAIN`.
BARELY, WEAK, STRONG_GAIN = 7.0, 10.0, 0.25
#: The weight of changes of volume at a distinctness of `DISTINCT`. It falls with the square of it.
INCOMPRESSIBILITY = 50.0

NO_MATCH = (
    "No alignment of the two scans stands out from wrong ones: the distinctness is {:.1f}, and "
    f"{DISTINCT:g} is needed. {{}} Check that both scans show the same part of the same body."
)
UNMOVED = "The moving scan was left where its header puts it."
GUESSED = "The headers give no overlap, so the result is the best guess."
WEAK_MATCH = (
    f"The two scans match only weakly: the distinctness is {{:.1f}}, under {WEAK:g}. The result "
    "may be several millimetres off, so look at it before you use it."
)
MIRRORED = (
    "The scans match clearly better if one is mirrored, which registration never does. One "
    "header probably has a reversed axis, such as left for right: correct it and register again."
)


class Solution(NamedTuple):
    """An alignment, with the evidence for it. `Registration` describes the attributes."""

    displacement_mm: np.ndarray
    matrix: np.ndarray
    stages: dict[str, bool]
    distinctness: float
    flags: tuple[str, ...]


class _LinearStages:
    """Rigid and affine fits, on the grid of the smaller scan, since a slab may lie anywhere.

    Matrices go from that scan's frame to the other's, until `in_world`.
    """

    def __init__(self, moving: Scan, fixed: Scan, device: torch.device) -> None:
        self.is_swapped = moving.tissue_ml < 0.8 * fixed.tissue_ml
        self.scans = (fixed, moving) if self.is_swapped else (moving, fixed)
        self.has_learnt = len(moving.learnt) > 0
        self.sizes, self.device = voxel_sizes(*self.scans), device
        # The search takes MIND alone: a learnt code does not turn with its scan.
        large, small = (scan._replace(learnt=scan.learnt[:0]) for scan in self.scans)
        self.first, self.second = (
            Level(large, small, self.sizes[min(n, len(self.sizes) - 1)], device) for n in (0, 1)
        )
        self.headers = np.linalg.solve(self.scans[0].to_world, self.scans[1].to_world)
        self.information = MutualInformation(*self.scans, device)
        self.distinctness, self.search = Distinctness(*self.scans, device), ShiftSearch(self.first)

    def in_world(self, matrix: np.ndarray) -> np.ndarray:
        """Return a matrix in RAS, from the fixed scan to the moving one."""
        if matrix is self.headers:
            return np.eye(4)
        world = self.scans[0].to_world @ matrix @ np.linalg.inv(self.scans[1].to_world)
        return np.linalg.inv(world) if self.is_swapped else world

    def searched(self) -> np.ndarray:
        """Return the best of the rigid fits from the headers and from the best starts."""
        starts = self.search.starts(TURNS, [self.headers], STARTS)
        near, *others = (self._rigid(self.first, start) for start in [self.headers, *starts])
        finalists = [near]
        for matrix in sorted(others, key=self.second.similarity, reverse=True)[:FINALISTS]:
            if all(self._apart_mm(matrix, other) > self.first.voxel_mm / 2 for other in finalists):
                finalists.append(matrix)
        fitted = [self._rigid(self.second, each) for each in finalists]
        # Similarity alone would pull two views together, and distinctness may favour a sliver.
        return max(
            fitted, key=lambda m: self.second.similarity(m) * max(self.distinctness.of(m), 0)
        )

    def is_mirrored(self, matrix: np.ndarray) -> bool:
        """Say whether a mirror image matches clearly better than the rigid `matrix`."""
        mirrored = self._rigid(
            self.first, self.search.starts(MIRRORS, [self.headers, matrix], 1)[0]
        )
        if self.first.similarity(mirrored) < 0.9 * self.first.similarity(matrix):
            return False
        mirrored = self._rigid(self.second, mirrored)
        is_distinct = self.distinctness.of(mirrored) > max(DISTINCT, self.distinctness.of(matrix))
        return is_distinct and self.information.gain(matrix, mirrored) > CLEAR_GAIN

    def refined(self, matrix: np.ndarray, stage: str, sizes: list[float]) -> np.ndarray:
        """Fit a `rigid` or an `affine` matrix at each of these voxel sizes."""
        for size in sizes:
            is_coarse = size == self.second.voxel_mm
            is_built = is_coarse and not self.has_learnt
            level = self.second if is_built else Level(*self.scans, size, self.device)
            steps = STEPS[stage][is_coarse]
            matrix = fit_matrix(level, matrix, steps, rigid=stage == "rigid")
        return matrix

    def _rigid(self, level: Level, matrix: np.ndarray) -> np.ndarray:
        return fit_matrix(level, matrix, STEPS["rigid"][1], rigid=True)

    def _apart_mm(self, a: np.ndarray, b: np.ndarray) -> float:
        return float(transformed(a - b, self.first.points).norm(dim=0).mean())


def _able(device: torch.device) -> torch.device:
    """Return a device that has float64 and 3D sampling; Apple's GPU has neither."""
    return torch.device("cpu") if device.type == "mps" else device


@torch.inference_mode()
def solve(
    moving: Volume,
    fixed: Volume,
    kind: Kind,
    device: torch.device,
    learnt: Sequence[Tensor | None] = (None, None),
) -> Solution:
    """Align two 3D scans by the stages up to `kind`, or leave them as their headers have them.

    `learnt` has a trained run's content code of each scan, which the stages match beside MIND.
    """
    _check_planes(moving, fixed)
    scans, device = (Scan.of(moving, learnt[0]), Scan.of(fixed, learnt[1])), _able(device)
    linear = _LinearStages(*scans, device)
    headers, gain, distinctness = linear.headers, linear.information.gain, linear.distinctness.of

    found = linear.searched()
    flags = [MIRRORED] * linear.is_mirrored(found)
    coarse, finer = [linear.second.voxel_mm], linear.sizes[2:]
    rigid = linear.refined(found, "rigid", coarse * linear.has_learnt + finer)
    # Distinctness peaks where MIND fits best, which a learnt code may rightly move away from.
    rigid_score = max(distinctness(rigid), distinctness(found) * linear.has_learnt)
    # Headers that are far off may leave too little shared tissue to compare the two alignments on.
    is_far_off = distinctness(headers) < min(rigid_score / 2, DISTINCT)
    stages = {"rigid": is_far_off or gain(headers, rigid) > CLEAR_GAIN}
    matrix = rigid if stages["rigid"] else headers
    if kind != "rigid":
        # A deformation corrects what the finer levels would, and they take the most time.
        affine = linear.refined(matrix, "affine", coarse + finer * (kind == "affine"))
        # One body has one size, so a change of volume must gain as large a share again.
        scale = abs(np.linalg.det(affine) / np.linalg.det(matrix))
        stages["affine"] = bool(gain(matrix, affine) > CLEAR_GAIN + abs(np.log(scale)))
        matrix = affine if stages["affine"] else matrix

    score = rigid_score if matrix is rigid else distinctness(matrix)
    if score < DISTINCT:
        overlaps, score = _views_overlap(moving, fixed), max(score, distinctness(headers))
        if score < DISTINCT:
            flags.append(NO_MATCH.format(score, UNMOVED if overlaps else GUESSED))
        matrix, stages = headers if overlaps else rigid, dict.fromkeys(stages, False)
        stages["rigid"] = not overlaps
    is_match = score >= DISTINCT
    world, deformation = linear.in_world(matrix), None
    if kind == "deformable":
        deformation = _deformation(*scans, world, score, device) if is_match else None
        stages["deformable"] = deformation is not None
    if is_match and score < WEAK and any(stages.values()):
        is_confirmed = score >= BARELY and gain(headers, matrix) > STRONG_GAIN
        flags += [] if is_confirmed else [WEAK_MATCH.format(score)]
    displacement_mm = _displacement_mm(fixed, world, deformation, device)
    return Solution(displacement_mm, world, stages, score, tuple(flags))


@torch.inference_mode()
def judged(
    moving: Volume, fixed: Volume, displacement_mm: np.ndarray, device: torch.device
) -> Solution:
    """Return a field that was found elsewhere, flagged if its match is no better than chance."""
    array = resample(moving, fixed.array.shape, fixed.affine, displacement_mm, outside=np.nan)
    warped = Volume(np.nan_to_num(array, nan=moving.array.min()), fixed.affine)
    scans = Scan.of(warped), Scan.of(fixed)
    score = Distinctness(*scans, _able(device)).of(
        np.linalg.solve(*(scan.to_world for scan in scans))
    )
    flags = [NO_MATCH.format(score, "The network's field was applied even so.")] * (
        score < DISTINCT
    )
    return Solution(displacement_mm, np.eye(4), {"deformable": True}, score, tuple(flags))


def _check_planes(moving: Volume, fixed: Volume) -> None:
    """Refuse two single slices whose planes part by over half a slice within the fixed scan."""
    if 1 not in moving.array.shape or 1 not in fixed.array.shape:
        return
    across = moving.array.shape.index(1)
    slopes = np.linalg.solve(moving.affine, fixed.affine)[across, :3]
    if np.abs(slopes) @ (np.array(fixed.array.shape) - 1) > 1:
        raise ImageError(
            "Both scans are single slices, and their planes are not parallel, so they show too "
            "little to align them in 3D. Register one to the whole volume of the other. If they "
            "show the same plane, give both the same orientation in their headers."
        )


def _views_overlap(moving: Volume, fixed: Volume) -> bool:
    """Say whether the headers place any voxel of the fixed scan within the moving scan's grid."""
    view = Volume(np.ones(moving.array.shape, np.uint8), moving.affine)
    return bool(resample(view, fixed.array.shape, fixed.affine, nearest=True).any())


def _deformation(
    moving: Scan, fixed: Scan, world: np.ndarray, distinctness: float, device: torch.device
) -> tuple[Scan, Tensor] | None:
    """Return the part of the fixed scan in view and its field, if that clearly improves `world`."""
    fixed = fixed.around(moving, np.linalg.solve(world @ fixed.to_world, moving.to_world))
    matrix = np.linalg.solve(moving.to_world, world @ fixed.to_world)
    sizes, information = voxel_sizes(moving, fixed), MutualInformation(moving, fixed, device)
    waves = Waves(fixed, sizes[-1], INCOMPRESSIBILITY * (DISTINCT / distinctness) ** 2, device)
    amplitudes = torch.zeros(3, *waves.counts, device=device)
    # A match too weak to be sure of six parameters hardly supports thousands.
    needed = CLEAR_GAIN if distinctness >= WEAK else STRONG_GAIN
    for size in sizes[1:] or sizes:
        steps = STEPS["deformable"][size != sizes[-1] or len(sizes) == 1]
        amplitudes = waves.fit(Level(moving, fixed, size, device), matrix, amplitudes, steps)
        if size in sizes[-2:]:  # the finest level is not worth its time after a clear loss
            gain = information.gain(matrix, matrix, waves.field(amplitudes, information.shape))
            if gain <= (needed if size == sizes[-1] else -0.01):
                return None
    return fixed, waves.field(amplitudes, fixed.image.shape)


def _displacement_mm(
    fixed: Volume, world: np.ndarray, deformation: tuple[Scan, Tensor] | None, device: torch.device
) -> np.ndarray:
    """Return `(x, y, z, 3)` in RAS. Beyond its part of the scan, a field goes on as at its edge."""
    shape, to_world = fixed.array.shape, fixed.affine.copy()
    to_world[:, 3] = fixed.affine @ [*((np.array(shape) - 1) / 2), 1]
    voxels = grid_points(shape, [1, 1, 1], device)
    shifts = transformed((world - np.eye(4)) @ to_world, voxels)
    if deformation is not None:
        part, field = deformation
        to_unit = np.diag([*(2 / part.extent_mm), 1]) @ np.linalg.solve(part.to_world, to_world)
        grid = transformed(to_unit[[2, 1, 0]], voxels).movedim(0, -1)[None]
        field = transformed(world @ part.to_world @ np.diag([1, 1, 1, 0]), field)[None]
        shifts += functional.grid_sample(field, grid, padding_mode="border", align_corners=False)[0]
    return shifts.movedim(0, -1).contiguous().cpu().numpy()
