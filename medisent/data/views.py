"""Views: boxes of one size, each at a set place in its scan, for networks that give a vector."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.data.cache import CACHE_VERSION, map_voxels
from medisent.data.cutting import cut
from medisent.data.grid import NetworkGrid
from medisent.data.loading import RowReader, at_row
from medisent.data.manifests.attributes import Attribute, cell
from medisent.data.manifests.classes import to_indices
from medisent.data.manifests.manifest import Row
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.errors import ImageError
from medisent.io.atomic import atomic_file, write_text
from medisent.io.volume import Volume
from medisent.progress import track

#: How many voxels of views go through a network at once.
VOXELS_AT_ONCE = 2**18


class Sampling(NamedTuple):
    """How a method's batches are sampled: balanced, in groups, or in pairs.

    Attributes:
        balanced: Whether each level of the first attribute is drawn as often.
        unknown: Whether the views that lack it then count as one more level, or are left out.
        group: `subject`, or the attribute that each run of `group_size` views has in common.
        time: The attribute that orders a subject's scans, if the batch is to have `visits`.
    """

    balanced: bool = False
    unknown: bool = True
    group: str | None = None
    group_size: int = 1
    time: str | None = None


class Framing(NamedTuple):
    """Where a scan's views (fixed-size crops) are placed, and which attributes each has.

    Attributes:
        size: In the network's voxels. A 2D view is a part of one slice.
        slices: How many 2D views are spread over a scan. None: one on each slice.
        on_label: Whether they are centred on the label, and not on the scan.
    """

    size: tuple[int, ...]
    slices: int | None = None
    on_label: bool = False
    attributes: tuple[Attribute, ...] = ()

    def centres(self, shape: Sequence[int], marked: np.ndarray | None) -> list[list[int]]:
        """Return the voxel in the middle of each view."""
        low, high = np.zeros(3, int), np.array(shape) - 1
        if self.on_label:
            if marked is None or not marked.any():
                raise ImageError(
                    "This run centres its views on the label (model.centred), but the scan has "
                    "none, or an empty one. Give it in a manifest, with its `label`."
                )
            low, high = (extreme(np.argwhere(marked), 0) for extreme in (np.min, np.max))
        middle = ((low + high + 1) // 2).tolist()
        if len(self.size) == 3:
            return [middle]
        places = np.arange(shape[2])
        if self.slices:
            spread = low[2] + (np.arange(self.slices) + 0.5) * (high[2] + 1 - low[2]) / self.slices
            places = np.unique(spread.astype(int))
        return [[*middle[:2], place] for place in places.tolist()]


class ScanViews(NamedTuple):
    """One frame's views `(n, C, *size)`, with their centres, and their attributes `(n, A)`."""

    grid: NetworkGrid
    centres: list[list[int]]
    images: Tensor
    values: np.ndarray

    def slices(self) -> np.ndarray:
        """Return the index of each view's middle slice, in the scan's own order of slices."""
        _, flips, shape, _ = self.grid.orientation
        places = ((np.array(self.centres)[:, 2] + 0.5) * shape[2] / self.grid.shape[2]).astype(int)
        return shape[2] - 1 - places if 2 in flips else places

    def pasted(self, views: Tensor) -> np.ndarray:
        """Paste views `(n, *size)` back onto the scan's grid. Voxels outside them are 0."""
        size = [*views.shape[1:], 1][:3]
        canvas = torch.zeros(
            [n + 2 * width for n, width in zip(self.grid.shape, size, strict=True)]
        )
        for centre, view in zip(self.centres, views, strict=True):
            starts = [at + width - width // 2 for at, width in zip(centre, size, strict=True)]
            canvas[tuple(map(slice, starts, np.add(starts, size)))] = view.view(size)
        return self.grid.values(canvas[tuple(slice(width, -width) for width in size)])


def view_frame(
    channels: Sequence[Volume], label: Volume | None, row: Row, data: DataSettings, framing: Framing
) -> ScanViews:
    """Cut the views of a 3D scan. `row` gives the attributes, and the label's classes."""
    grid = NetworkGrid.of(channels[0], data.spacing_mm or ())
    image = grid.image(channels, data).numpy()
    marked = None
    if label is not None and framing.on_label:
        marked = grid.label((label.array > 0).astype(np.int16)) > 0
    centres = framing.centres(grid.shape, marked)
    values = np.full((len(centres), len(framing.attributes)), np.nan, np.float32)
    for column, attribute in zip(values.T, framing.attributes, strict=True):
        if attribute.kind != "presence":
            column[:] = attribute.parse(cell(row, attribute.name))
        elif label is not None and attribute.name in row.classes:
            marks = grid.orientation.apply(
                to_indices(label.array, row.classes, [attribute.name]) > 0
            )
            column[:] = [_shows(marks, grid.shape, centre, framing.size) for centre in centres]
    images = np.stack([cut(image, centre, framing.size) for centre in centres])
    return ScanViews(grid, centres, torch.from_numpy(np.ascontiguousarray(images)), values)


def _shows(
    marked: np.ndarray, shape: Sequence[int], centre: Sequence[int], size: Sequence[int]
) -> bool:
    """Return which views show a class, on the label's own grid so that small parts count."""
    ratios = np.divide(marked.shape, shape)
    box = np.ceil(ratios[: len(size)] * size).astype(int).tolist()
    return bool(cut(marked, ((np.add(centre, 0.5)) * ratios).astype(int).tolist(), box).any())


def view_row(
    row: Row, channels: Sequence[Volume], reader: RowReader, data: DataSettings, framing: Framing
) -> Iterator[ScanViews]:
    """Yield the views of each frame of a row."""
    used = framing.on_label or any(attribute.kind == "presence" for attribute in framing.attributes)
    with at_row(row):
        label = reader.label(row) if row.label and used else None
        for frame in range(channels[0].frames):
            yield view_frame([channel.at(frame) for channel in channels], label, row, data, framing)


class Views(NamedTuple):
    """The views of many rows.

    Attributes:
        images: `(n, C, *size)`.
        values: `(n, A)`: the attributes, with NaN where one is unknown.
        rows: `(n,)`: indices of the rows.
        depths: `(n,)`: how far each is through its scan's views, from 0 to 1.
    """

    images: np.ndarray
    values: np.ndarray
    rows: np.ndarray
    depths: np.ndarray

    def parts(self) -> list["Views"]:
        """Split the views (resampled slices or volumes) into mini-batches."""
        step = max(VOXELS_AT_ONCE // int(np.prod(self.images.shape[2:])), 1)
        return [
            Views(*(array[start : start + step] for array in self))
            for start in range(0, len(self.rows), step)
        ]

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the images and the attributes."""
        images, values = (torch.tensor(array, device=device).float() for array in self[:2])
        return images, values


def cache_views(rows: Sequence[Row], plan: Plan, framing: Framing, folder: Path) -> Views:
    """Keep all views in one file, as a set may have many thousands of small images."""
    data = plan.data
    preparation = data.spacing_mm, data.normalisation, data.percentiles, data.window
    key = repr((CACHE_VERSION, plan.digest, [row.case for row in rows], preparation, framing))
    key += repr(data.channel_windows)
    stem = folder / hashlib.sha256(key.encode()).hexdigest()[:32]
    voxels, index = stem.with_suffix(".views"), stem.with_suffix(".json")
    if not index.exists():
        reader, table = RowReader(), list[list[float]]()
        with atomic_file(voxels) as stream:
            for number, row in enumerate(track(rows, "Cutting views")):
                for frame in view_row(row, reader.channels(row), reader, data, framing):
                    stream.write(frame.images.half().numpy().tobytes())
                    depths = (np.arange(len(frame.values)) + 0.5) / len(frame.values)
                    table += np.c_[np.full_like(depths, number), depths, frame.values].tolist()
        write_text(index, json.dumps(table))
    found = np.array(json.loads(index.read_bytes()), np.float32)
    shape = len(found), len(data.channels or [0]), *framing.size
    images = map_voxels(str(voxels), shape[::-1], np.float16).T
    return Views(images, found[:, 2:], found[:, 0].astype(int), found[:, 1])
