"""Sorting the images of an export folder into scans, and choosing one of them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medisent.errors import ImageError
from medisent.io import formats
from medisent.io.dicom.frames import DAMAGED, Frame, plane_affine, read_frames, unusable
from medisent.io.dicom.privacy import silenced
from medisent.progress import track

#: Images nearer to each other than this, along the normal, lie at one position.
SAME_POSITION_MM = 0.05
#: Rounding noise allowed in direction cosines, and in pixel sizes in mm.
SAME_COSINE = 2e-3
#: Scanners adjust the echo time a little from one slice of a cine to the next.
SAME_ECHO_MS = 0.35
LISTED = 40


@dataclass(frozen=True, eq=False)
class Scan:
    """Images that belong to one volume or cine. `key` chooses it among those found with it."""

    frames: Sequence[Frame]
    key: str = ""

    @cached_property
    def slices(self) -> list[list[Frame]]:
        """The frames that have a position, by position along the slice normal."""
        placed = [(frame, frame.plane) for frame in self.frames if frame.plane]
        if not placed:
            return []
        normal = plane_affine(placed[0][1], 1.0)[:3, 2]
        heights = np.array([plane.position for _, plane in placed]) @ normal
        order = np.argsort(heights, kind="stable")
        starts = np.flatnonzero(np.diff(heights[order]) > SAME_POSITION_MM) + 1
        return [[placed[index][0] for index in part] for part in np.split(order, starts)]

    @property
    def phases(self) -> int:
        """The largest number of images at one position."""
        return max(map(len, self.slices), default=0)

    @property
    def folder(self) -> Path:
        """The deepest folder that holds all of the scan's files."""
        return Path(os.path.commonpath({frame.path.parent for frame in self.frames}) or ".")

    def __str__(self) -> str:
        first = self.frames[0]
        parts = [first.modality, first.description and repr(first.description), first.contrast]
        parts += [f"echo time {first.echo_ms:.3g} ms"] * bool(first.echo_ms)
        parts += ["with unusable files"] * any(frame.fault for frame in self.frames)
        if first.plane:
            facing = np.abs(plane_affine(first.plane, 1.0)[:3, 2])
            view = ("sagittal", "coronal", "axial")[int(facing.argmax())]
            shape = " x ".join(map(str, (*first.size, len(self.slices))))
            parts += [f"{view if facing.max() > 0.95 else 'oblique'} orientation", shape]
            parts += [f"{self.phases} phases"] * (self.phases > 1)
        if len(numbers := sorted({frame.series_number for frame in self.frames})) > 1:
            parts.append(f"from series {','.join(map(str, numbers))}")
        return f"series {self.key}: {', '.join(filter(None, parts))}"


def read_headers(files: Sequence[Path]) -> list[Frame]:
    """Return the frames of the DICOM images among `files`; litter and reports have none."""
    frames: list[Frame] = []
    for path in track(files, "Reading DICOM headers"):
        try:
            kind = formats.sniff(path)
        except ImageError as error:
            frames.append(unusable(path, error))
            continue
        if kind == "dicom":
            with silenced():
                frames += read_frames(path)
        elif formats.DICOM_SUFFIX.search(path.name):
            frames.append(Frame(path, DAMAGED))
    return frames


def group_scans(frames: Sequence[Frame]) -> list[Scan]:
    """Sort frames into scans, in the order of their series numbers."""
    lost = _group((frame for frame in frames if not frame.series_uid), lambda f: f.path.parent)
    known = [frame for frame in frames if frame.series_uid]
    known = [frame for frame in known if not frame.localiser] or known
    pieces = [
        piece
        for series in _group(known, lambda f: (f.study, f.series_uid)).values()
        for piece in _split_series(series)
    ]
    # Screenshots and dose sheets have no geometry. If nothing has any, that is the fault to report.
    pieces = [piece for piece in pieces if piece.slices] or pieces
    scans = [_with_lost(scan, lost) for scan in _merge(pieces)]
    claimed = {frame.path for scan in scans for frame in scan.frames}
    scans += [Scan(group) for group in lost.values() if group[0].path not in claimed]
    scans.sort(
        key=lambda s: (
            _number(s),
            s.frames[0].contrast,
            s.frames[0].echo_ms,
            min(f.path for f in s.frames),
        )
    )
    totals, seen = Counter(map(_number, scans)), Counter[int]()
    for index, scan in enumerate(scans):
        seen[number := _number(scan)] += 1
        key = f"{number}.{seen[number]}" if totals[number] > 1 else str(number)
        scans[index] = replace(scan, key=key)
    return scans


def _number(scan: Scan) -> int:
    return min(frame.series_number for frame in scan.frames)


