"""The pairs of the registration benchmark: real scans, displaced by known transforms.

The `tune` pairs come from the validation subjects and the first of the two `ms` subjects, and the
`report` pairs from the test subjects and the second. The truth takes each data set's own alignment
as exact, so errors include any real misalignment of a subject's scans.
"""

import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation

import medisent
from medisent import Volume
from medisent.data.manifests.manifest import read_manifest
from medisent.io.resample import resample

SPLITS = {"tune": "val", "report": "test"}
TURN_DEGREES, SHIFT_MM, WARP_MM, SLAB_MM = 12, 15, 3.0, 26


class Pair(NamedTuple):
    """`truth` is the field on the fixed grid, or None for unrelated scans. `tumour` is moving's."""

    name: str
    group: str
    moving: Volume
    fixed: Volume
    truth: np.ndarray | None
    tumour: Volume | None = None


def bumps(points, random):
    """Twelve Gaussian pushes, 20 to 35 mm wide."""
    centres = random.uniform(points.min((0, 1, 2)), points.max((0, 1, 2)), (12, 3)) * 0.8
    return sum(
        np.exp(
            -np.square(points - centre).sum(-1, keepdims=True) / (2 * random.uniform(20, 35) ** 2)
        )
        * random.normal(size=3)
        for centre in centres
    )


def ripples(points, random):
    """Six plane waves in any direction, 80 to 160 mm long."""
    ways = Rotation.random(6, rng=random).apply([1, 0, 0])
    return sum(
        np.sin(points @ way * 2 * np.pi / random.uniform(80, 160) + random.uniform(0, 7))[..., None]
        * random.normal(size=3)
        for way in ways
    )


def spline(points, random):
    """A cubic spline through 5 random control points along each axis."""
    zoom = np.divide(points.shape[:3], 5)
    return np.stack([ndimage.zoom(random.normal(size=(5, 5, 5)), zoom) for _ in range(3)], -1)


WARPS = bumps, ripples, spline


def known_transform(scan, body, warp, random):
    """Return a field in mm. Its warp moves the body by `WARP_MM` on average."""
    indices = np.moveaxis(np.indices(scan.array.shape), 0, -1)
    points = (indices - (np.array(scan.array.shape) - 1) / 2) @ scan.affine[:3, :3].T
    field = warp(points, random)
    field *= WARP_MM / np.linalg.norm(field, axis=-1)[body].mean()
    turn = Rotation.from_euler("xyz", random.uniform(-1, 1, 3) * TURN_DEGREES, degrees=True)
    shift = Rotation.random(rng=random).apply([random.uniform(0.5, 1) * SHIFT_MM, 0, 0])
    return ((points + field) @ turn.as_matrix().T + shift - points).astype(np.float32)


def body_of(array):
    low, high = np.percentile(array, (0.5, 99.5))
    return ndimage.binary_fill_holes(array > low + 0.1 * (high - low), np.ones((3, 3, 1)))


def points_of(scan):
    return apply_affine(scan.affine, np.moveaxis(np.indices(scan.array.shape), 0, -1))


def scored_region(pair):
    """The body in the fixed scan, where the moving scan's view truly covers it."""
    ones = Volume(np.ones(pair.moving.array.shape, np.uint8), pair.moving.affine)
    covered = resample(ones, pair.fixed.array.shape, pair.fixed.affine, pair.truth, nearest=True)
    return body_of(pair.fixed.array) & (covered > 0)


def cut(scan, axis, start, count):
    affine = scan.affine.copy()
    affine[:3, 3] += start * affine[:3, axis]
    return Volume(scan.array.take(range(start, start + count), axis), affine)


def slab(scan, height):
    """Return `SLAB_MM` of slices about a share of the scan's height."""
    count = round(SLAB_MM / scan.spacing_mm[2])
    return cut(scan, 2, round(height * scan.array.shape[2] - count / 2), count)


def part(scan, axis, *, last=False):
    """Return the first or the last 40% along an axis."""
    count = round(0.4 * scan.array.shape[axis])
    return cut(scan, axis, last * (scan.array.shape[axis] - count), count)


def aligned(moving, fixed, random):
    return moving, fixed, np.zeros((*fixed.array.shape, 3), np.float32)


def warped(moving, fixed, random):
    """Resample the fixed scan by a turn, a shift and a smooth warp."""
    truth = known_transform(fixed, body_of(fixed.array), WARPS[random.integers(3)], random)
    array = resample(fixed, fixed.array.shape, fixed.affine, truth, outside=fixed.array.min())
    return moving, replace(fixed, array=array), truth


def offset(moving, fixed, random, degrees=(0, 0, 0)):
    """Turn and shift the moving scan's header, after a further turn by `degrees`."""
    turn = Rotation.from_euler("xyz", random.uniform(-1, 1, 3) * TURN_DEGREES, degrees=True)
    matrix, centre = np.eye(4), points_of(moving).mean((0, 1, 2))
    matrix[:3, :3] = (turn * Rotation.from_rotvec(degrees, degrees=True)).as_matrix()
    shift = Rotation.random(rng=random).apply([random.uniform(1, 2) * SHIFT_MM, 0, 0])
    matrix[:3, 3] = centre - matrix[:3, :3] @ centre + shift
    truth = (apply_affine(matrix, points := points_of(fixed)) - points).astype(np.float32)
    return Volume(moving.array, matrix @ moving.affine), fixed, truth


