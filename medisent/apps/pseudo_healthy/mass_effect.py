"""How far a lesion has pushed the tissue around it, judged by the symmetry that it has broken."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage, signal

from medisent.apps.pseudo_healthy.symmetry import Reflection, typical_around
from medisent.fields import integrate

#: The logarithms of the factors by which a lesion's area may have swollen.
GROWTHS = np.arange(0, 1, 0.1)
#: What a unit of growth must add to the correlation of the two sides. Bodies are uneven anyway.
PRICE = 0.05
#: An organ whose sides correlate less even then has no symmetry to go by.
LEAST_SYMMETRY = 0.2
#: Tissue moves freely from so far inside its organ on. At the edge, such as the skull, it stays.
FREE_MM = 10.0


def organ_of(image: np.ndarray, lesion: np.ndarray) -> np.ndarray:
    """Return the tissue that the lesion lies in, with the cavities that it holds in each slice."""
    typical = typical_around(image, lesion)
    alike = np.abs(ndimage.gaussian_filter(image, (0.5, 0.5, 0)) - typical) < 0.45 * typical
    organ = np.zeros_like(lesion)
    for z in np.flatnonzero(lesion.any((0, 1))):
        broad = ndimage.binary_opening(alike[..., z] | lesion[..., z], iterations=2)
        joined = ndimage.binary_propagation(lesion[..., z], mask=broad | lesion[..., z])
        organ[..., z] = ndimage.binary_fill_holes(ndimage.binary_closing(joined, iterations=2))
    return organ


def outflow(lesion: np.ndarray, organ: np.ndarray, spacing_mm: Sequence[float]) -> np.ndarray:
    """Return the in-plane velocity `(2, x, y, z)` of tissue, as each of a lesion's voxels swells.

    Tissue keeps its volume, so each voxel's push falls with the distance from it.
    """
    offsets = np.stack(np.meshgrid(*(np.arange(1 - n, n) for n in organ.shape[:2]), indexing="ij"))
    pushes = offsets / (2 * np.pi * np.square(offsets).sum(0).clip(min=1))
    sources = ndimage.gaussian_filter(lesion.astype(np.float32), (1, 1, 0.5), truncate=2)
    velocity = np.zeros((2, *organ.shape), np.float32)
    for z in np.flatnonzero(organ.any((0, 1))):
        depth = ndimage.distance_transform_edt(organ[..., z], spacing_mm[:2]) - spacing_mm[0]
        freedom = (depth / FREE_MM).clip(0, 1)
        for axis, push in enumerate(pushes):
            velocity[axis, ..., z] = freedom * signal.fftconvolve(push, sources[..., z], "valid")
    return velocity


def followed(velocity: np.ndarray) -> np.ndarray:
    """Return where a velocity takes each voxel in unit time, less where it began."""
    slices = torch.from_numpy(velocity).float().movedim(3, 0)
    return integrate(slices).movedim(0, 3).numpy()


def pulled_back(image: np.ndarray, field: np.ndarray, order: int = 3) -> np.ndarray:
    """Give each voxel p of `(x, y, z)` the value at p + field(p). Cubic splines keep the grain."""
    made, places = image.astype(np.float32), np.indices(image.shape[:2])
    for z in np.flatnonzero(field.any((0, 1, 2))):
        moved = ndimage.map_coordinates(
            made[..., z], places + field[..., z], order=order, mode="nearest"
        )
        made[..., z] = np.where(field[..., z].any(0), moved, made[..., z])
    return made


def mass_effect(
    image: np.ndarray, lesion: np.ndarray, reflection: Reflection, spacing_mm: Sequence[float]
) -> np.ndarray:
    """Return `(2, x, y, z)`: how many voxels from its healthy place each piece of tissue now lies.

    Of all `GROWTHS`, it is the one whose undoing makes the tissue most like its mirror image.
    """
    field, sick = np.zeros((2, *image.shape), np.float32), lesion.any((0, 1))
    image, lesion = image[..., sick], lesion[..., sick]
    velocity = outflow(lesion, organ := organ_of(image, lesion), spacing_mm)
    known = organ & ~ndimage.maximum_filter(lesion, (3, 3, 1))
    speed = np.hypot(*velocity)
    weights = (speed + reflection.apply(speed)) * known * (reflection.apply(known) > 0.99)
    if not weights.any():
        return field
    detail = _detail(image, known)

    def symmetry(growth: float) -> float:
        undone = pulled_back(detail, followed(growth * velocity), order=1)
        pair = undone.ravel(), reflection.apply(undone).ravel()
        (first, both), (_, second) = np.cov(*pair, aweights=weights.ravel(), ddof=0)
        return both / np.sqrt(first * second + 1e-12) - PRICE * growth

    if symmetry(best := max(GROWTHS, key=symmetry)) >= LEAST_SYMMETRY:
        field[..., sick] = followed(best * velocity)
    return field


def _detail(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return the folds and cavities, with no broad shading and no glow of the lesion."""
    near, far = (
        ndimage.gaussian_filter(image * known, (sigma, sigma, 0))
        / ndimage.gaussian_filter(known.astype(np.float32), (sigma, sigma, 0)).clip(min=1e-3)
        for sigma in (1, 4)
    )
    return near - far
