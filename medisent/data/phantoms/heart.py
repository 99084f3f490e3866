"""A synthetic short-axis cine, as four vendors' scanners might image it. It is no real anatomy."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from medisent.io.tables import write_csv
from medisent.io.volume import Volume
from medisent.progress import track

CLASSES = {"rv": 1, "myo": 2, "lv": 3}
AIR, LUNG, MUSCLE, FAT, LIVER, BLOOD, MYOCARDIUM = range(7)
FIELD_MM = 256.0
SLICES, SLICE_MM = 8, 10.0


class Vendor(NamedTuple):
    """A scanner. `signal` is the brightness of each tissue, from air to myocardium."""

    spacing_mm: float
    signal: tuple[float, ...]
    gamma: float
    blur_mm: float
    noise: float
    shading: float
    scale: float


VENDORS = {
    "A": Vendor(2.0, (0, 0.04, 0.22, 0.85, 0.33, 0.90, 0.24), 1.0, 1.3, 0.020, 0.15, 400),
    "B": Vendor(1.8, (0, 0.06, 0.30, 0.60, 0.42, 0.95, 0.30), 0.7, 1.0, 0.012, 0.25, 1800),
    "C": Vendor(2.2, (0, 0.05, 0.26, 1.00, 0.30, 0.75, 0.27), 1.3, 1.8, 0.030, 0.10, 250),
    "D": Vendor(1.9, (0, 0.08, 0.34, 0.72, 0.48, 0.85, 0.36), 1.15, 1.5, 0.035, 0.30, 900),
}


def phantom_anatomy(seed: int, contraction: float, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each voxel's tissue and class."""
    random = np.random.default_rng([seed, 0])
    draw = random.uniform
    axis = (np.arange(size) + 0.5) * FIELD_MM / size - FIELD_MM / 2
    x, y, depth = np.meshgrid(axis, axis, np.linspace(0, 1, SLICES), indexing="ij")
    x, y = (along + 3 * _smooth(random, x.shape, 4) for along in (x, y))
    turn = draw(-0.5, 0.5)
    x, y = x * np.cos(turn) - y * np.sin(turn), x * np.sin(turn) + y * np.cos(turn)

    def inside(cx: float, cy: float, rx: float | np.ndarray, ry: float | np.ndarray) -> np.ndarray:
        return ((x - cx) / np.maximum(rx, 0.01)) ** 2 + ((y - cy) / np.maximum(ry, 0.01)) ** 2 < 1

    tissue, label = np.full(x.shape, AIR), np.zeros(x.shape, np.uint8)
    wide, deep, fat = draw(108, 122), draw(88, 102), draw(4, 10)
    tissue[inside(0, 0, wide, deep)] = FAT
    tissue[inside(0, 0, wide - fat, deep - fat)] = MUSCLE
    chest = inside(0, 0, wide - fat - 11, deep - fat - 11)
    tissue[chest] = LUNG
    tissue[chest & (_smooth(random, x.shape, 40) > 2.2)] = BLOOD  # vessels of the lung
    tissue[chest & inside(draw(20, 45), -72, 75, 28 + 28 * depth)] = LIVER
    for cx, cy, radius, kind in [(-12.0, -58.0, 11.0, BLOOD), (-52, -48, draw(9, 16), MUSCLE)]:
        tissue[chest & inside(cx, cy, radius + 3, radius + 3)] = FAT
        tissue[chest & inside(cx, cy, radius, radius)] = kind

    cx, cy, oval = draw(-24, -10), draw(6, 18), draw(0.9, 1.1)
    relaxed = draw(21, 31) * np.sqrt(np.maximum(1 - (depth / draw(1.0, 1.1)) ** 2.5, 0))
    outer = relaxed + draw(6, 10)
    cavity = relaxed * (1 - contraction * draw(0.18, 0.4))
    wall = np.sqrt(outer**2 - relaxed**2 + cavity**2)  # muscle keeps its area as it contracts
    right = outer * draw(0.85, 1.1) * (1 - 0.22 * contraction) * (1 - 0.35 * depth) * (depth < 0.9)
    rx, ry = cx + draw(19, 26), cy + draw(2, 10)
    heart = inside(cx, cy, wall * oval + 4, wall + 4) | inside(rx, ry, right + 6, 1.1 * right + 6)
    tissue[heart & (_smooth(random, x.shape, 10) > -0.3)] = FAT
    tissue[inside(rx, ry, right + 3, 1.1 * right + 3)] = MYOCARDIUM
    for name, kind, region in [
        ("rv", BLOOD, inside(rx, ry, right, 1.1 * right)),
        ("myo", MYOCARDIUM, inside(cx, cy, wall * oval, wall)),
        ("lv", BLOOD, inside(cx, cy, cavity * oval, cavity)),
    ]:
        tissue[region], label[region] = kind, CLASSES[name]
    for angle in (draw(2.0, 2.6), draw(3.6, 4.3)):  # papillary muscles count as blood pool
        offset = np.hypot(
            x - cx - 0.65 * cavity * np.cos(angle), y - cy - 0.65 * cavity * np.sin(angle)
        )
        tissue[(offset < 4.5 * np.sin(np.pi * depth)) & (label == CLASSES["lv"])] = MYOCARDIUM
    return tissue, label


