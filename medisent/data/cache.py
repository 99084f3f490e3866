"""Scans on the network's grid, kept on disk so that memory does not grow with the data set."""

import hashlib
import json
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medisent.data.grid import NetworkGrid, pair_on_grid
from medisent.data.loading import RowReader, at_row
from medisent.data.manifests.manifest import Row
from medisent.data.planning.plan import Plan
from medisent.data.sparse import known_indices
from medisent.errors import OutputError, RunError
from medisent.io.atomic import write_bytes, write_text
from medisent.progress import map_in_threads

#: Part of each file's name. Raise it when the content of the cache changes.
CACHE_VERSION = 2
#: How many voxels of each class are remembered, to place patches on.
POINTS = 64


class Case(NamedTuple):
    """One manifest row's preprocessed image and label, in the cache.

    Attributes:
        stem: The path of its files, without their endings.
        shape: Of each frame, `(C, x, y, z)`.
        points: Voxels `(n, 3)` of the labelled classes, as many of each.
        annotated: For each class, whether this row labels it. None does in an unlabelled row.
        spacing_mm: In plane, before resampling.
        person: Equal for the cases of one subject.
        healthy: Whether the manifest says that it has no lesion.
    """

    stem: Path
    shape: tuple[int, ...]
    frames: int
    points: np.ndarray
    annotated: tuple[bool, ...]
    domain: str
    modality: str
    spacing_mm: float = 1.0
    person: tuple[int, str] = (0, "")
    healthy: bool = False

    def image(self, frame: int = 0) -> np.ndarray:
        """Return the image `(C, x, y, z)` as a memory-mapped array."""
        return map_voxels(f"{self.stem}.image{frame}", self.shape, np.float16)

    def label(self) -> np.ndarray:
        """Return the class indices `(x, y, z)` as a memory-mapped array."""
        return map_voxels(f"{self.stem}.label", self.shape[1:], np.int16)


def cache_rows(rows: Sequence[Row], plan: Plan, folder: Path) -> list[Case]:
    """Resample and cache the scan of each manifest row that is not cached yet."""
    reader = RowReader()
    return map_in_threads(lambda row: _cache(row, plan, folder, reader), rows, "Resampling scans")


def _cache(row: Row, plan: Plan, folder: Path, reader: RowReader) -> Case:
    data, facts = plan.data, plan.facts[row.case]
    annotated = tuple(row.label is not None and name in row.classes for name in data.classes or ())
    preparation = data.spacing_mm, data.normalisation, data.percentiles, data.window, data.classes
    scan = facts.image_digest, facts.label_digest, facts.shape, facts.spacing_mm
    key = repr((CACHE_VERSION, scan, preparation, data.channel_windows, annotated, row.classes))
    key += plan.preprocessing_key
    key += repr([units.to_suv for units in facts.units if units is not None]) * data.suv
    key += f"sparse {facts.skipped}" + "masked" * data.masked
    stem = folder / hashlib.sha256(key.encode()).hexdigest()[:32]
    index = stem.with_suffix(".json")  # written last
    if not index.exists():
        write_text(index, json.dumps(_resample(row, plan, stem, reader, labelled=any(annotated))))
    entry = json.loads(index.read_bytes())
    points = np.array(entry["points"], np.int32).reshape(-1, 3)
    shape, spacing = tuple(entry["shape"]), facts.spacing_mm[0]
    about = row.domain, row.modality, spacing, row.person, row.is_healthy
    return Case(stem, shape, facts.frames, points, annotated, *about)


def cache_pairs(pairs: Sequence[tuple[Row, Row]], plan: Plan, folder: Path) -> list[Case]:
    """Cache each moving and fixed scan's first frame as two channels on the fixed scan's grid."""
    reader, data = RowReader(), plan.data

    def store(pair: tuple[Row, Row]) -> Case:
        moving, fixed = (reader.channels(row)[0].at(0) for row in pair)
        with at_row(pair[0]):
            image = pair_on_grid(moving, fixed, data)[1].numpy().astype(np.float16)
        stem = folder / hashlib.sha256(image.tobytes()).hexdigest()[:32]
        if not Path(f"{stem}.image0").exists():
            _save(f"{stem}.image0", image)
        return Case(stem, image.shape, 1, np.empty((0, 3)), (), pair[1].domain, pair[1].modality)

    return map_in_threads(store, pairs, "Resampling pairs")


def class_points(label: np.ndarray) -> list[list[int]]:
    """Return an equal number of random voxels of each class, on which to centre patches."""
    random, points = np.random.default_rng(0), []
    for index in np.unique(label[label > 0]):
        chosen = random.choice(np.flatnonzero(label == index), POINTS)
        points += np.transpose(np.unravel_index(chosen, label.shape)).tolist()
    return points


def _resample(
    row: Row, plan: Plan, stem: Path, reader: RowReader, *, labelled: bool
) -> dict[str, Any]:
    channels, points, data = reader.channels(row), [], plan.data
    with at_row(row):
        grid = NetworkGrid.of(channels[0], data.spacing_mm or ())
    for frame in range(channels[0].frames):
        volumes = [volume.at(frame) for volume in channels]
        image = plan.preprocess(volumes) if plan.preprocess else grid.image(volumes, data)
        _save(f"{stem}.image{frame}", image.numpy().astype(np.float16))
    if labelled:
        given = row, reader.label(row), channels, row.classes, data.classes or ()
        indices, skipped = known_indices(*given)
        label = grid.with_every_piece(grid.label(indices, is_sparse=bool(skipped)), indices)
        _save(f"{stem}.label", label)
        points = class_points(label)
    return {"shape": [len(channels), *grid.shape], "points": points}


def _save(path: str, array: np.ndarray) -> None:
    try:
        write_bytes(Path(path), array.tobytes("F"))  # so that each slice is one stretch of the file
    except OutputError as error:
        raise OutputError(
            f"{error} To keep the resampled scans elsewhere, set data.cache_dir."
        ) from error


def map_voxels(path: str, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Memory-map a file of raw voxels. Parsing a header would cost more than cutting a patch."""
    try:
        with open(path, "rb") as stream:
            voxels = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(voxels, dtype).reshape(shape, order="F")
    except (OSError, ValueError) as error:
        raise RunError(
            f"{path}: this file of the cache is missing or damaged. Remove its folder, and resume."
        ) from error
