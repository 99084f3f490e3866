"""Sprites with five known factors, and small hearts that beat."""

from pathlib import Path

import numpy as np

from medisent.data.phantoms.factors import FACTORS, SPACING_MM, draw_hearts, splits_of, write_frames
from medisent.io.tables import write_csv
from medisent.io.volume import Volume

SIDE, SHAPES = 64, ("square", "ellipse", "heart")
#: The levels of each factor, as dSprites has them (Matthey et al. 2017).
SPRITES = {
    "shape": np.arange(len(SHAPES)),
    "size": np.linspace(0.5, 1, 6),
    "turn": np.arange(40) * 9.0,
    "x": np.linspace(0, 1, 32),
    "y": np.linspace(0, 1, 32),
}
#: In pixels: half the side of the largest square, and how far a sprite's centre can move.
RADIUS, TRAVEL = 9.5, 32
FRAMES = 16


def sprite_levels(count: int, seed: int = 0) -> np.ndarray:
    """Draw `(count, 5)` indices of levels, no two alike."""
    counts = list(map(len, SPRITES.values()))
    cells = np.random.default_rng(seed).choice(np.prod(counts), count, replace=False)
    return np.transpose(np.unravel_index(cells, counts))


def draw_sprite(levels: np.ndarray) -> np.ndarray:
    """Return a white shape on black, as booleans."""
    shape, size, turn, *place = (of[n] for of, n in zip(SPRITES.values(), levels, strict=True))
    axis, angle = np.arange(SIDE) - (SIDE - 1 - TRAVEL) / 2, np.radians(turn)
    x, y = ((axis - TRAVEL * share) / (RADIUS * size) for share in place)
    u = x[:, None] * np.cos(angle) + y * np.sin(angle)
    v = y * np.cos(angle) - x[:, None] * np.sin(angle)
    if SHAPES[shape] == "square":
        return np.maximum(abs(u), abs(v)) < 1
    if SHAPES[shape] == "ellipse":
        return np.hypot(u / 1.3, v / 0.7) < 1
    return u**2 + (1.25 * v + 0.4 - abs(u) ** 0.7) ** 2 < 1


def write_sprites(folder: Path, *, count: int = 12_000) -> Path:
    """Write `count` sprites as the frames of one file, and return their manifest's path."""
    levels = sprite_levels(count)
    columns = {
        name: values[column].round(3)
        for (name, values), column in zip(SPRITES.items(), levels.T, strict=True)
    }
    columns["shape"] = np.array(SHAPES)[levels[:, 0]]
    images = np.stack(list(map(draw_sprite, levels)), -1)[:, :, None].astype(np.uint8)
    subjects = [f"s{n:05d}" for n in range(count)]
    return write_frames(folder / "sprites.nii.gz", Volume(images, np.eye(4)), subjects, columns)


def beating_heart(seed: int) -> Volume:
    """Return one slice over a cycle from end diastole. The wall keeps its area as it contracts."""
    random, times = np.random.default_rng(seed), np.arange(FRAMES) / FRAMES
    factors = np.tile(random.uniform(*np.transpose(list(FACTORS.values()))), (FRAMES, 1))
    cycle = np.interp(times, (0, random.uniform(0.35, 0.45), 1), (0, np.pi, 2 * np.pi))
    relaxed, outer = factors[0, 0], factors[0, :2].sum()
    factors[:, 0] = cavity = relaxed * (1 - random.uniform(0.2, 0.45) * (1 - np.cos(cycle)) / 2)
    factors[:, 1] = np.sqrt(outer**2 - relaxed**2 + cavity**2) - cavity
    images = draw_hearts(factors) + random.normal(0, 0.01, (FRAMES, 32, 32))
    array = (240 * np.abs(images)).round().astype(np.uint8).transpose(1, 2, 0)[:, :, None]
    return Volume(array, np.diag([SPACING_MM, SPACING_MM, 10, 1]))


def write_beating_phantom(folder: Path, *, count: int = 240) -> Path:
    """Write cines of `count` synthetic hearts, and return their manifest's path."""
    subjects = [f"h{n:03d}" for n in range(count)]
    for seed, subject in enumerate(subjects):
        beating_heart(seed).save(folder / f"cines/{subject}.nii.gz", overwrite=True)
    rows = (
        (subject, f"cines/{subject}.nii.gz", "phantom", split)
        for subject, split in zip(subjects, splits_of(subjects), strict=True)
    )
    write_csv(folder / "manifest.csv", ("subject", "image", "domain", "split"), rows)
    return folder / "manifest.csv"