def unrelated(moving, fixed, random):
    """Lay the centres together, so that the headers give nothing away."""
    affine = moving.affine.copy()
    affine[:3, 3] += points_of(fixed).mean((0, 1, 2)) - points_of(moving).mean((0, 1, 2))
    return Volume(moving.array, affine), fixed, None


def subjects(data, name, split, modalities):
    """Return each subject's scans by modality, with its `label`, if it has all the modalities."""
    found = {}
    for row in read_manifest(data / name / "manifest.csv"):
        if row.split == split:
            found.setdefault(row.subject, {"label": row.label})[row.modality] = row.image
    return [
        (subject, {key: medisent.read_volume(path) for key, path in paths.items()})
        for subject, paths in found.items()
        if set(modalities) <= set(paths)
    ]


def _pair(name, group, displace, moving, fixed, tumour=None, **options):
    random = np.random.default_rng(zlib.crc32(f"{group} {name}".encode()))
    return Pair(name, group, *displace(moving, fixed, random, **options), tumour)


def pairs(data, use):
    """Yield the pairs to `tune` on, or to `report` on, from the folder of the four data sets."""
    split = SPLITS[use]
    name, brain = subjects(data, "ms", "test", ["t1", "flair"])[use == "report"]
    gliomas = subjects(data, "lgg", split, ["t1", "flair"])
    gliomas = [gliomas[n * len(gliomas) // 6] for n in range(6)]  # of all the hospitals
    limbs = subjects(data, "sarcoma", split, ["ct", "pet", "t1"])
    heads = subjects(data, "openkbp", split, ["ct"])[:4]

    t1, flair = brain["t1"], brain["flair"]
    for draw in range(3):
        yield _pair(f"{name} {draw}", "whole brain", warped, t1, flair)
    for name_, scans in gliomas:
        yield _pair(name_, "whole brain", warped, scans["t1"], scans["flair"])
    for name_, scans in limbs:
        yield _pair(f"{name_} ct-t1", "whole limb", warped, scans["ct"], scans["t1"])
        yield _pair(f"{name_} pet-ct", "whole limb", warped, scans["pet"], scans["ct"])

    for height in (0.2, 0.4, 0.6, 0.8):
        yield _pair(f"{name} {height} in place", "slab", aligned, slab(t1, height), flair)
        yield _pair(f"{name} {height}", "slab", offset, slab(t1, height), flair)
    yield _pair(f"{name} fixed slab", "slab", offset, t1, slab(flair, 0.5))
    for (name_, scans), height in zip(gliomas, (0.35, 0.5, 0.65), strict=False):
        yield _pair(name_, "slab", offset, slab(scans["t1"], height), scans["flair"])

    for axis in (1, 2):
        yield _pair(f"{name} {axis}", "partial", offset, part(t1, axis, last=True), flair)
    for axis, (name_, scans) in enumerate(gliomas[3:]):
        yield _pair(name_, "partial", offset, part(scans["t1"], axis), scans["flair"])
    for n, (name_, scans) in enumerate(heads):
        noise = np.random.default_rng(n).normal(0, 20, (ct := scans["ct"]).array.shape)
        noisy = Volume(np.where(ct.array > ct.array.min(), ct.array + noise, ct.array), ct.affine)
        yield _pair(name_, "partial", offset, part(noisy, 2, last=n % 2 == 1), ct)

    turned = [(name, brain), (name, brain), *gliomas[:2]]
    turns = (0, 0, 180), (90, 0, 0), (0, 180, 0), (0, 0, 60)
    for (name_, scans), degrees in zip(turned, turns, strict=True):
        both = scans["t1"], scans["flair"]
        yield _pair(f"{name_} {max(degrees)}", "turned", offset, *both, degrees=degrees)

    yield _pair(name, "aligned", aligned, t1, flair)
    for name_, scans in gliomas[::2]:
        yield _pair(name_, "aligned", aligned, scans["t1"], scans["flair"], scans["label"])
    for name_, scans in limbs:
        for moving, fixed in (("pet", "ct"), ("ct", "t1"), ("pet", "t1")):
            given = scans[moving], scans[fixed], scans["label"]
            yield _pair(f"{name_} {moving}-{fixed}", "aligned", aligned, *given)

    for n, (name_, scans) in enumerate(limbs):
        modality, (other, glioma) = ("t1", "ct", "pet")[n % 3], gliomas[n]
        yield _pair(f"{name_} {other}", "unrelated", unrelated, scans[modality], glioma["flair"])
        modality = ("pet", "t1", "ct")[n % 3]
        other, head = (heads[n][0], heads[n][1]["ct"]) if n < len(heads) else (name, t1)
        yield _pair(f"{other} {name_}", "unrelated", unrelated, head, scans[modality])


def warped_limbs(data, use, moving, fixed):
    """Yield each sarcoma subject's scans of two modalities, under four known transforms."""
    for name, scans in subjects(data, "sarcoma", SPLITS[use], [moving, fixed]):
        for draw in range(4):
            yield _pair(f"{name} {draw}", f"{moving}-{fixed}", warped, scans[moving], scans[fixed])
