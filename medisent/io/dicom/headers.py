"""Reading the headers of many files, and rejoining series that an anonymiser has split."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from medisent.errors import ImageError
from medisent.io import archives, formats
from medisent.io.dicom.fields import plane_affine
from medisent.io.dicom.frames import DAMAGED, Frame, read_frames, unusable
from medisent.io.dicom.privacy import silenced
from medisent.progress import track

#: How far the images of one stack may lie from a straight line, in mm.
OFF_LINE_MM = 0.5


def read_headers(files: Sequence[Path]) -> list[Frame]:
    """Return the frames of the DICOM images among `files`, skipping reports and other files."""
    frames: list[Frame] = []
    for path in track(files, "Reading DICOM headers"):
        try:
            if (kind := formats.sniff(path)) is None:
                archives.seekable(path)  # a zip's checksum tells a damaged image from litter
        except ImageError as error:
            frames.append(unusable(path, error))
            continue
        if kind == "dicom":
            with silenced():
                frames += read_frames(path)
        elif kind is None and formats.DICOM_SUFFIX.search(path.name):
            frames.append(Frame(path, DAMAGED))
    return _with_series_restored(frames)


def _with_series_restored(frames: list[Frame]) -> list[Frame]:
    """Join images that each have a series or study to themselves, if they fit together."""
    in_series = Counter((frame.study, frame.series) for frame in frames)
    in_study = Counter(frame.study for frame in frames)
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, f in enumerate(frames):
        if f.plane and not f.is_flat and in_series[f.study, f.series] == 1:
            study = f.study if in_study[f.study] > 1 else None
            alike[study, f.path.parent, f.series_number, f.modality, f.description, f.size].append(
                index
            )
    restored = list(frames)
    for indices in alike.values():
        images = [frames[index] for index in indices]
        if not _fit_together(images):
            continue
        first, study = images[0], images[0].study
        if in_study[study] == 1:
            # A cine may have a folder for each slice, and then the exam is the folder above.
            is_one_slice = len({image.plane for image in images}) == 1
            study = hash(
                (first.patient, first.path.parent.parent if is_one_slice else first.path.parent)
            )
        for index in indices:
            restored[index] = frames[index]._replace(series=first.series, study=study)
    return restored


def _fit_together(images: list[Frame]) -> bool:
    """Return whether the images differ in place or time, and lie in a row along their normal."""
    planes = [image.plane for image in images if image.plane]
    distinct = {(i.plane, i.clocks, i.contrast, i.echo_ms, i.instance_number) for i in images}
    enough = 2 if len({image.patient for image in images}) == 1 else 3
    if len(images) < enough or len(distinct) < len(images):
        return False
    offsets = np.array([plane.position for plane in planes]) - planes[0].position
    farthest = offsets[np.linalg.norm(offsets, axis=1).argmax()]
    if (length := np.linalg.norm(farthest)) < OFF_LINE_MM:
        return len({image.clocks for image in images}) > 1 or images[0].phase_count > 1
    line, normal = farthest / length, plane_affine(planes[0], 1.0)[:3, 2]
    aside = np.linalg.norm(np.cross(offsets, line), axis=1).max()
    return bool(aside < OFF_LINE_MM and abs(line @ normal) > 0.5)