def _smooth(random: np.random.Generator, shape: tuple[int, ...], cells: int) -> np.ndarray:
    """Return a smooth field with values of about -1 to 1, and about `cells` bumps across."""
    coarse = random.normal(size=(cells, cells, max(cells // 4, 2)))
    slices = ndimage.zoom(coarse, (1, 1, shape[2] / coarse.shape[2]), order=1)
    zoomed = [ndimage.zoom(plane, shape[0] / cells, order=2) for plane in np.moveaxis(slices, 2, 0)]
    return np.stack(zoomed, axis=-1)


def cine_phantom(seed: int, vendor: str, contraction: float) -> tuple[Volume, Volume]:
    """Return one subject's image and label, on an oblique grid.

    Args:
        seed: Fixes the subject's anatomy, whatever the vendor and phase.
        vendor: A key of `VENDORS`.
        contraction: 0 at end diastole, and 1 at end systole.
    """
    scanner, random = VENDORS[vendor], np.random.default_rng([seed, 1])
    size = round(FIELD_MM / scanner.spacing_mm)
    step_mm = FIELD_MM / size
    tissue, label = phantom_anatomy(seed, contraction, size)
    signal = (np.array(scanner.signal) * random.uniform(0.9, 1.1, len(scanner.signal)))[tissue]
    signal *= 1 + 0.08 * _smooth(random, tissue.shape, 24)
    signal *= np.exp(scanner.shading * _smooth(random, tissue.shape, 3))
    signal = ndimage.gaussian_filter(signal, scanner.blur_mm / step_mm, axes=(0, 1))
    noise = np.random.default_rng([seed, 2, round(100 * contraction)]).normal(
        size=(2, *label.shape)
    )
    magnitude = np.hypot(signal + scanner.noise * noise[0], scanner.noise * noise[1])
    affine = np.eye(4)
    tilt = Rotation.from_euler("xy", random.uniform(-25, 25, 2), degrees=True).as_matrix()
    affine[:3, :3] = tilt * (step_mm, step_mm, SLICE_MM)
    affine[:3, 3] = -affine[:3, :3] @ label.shape / 2
    image = (scanner.scale * magnitude**scanner.gamma).astype(np.int16)
    return Volume(image, affine), Volume(label, affine, classes=dict(CLASSES))


def write_phantoms(folder: Path, *, subjects: int, held_out: str = "D") -> Path:
    """Write the ED and ES scans of `subjects` subjects for each vendor, and return their manifest.

    The held-out vendor is the test split, and one subject of each other vendor validates.
    """
    classes, rows = " ".join(f"{name}={value}" for name, value in CLASSES.items()), []
    people = [(vendor, number) for vendor in VENDORS for number in range(1, subjects + 1)]
    for seed, (vendor, number) in enumerate(track(people, "Drawing phantoms")):
        subject = f"{vendor}{number:02d}"
        split = "test" if vendor == held_out else "val" if number == subjects > 1 else "train"
        for phase, contraction in (("ED", 0.0), ("ES", 1.0)):
            names = f"{subject}_{phase}.nii.gz", f"{subject}_{phase}_gt.nii.gz"
            for volume, name in zip(cine_phantom(seed, vendor, contraction), names, strict=True):
                volume.save(folder / name, overwrite=True)
            rows.append((subject, *names, classes, f"vendor {vendor}", "cine", phase, split))
    columns = "subject", "image", "label", "classes", "domain", "modality", "phase", "split"
    write_csv(folder / "manifest.csv", columns, rows)
    return folder / "manifest.csv"
