"""Reading the files of manifest rows."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from medisent.data.classes import check_values, label_values
from medisent.data.manifest import Row
from medisent.errors import ImageError, ManifestError, MedisentError
from medisent.io.geometry import onto_grid
from medisent.io.read import read_label, read_volume
from medisent.io.volume import Volume


@contextmanager
def at_row(row: Row) -> Iterator[None]:
    """Put the row's place in front of any error about its files."""
    try:
        yield
    except MedisentError as error:
        if not row.place or str(error).startswith(f"{row.place}:"):
            raise
        raise type(error)(f"{row.place}: {error}") from error


def align_channels(volumes: Sequence[Volume], sources: Sequence[object]) -> list[Volume]:
    """Return the channels of one scan on the grid of the first."""
    first, aligned = volumes[0], [volumes[0]]
    for volume, source in zip(volumes[1:], sources[1:], strict=True):
        if volume.frames != first.frames:
            raise ImageError(
                f"{source}: has {volume.frames} frames, but the first channel has {first.frames}. "
                "Channels must match in space and time."
            )
        array = onto_grid(
            volume.array, volume.affine, first.array.shape, first.affine, source=source
        )
        aligned.append(replace(first, array=array))
    return aligned


class RowReader(threading.local):
    """Reads rows. Each thread keeps its last file, since the frames of one are often neighbours."""

    key: object = None
    volume: Volume

    def whole(self, row: Row) -> Volume:
        """Return the row's image with all its frames."""
        if self.key != (row.image, row.series):
            self.volume = read_volume(row.image, series=row.series)
            self.key = row.image, row.series
        return self.volume

    def channels(self, row: Row) -> list[Volume]:
        """Return the row's image, at its frame if it has one, and any further channels."""
        rows, volumes = [row, *row.extra], []
        for own in reversed(rows):  # the first is read last, to be at hand for its label
            with at_row(own):
                whole = self.whole(own)
                volumes.append(whole if own.frame is None else whole.at(own.frame))
        with at_row(row):
            return align_channels(volumes[::-1], [own.image for own in rows])

    def label(self, row: Row) -> Volume:
        """Return the row's 3D label on its image's grid, with its values checked."""
        assert row.label is not None
        with at_row(row):
            image = self.whole(row)
            label = read_label(row.label, like=image)
            if row.frame is None and image.frames > 1:
                raise ManifestError(
                    f"{row.image} has {image.frames} frames. Say in the `frame` column which one "
                    "is labelled, counting from 0, with a row for each."
                )
            if label.frames > 1:
                whole, label = label, label.at(row.frame or 0)
                if not label.array.any() and whole.array.any():
                    marked = np.flatnonzero(whole.array.any(axis=(0, 1, 2))).tolist()
                    raise ManifestError(
                        f"{row.label} is empty at frame {row.frame}, but has labels at {marked}. "
                        "Correct the `frame` column, which counts from 0."
                    )
            if label.frame not in (None, row.frame):
                raise ManifestError(
                    f"{row.label} was drawn on frame {label.frame}, not {row.frame}. "
                    "Correct the `frame` column, which counts from 0."
                )
            if row.classes:
                check_values(label_values(label.array), row.classes, row.label)
            return label