def _group(
    frames: Iterable[Frame], key: Callable[[Frame], Hashable]
) -> dict[Hashable, list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return groups


def _alike(a: Frame, b: Frame) -> bool:
    """Return whether two images could be slices of one stack."""
    if a.plane is None or b.plane is None or (a.size, a.contrast) != (b.size, b.contrast):
        return False
    ours, theirs = a.plane.orientation + a.plane.spacing, b.plane.orientation + b.plane.spacing
    parallel = all(abs(x - y) <= SAME_COSINE for x, y in zip(ours, theirs, strict=True))
    return parallel and abs(a.echo_ms - b.echo_ms) <= SAME_ECHO_MS


def _split_series(series: list[Frame]) -> list[Scan]:
    """One series may hold several echoes or orientations. A faulty image spoils all of them."""
    unplaced = [frame for frame in series if frame.plane is None]
    parts: list[list[Frame]] = []
    for frame in filter(lambda f: f.plane, series):
        for part in reversed(parts):
            if _alike(part[0], frame):
                part.append(frame)
                break
        else:
            parts.append([frame])
    return [Scan(part + unplaced) for part in parts or [[]]]


def _merge(pieces: list[Scan]) -> list[Scan]:
    """Join series that fill different positions of one stack, as the slices of a cine often do."""
    families: dict[Hashable, list[list[Scan]]] = defaultdict(list)
    scans = []
    for piece in pieces:
        first = piece.frames[0]
        if not piece.slices or (piece.phases == 1 and len(piece.slices) > 1):
            scans.append(piece)
            continue
        # Still images of different contrasts have only their names to tell them apart.
        name = "" if piece.phases > 1 else _name(piece)
        kin = families[first.study, first.modality, first.sequence, piece.phases > 1, name]
        family = next((f for f in kin if _alike(f[0].frames[0], first)), None)
        if family is None:
            kin.append([piece])
        else:
            family.append(piece)
    for family in (family for kin in families.values() for family in kin):
        scans += _join(family)
    return scans


def _name(piece: Scan) -> str:
    return re.sub(r"[\d\W_]+", "", piece.frames[0].description.lower())


def _join(family: list[Scan]) -> list[Scan]:
    whole = Scan([frame for piece in family for frame in piece.frames])
    if len(whole.slices) == sum(len(piece.slices) for piece in family):
        return [whole]
    if len(names := sorted(set(map(_name, family)))) > 1:
        return [s for name in names for s in _join([p for p in family if _name(p) == name])]
    # A stack with a retaken slice stays whole, so that stacking it names the slice.
    retaken = len(whole.slices) > max(len(piece.slices) for piece in family)
    return [whole] if retaken else family


def _with_lost(scan: Scan, lost: dict[Hashable, list[Frame]]) -> Scan:
    """A file too damaged to name its series may be part of any scan that it lies next to."""
    if not lost:
        return scan
    folders = {frame.path.parent for frame in scan.frames}
    if len({frame.series_uid for frame in scan.frames}) > 1:  # perhaps a whole slice's folder
        folders |= {f for f in lost if isinstance(f, Path) and f.is_relative_to(scan.folder)}
    return Scan([*scan.frames, *(f for folder in sorted(folders) for f in lost.get(folder, ()))])


def select_scans(frames: Sequence[Frame], series: str | int | None) -> list[Scan]:
    """Return the scans that `series` names: a key, series numbers (`3,5-9`) or a description."""
    scans, wanted = group_scans(frames), str("all" if series is None else series).strip().lower()
    if wanted in ("all", ""):
        return scans
    if exact := [scan for scan in scans if scan.key == wanted]:
        return exact
    if re.fullmatch(r"\d+(-\d+)?( *, *\d+(-\d+)?)*", wanted):
        spans = [[int(n) for n in part.split("-")] for part in wanted.split(",")]
        return group_scans(
            [
                frame
                for frame in frames
                if any(s[0] <= frame.series_number <= s[-1] for s in spans) or not frame.series_uid
            ]
        )
    return [scan for scan in scans if wanted in scan.frames[0].description.lower()]


def choice_needed(source: Path, scans: Sequence[Scan], series: object = None) -> ImageError:
    """Return the error that lists the scans of a folder, and says how to choose one."""
    cause = f"holds {len(scans)} scans"
    if series is not None:
        cause = f"series {series!r} does not match exactly one of its scans"
    lines = [f"\n  {scan}" for scan in scans[:LISTED]] + ["\n  ..."] * (len(scans) > LISTED)
    return ImageError(
        f"{source}: {cause}. Choose one with --series {scans[0].key}, the manifest's `series` "
        f"column, or read_volume(..., series={scans[0].key!r}):{''.join(lines)}"
    )
