"""Scans on the network's grid, kept on disk so that memory does not grow with the data set."""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medisent.data.classes import to_indices
from medisent.data.grid import NetworkGrid
from medisent.data.loading import RowReader, at_row
from medisent.data.manifest import Row
from medisent.data.plan import Plan
from medisent.io.atomic import write_bytes
from medisent.progress import map_in_threads

#: Part of each file's name. Raise it when the content of the cache changes.
CACHE_VERSION = 1
#: How many voxels of each class are remembered, to place patches on.
POINTS = 64


class Case(NamedTuple):
    """One cached row.

    Attributes:
        stem: The path of its files, without their endings.
        annotated: For each class, whether this row labels it. None does in an unlabelled row.
    """

    stem: Path
    frames: int
    annotated: tuple[bool, ...]
    domain: str
    modality: str

    def image(self, frame: int = 0) -> np.ndarray:
        """Map the image, `(C, x, y, z)`. The mapping ends with the array."""
        return np.load(f"{self.stem}.image{frame}.npy", mmap_mode="r")

    def label(self) -> np.ndarray:
        """Map the class indices, `(x, y, z)`."""
        return np.load(f"{self.stem}.label.npy", mmap_mode="r")

    def points(self) -> np.ndarray:
        """Return voxels of the labelled classes, as many of each, `(n, 3)`."""
        return np.load(f"{self.stem}.points.npy")


def cache_rows(rows: Sequence[Row], plan: Plan, folder: Path) -> list[Case]:
    """Resample each row that is not in the cache yet."""
    reader = RowReader()
    return map_in_threads(lambda row: _cache(row, plan, folder, reader), rows, "Resampling scans")


def _cache(row: Row, plan: Plan, folder: Path, reader: RowReader) -> Case:
    data, facts = plan.data, plan.facts[row.case]
    assert data.classes is not None
    assert data.spacing_mm is not None
    annotated = tuple(row.label is not None and name in row.classes for name in data.classes)
    preparation = data.spacing_mm, data.normalisation, data.percentiles, data.window, data.classes
    key = repr((CACHE_VERSION, facts, preparation, annotated, row.classes))
    stem = folder / hashlib.sha256(key.encode()).hexdigest()[:32]
    case = Case(stem, facts.frames, annotated, row.domain, row.modality)
    if Path(f"{stem}.points.npy").exists():  # written last
        return case

    channels, points = reader.channels(row), [np.zeros((0, 3), int)]
    with at_row(row):
        grid = NetworkGrid.of(channels[0], data.spacing_mm)
    for frame in range(facts.frames):
        image = grid.image([volume.at(frame) for volume in channels], data)
        _save(f"{stem}.image{frame}.npy", image.numpy().astype(np.float16))
    if any(annotated):
        label = grid.label(to_indices(reader.label(row).array, row.classes, data.classes))
        _save(f"{stem}.label.npy", label)
        random = np.random.default_rng(0)
        for index in np.unique(label[label > 0]):
            chosen = random.choice(np.flatnonzero(label == index), POINTS)
            points.append(np.transpose(np.unravel_index(chosen, label.shape)))
    _save(f"{stem}.points.npy", np.concatenate(points))
    return case


def _save(path: str, array: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, np.asfortranarray(array))  # so that each slice is one stretch of the file
    write_bytes(Path(path), content.getbuffer())
