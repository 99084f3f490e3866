"""Small short-axis hearts whose factors of variation are known and independent."""

from pathlib import Path

import numpy as np
from scipy.special import expit

from medisent.io.tables import write_csv
from medisent.io.volume import Volume

SIZE, SPACING_MM, LEVELS = 32, 4.0, 8
#: The lowest and highest value of each: the cavity's radius and the wall's thickness in mm, the
#: shift in mm, the right ventricle's angle in degrees, and the wall's brightness against blood's.
FACTORS = {
    "cavity": (12.0, 26.0),
    "wall": (6.0, 16.0),
    "position": (-12.0, 12.0),
    "rotation": (10.0, 170.0),
    "contrast": (0.2, 0.6),
}
#: The shares of the rows that validate and that test.
VALIDATION, TEST = 1 / 12, 1 / 4


def draw_hearts(factors: np.ndarray) -> np.ndarray:
    """Return `(n, x, y)`, from 0 to 1, for the `FACTORS` `(n, 5)`."""
    cavity, wall, position, rotation, contrast = factors.T[..., None, None]
    axis = (np.arange(SIZE) - (SIZE - 1) / 2) * SPACING_MM
    x, y, outer = axis[:, None] - position, axis + 8, cavity + wall

    def disc(
        dx: np.ndarray | float, dy: np.ndarray | float, radius: np.ndarray | float
    ) -> np.ndarray:
        return expit((radius - np.hypot(x - dx, y - dy)) / (0.3 * SPACING_MM))

    angle = np.radians(rotation)
    image = 0.9 * disc(0.8 * outer * np.cos(angle), 0.8 * outer * np.sin(angle), 0.3 * outer + 11)
    for radius, brightness in ((outer, contrast), (cavity, 1.0)):
        image += disc(0, 0, radius) * (brightness - image)
    return image


def write_factor_phantom(folder: Path, *, count: int = 12_000) -> Path:
    """Write distinct hearts as the frames of one file, and return their manifest."""
    cells = np.random.default_rng(0).permutation(LEVELS ** len(FACTORS))[:count]
    levels = np.transpose(np.unravel_index(cells, [LEVELS] * len(FACTORS)))
    low, high = np.transpose(list(FACTORS.values()))
    factors = (low + (high - low) * levels / (LEVELS - 1)).round(3)
    return _write(folder, factors, [f"h{n:05d}" for n in range(len(factors))], {})


def write_growing_phantom(folder: Path, *, count: int = 300) -> Path:
    """Write four yearly visits of hearts whose walls thicken, while all else stays the same."""
    random, years = np.random.default_rng(0), np.tile(np.arange(4), count)
    low, high = np.transpose(list(FACTORS.values()))
    factors = random.uniform(low, high, (count, len(FACTORS)))
    factors[:, 1] = random.uniform(6, 11, count)
    factors = factors.repeat(4, 0)
    factors[:, 1] += years * random.uniform(0.8, 1.8, count).repeat(4)
    subjects = [f"h{n // 4:05d}" for n in range(len(factors))]
    return _write(folder, factors.round(3), subjects, {"year": years})


def _write(
    folder: Path, factors: np.ndarray, subjects: list[str], more: dict[str, np.ndarray]
) -> Path:
    images = (255 * draw_hearts(factors)).round().astype(np.uint8).transpose(1, 2, 0)[:, :, None]
    affine = np.diag([SPACING_MM, SPACING_MM, 10, 1])
    columns = dict(zip(FACTORS, factors.T, strict=True)) | more
    return write_frames(folder / "hearts.nii.gz", Volume(images, affine), subjects, columns)


def splits_of(subjects: list[str]) -> list[str]:
    """Return each row's split, by its subject."""
    shares = np.unique(subjects, return_inverse=True)[1] / len(set(subjects))
    others = np.where(shares < TEST + VALIDATION, "val", "train")
    return np.where(shares < TEST, "test", others).tolist()


def write_frames(
    path: Path, images: Volume, subjects: list[str], factors: dict[str, np.ndarray]
) -> Path:
    """Write the images as the frames of a 4D file, with a manifest; return the manifest's path."""
    images.save(path, overwrite=True)
    columns = {
        "subject": subjects,
        "image": [path.name] * len(subjects),
        "frame": range(len(subjects)),
        "domain": ["phantom"] * len(subjects),
        "split": splits_of(subjects),
    } | {name: column.tolist() for name, column in factors.items()}
    write_csv(
        manifest := path.with_name("manifest.csv"), columns, zip(*columns.values(), strict=True)
    )
    return manifest
