"""Reading the files of manifest rows."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from medisent.data.manifests.classes import check_values, label_values
from medisent.data.manifests.manifest import Row
from medisent.errors import ImageError, ManifestError, MedisentError
from medisent.io.geometry import onto_grid
from medisent.io.labels import read_label
from medisent.io.read import read_volume
from medisent.io.resample import check_overlap, resample
from medisent.io.series import Series
from medisent.io.volume import Volume

#: Fills a missing channel. It is below any CT window, so every normalisation makes it 0.
ABSENT = -32768


@contextmanager
def at_row(row: Row) -> Iterator[None]:
    """Prefix any error about a row's files with the manifest's name and the row's number."""
    try:
        yield
    except MedisentError as error:
        if not row.place or str(error).startswith(f"{row.place}:"):
            raise
        raise type(error)(f"{row.place}: {error}") from error


def align_channels(volumes: Sequence[Volume], sources: Sequence[object]) -> list[Volume]:
    """Return the channels of one scan on the grid of the first. Each keeps its own header."""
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
        aligned.append(replace(first, array=array, modality=volume.modality, header=volume.header))
    return aligned


def is_absent(volume: Volume) -> bool:
    """Return whether a channel is only a placeholder for a missing modality."""
    return bool(volume.array.flat[0] == ABSENT and not any(volume.array.strides))


def first_channel(volumes: Sequence[Volume]) -> Volume:
    """Return the first channel that is no placeholder."""
    return next(volume for volume in volumes if not is_absent(volume))


def fill_slots(given: Mapping[str, Volume], names: Sequence[str]) -> list[Volume]:
    """Return a channel for each modality, on the grid of the first that is given."""
    found = {name: given[name] for name in names if name in given and not is_absent(given[name])}
    if not found:
        raise ImageError(f"No scan was given. Give at least one of {', '.join(names)}.")
    first = next(iter(found.values()))

    def placed(name: str) -> np.ndarray:
        if (volume := found.get(name)) is None:
            return np.broadcast_to(np.int16(ABSENT), first.array.shape)
        if volume.array.min() == volume.array.max() or volume.frames != first.frames:
            raise ImageError(
                f"The {name} scan is blank, or has a different number of frames than the first "
                "channel. Export it again, or leave it out."
            )
        with suppress(ImageError):
            return align_channels([first, volume], [name, name])[1].array
        frames = [
            resample(volume.at(n), first.array.shape[:3], first.affine, outside=np.nan)
            for n in range(volume.frames)
        ]
        check_overlap(volume.at(0), first.at(0), np.isnan(frames[0]), (name, next(iter(found))))
        stacked = np.stack(frames, -1).reshape(first.array.shape)
        return np.nan_to_num(stacked, nan=float(volume.array.min()))

    return [
        replace(first, array=placed(name), modality=name, header=found.get(name, first).header)
        for name in names
    ]


class RowReader(threading.local):
    """Reads manifest rows' files. Each thread caches its last file, which the next row may share.

    Args:
        choose: Gives the `series` to read, from the one that a row names, if any.
    """

    key: object = None
    volume: Volume

    def __init__(self, choose: Callable[[Series], Series] = lambda given: given) -> None:
        self.choose = choose

    def whole(self, row: Row) -> Volume:
        """Return the row's image with all its frames."""
        if self.key != (row.image, row.series):
            self.volume = read_volume(row.image, series=self.choose(row.series))
            self.key = row.image, row.series
        return self.volume

    def channels(self, row: Row) -> list[Volume]:
        """Return the row's image, at its frame if it has one, and any further channels."""
        rows, volumes = [row, *row.extra], []
        for channel in reversed(rows):  # the first is read last, to be at hand for its label
            with at_row(channel):
                whole = replace(self.whole(channel), modality=channel.modality)
                volumes.append(whole if channel.frame is None else whole.at(channel.frame))
        with at_row(row):
            if row.slots:
                named = zip((channel.modality for channel in rows), volumes[::-1], strict=True)
                return fill_slots(dict(named), row.slots)
            return align_channels(volumes[::-1], [channel.image for channel in rows])

    def label(self, row: Row) -> Volume:
        """Return the row's 3D label on its image's grid, with its values checked."""
        assert row.label is not None
        with at_row(row):
            if row.naming.fault:
                raise ManifestError(row.naming.fault)
            image = self.whole(row)
            label = read_label(row.label, like=image, values=row.naming.values)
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
