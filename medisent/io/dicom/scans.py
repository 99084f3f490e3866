"""Sorting the images of an export folder into scans, and choosing one of them."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medisent.errors import ImageError
from medisent.io.dicom.fields import plane_affine
from medisent.io.dicom.frames import Frame
from medisent.io.dicom.positions import by_position, is_even
from medisent.io.dicom.repeats import split_repeats
from medisent.io.series import Series

#: Rounding noise allowed in direction cosines, and in pixel sizes in mm.
SAME_COSINE = 2e-3
#: Scanners adjust the echo time a little from one slice of a cine to the next.
SAME_ECHO_MS = 0.35
LONGEST_BEAT_MS = 2500
LISTED = 40


@dataclass(frozen=True, eq=False)
class Scan:
    """Images that belong to one volume or cine.

    Attributes:
        key: Chooses it among those found with it.
        is_chosen: Whether it was asked for, so that of a repeated slice the last may be taken.
        reason: Why a model chose it, and `doubt` what speaks against it.
    """

    frames: Sequence[Frame]
    key: str = ""
    is_chosen: bool = False
    reason: str = ""
    doubt: str = ""

    @cached_property
    def slices(self) -> list[list[Frame]]:
        """The frames that have a position, by position along the slice normal."""
        return by_position(self.frames)

    @property
    def normal(self) -> np.ndarray:
        """The direction across its slices, in LPS. It must have some."""
        assert self.slices[0][0].plane is not None
        return plane_affine(self.slices[0][0].plane, 1.0)[:3, 2]

    @property
    def heights(self) -> np.ndarray:
        """The slices' positions along the normal, in mm."""
        return np.array([f[0].plane.position for f in self.slices if f[0].plane]) @ self.normal

    @cached_property
    def phases(self) -> int:
        """The largest number of images that one series has at one position."""
        counts = (Counter((f.series, f.take) for f in frames) for frames in self.slices)
        return max((max(count.values()) for count in counts), default=0)

    @property
    def spans_many_beats(self) -> bool:
        """Whether its trigger times go on for longer than any heartbeat, as in perfusion."""
        return any((frame.trigger_ms or 0) > LONGEST_BEAT_MS for frame in self.frames)

    @property
    def folder(self) -> Path:
        """The deepest folder that holds all of the scan's files."""
        return Path(os.path.commonpath({frame.path.parent for frame in self.frames}) or ".")

    def __str__(self) -> str:
        first = self.frames[0]
        parts = [first.modality, first.description and repr(first.description)]
        parts += [first.contrast, first.part]
        parts += [f"echo time {first.echo_ms:.3g} ms"] * bool(first.echo_ms)
        parts += ["with unusable files"] * any(frame.fault for frame in self.frames)
        if first.is_flat:
            parts += [" x ".join(map(str, first.size)), f"{self.phases} frames" * (self.phases > 1)]
        elif first.plane:
            facing = np.abs(plane_affine(first.plane, 1.0)[:3, 2])
            view = ("sagittal", "coronal", "axial")[int(facing.argmax())]
            shape = " x ".join(map(str, (*first.size, len(self.slices))))
            parts += [f"{view if facing.max() > 0.95 else 'oblique'} orientation", shape]
            parts += [f"{self.phases} {'frames' if first.is_diffusion else 'phases'}"] * (
                self.phases > 1
            )
        if len(numbers := sorted({frame.series_number for frame in self.frames})) > 1:
            parts.append(f"from series {','.join(map(str, numbers))}")
        return f"series {self.key}: {', '.join(filter(None, parts))}"


def group_scans(frames: Sequence[Frame]) -> list[Scan]:
    """Sort frames into scans, in the order of their series numbers."""
    lost = _group((frame for frame in frames if not frame.series_uid), lambda f: f.path.parent)
    known = [frame for frame in frames if frame.series_uid]
    known = [frame for frame in known if not frame.localiser] or known
    pieces = [
        piece
        for series in _group(known, lambda f: (f.study, f.series)).values()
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
            s.frames[0].part_rank > 0,  # last, so that the keys in stored manifests stay right
            s.frames[0].b_value,
            s.frames[0].contrast,
            s.frames[0].echo_ms,
            s.frames[0].part_rank,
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


def alike(a: Frame, b: Frame) -> bool:
    """Return whether two images could be slices of one stack."""
    is_other = (a.size, a.contrast, a.part) != (b.size, b.contrast, b.part)
    if a.plane is None or b.plane is None or is_other:
        return False
    ours, theirs = a.plane.orientation + a.plane.spacing, b.plane.orientation + b.plane.spacing
    parallel = all(abs(x - y) <= SAME_COSINE for x, y in zip(ours, theirs, strict=True))
    return parallel and abs(a.echo_ms - b.echo_ms) <= SAME_ECHO_MS


def _split_series(series: list[Frame]) -> list[Scan]:
    """Split a series by echo, orientation and pass. One faulty image makes all its scans fail."""
    if any(frame.b_value or any(frame.direction) for frame in series):
        series = [frame._replace(is_diffusion=True) for frame in series]
    unplaced = [frame for frame in series if frame.plane is None]
    parts: list[list[Frame]] = []
    for frame in filter(lambda f: f.plane, series):
        for part in reversed(parts):
            if alike(part[0], frame):
                part.append(frame)
                break
        else:
            parts.append([frame])
    scans = [scan for part in parts for scan in split_repeats(part)]
    return [Scan(scan + unplaced) for scan in scans or [[]]]


def _merge(pieces: list[Scan]) -> list[Scan]:
    """Join series that fill different positions of one stack, as the slices of a cine often do."""
    families: dict[Hashable, list[list[Scan]]] = defaultdict(list)
    scans = []
    for piece in pieces:
        first = piece.frames[0]
        if not piece.slices or first.is_flat or (piece.phases == 1 and len(piece.slices) > 1):
            scans.append(piece)
            continue
        # Still images of different contrasts have only their names to tell them apart.
        name = "" if piece.phases > 1 else _name(piece)
        kind = first.modality, first.sequence, piece.phases > 1, piece.spans_many_beats
        kin = families[first.study, kind, name]
        family = next((f for f in kin if alike(f[0].frames[0], first)), None)
        if family is None:
            kin.append([piece])
        else:
            family.append(piece)
    for kin in families.values():
        scans += _with_blocks_joined([scan for family in kin for scan in _join(family)])
    return scans


def _with_blocks_joined(scans: list[Scan]) -> list[Scan]:
    """Join parallel cines of different matrices, where together they make a longer, even stack."""
    for first, second in itertools.combinations(scans, 2):
        ours, theirs, both = (
            first.frames[0],
            second.frames[0],
            Scan([*first.frames, *second.frames]),
        )
        if (
            first.phases > 1
            and (ours.contrast, ours.part) == (theirs.contrast, theirs.part)
            and abs(ours.echo_ms - theirs.echo_ms) <= SAME_ECHO_MS
            and np.linalg.norm(np.cross(first.normal, second.normal)) <= SAME_COSINE
            and len(both.slices) > max(len(first.slices), len(second.slices), 2)
            and is_even(both.heights)
        ):
            return _with_blocks_joined([both, *(s for s in scans if s not in (first, second))])
    return scans


def _name(piece: Scan) -> str:
    return re.sub(r"[\d\W_]+", "", piece.frames[0].description.lower())


def _join(family: list[Scan]) -> list[Scan]:
    whole = Scan([frame for piece in family for frame in piece.frames])
    if not is_even(whole.heights) and (stacks := _two_stacks(family)):
        return stacks
    if len(whole.slices) == sum(len(piece.slices) for piece in family):
        return [whole]
    if len(names := sorted(set(map(_name, family)))) > 1:
        return [s for name in names for s in _join([p for p in family if _name(p) == name])]
    # Each series that covers every position is a scan. Smaller ones are blocks or retakes.
    complete = [piece for piece in family if len(piece.slices) == len(whole.slices)]
    return family if len(complete) > 1 else [whole]


def _two_stacks(family: list[Scan]) -> list[Scan]:
    """Return a stack and its repeat, if that was planned anew and lies between its slices."""
    ordered = sorted(family, key=_number)
    for cut in range(1, len(ordered)):
        stacks = [
            Scan([f for piece in part for f in piece.frames])
            for part in (ordered[:cut], ordered[cut:])
        ]
        if all(len(stack.slices) > 2 and is_even(stack.heights) for stack in stacks):
            lows, highs = ([end(stack.heights) for stack in stacks] for end in (min, max))
            if max(lows) < min(highs):
                return stacks
    return []


def _with_lost(scan: Scan, lost: dict[Hashable, list[Frame]]) -> Scan:
    """Add unreadable files to the scans in their folders.

    A file too damaged to name its series may be part of any scan that it lies next to.
    """
    if not lost:
        return scan
    folders = {frame.path.parent for frame in scan.frames}
    if len({frame.series for frame in scan.frames}) > 1:  # perhaps a whole slice's folder
        folders |= {f for f in lost if isinstance(f, Path) and f.is_relative_to(scan.folder)}
    return Scan([*scan.frames, *(f for folder in sorted(folders) for f in lost.get(folder, ()))])


def select_scans(frames: Sequence[Frame], series: Series) -> list[Scan]:
    """Return the scans that `series` names: a key, series numbers (`3,5-9`) or words."""
    if callable(series):
        return series(group_scans(frames))
    scans, wanted = group_scans(frames), str("" if series is None else series).strip().lower()
    if exact := [scan for scan in scans if scan.key == wanted]:
        scans = exact
    elif re.fullmatch(r"\d+(-\d+)?( *, *\d+(-\d+)?)*", wanted):
        spans = [[int(n) for n in part.split("-")] for part in wanted.split(",")]
        scans = group_scans(
            [
                frame
                for frame in frames
                if any(s[0] <= frame.series_number <= s[-1] for s in spans) or not frame.series_uid
            ]
        )
    elif wanted != "all":
        described = [scan for scan in scans if wanted in scan.frames[0].description.lower()]
        named = [scan for scan in described or scans if wanted in _kinds(scan.frames[0])]
        scans = named or described
    return [replace(scan, is_chosen=bool(wanted)) for scan in scans]


def _kinds(frame: Frame) -> list[str]:
    """Return the labels that tell a series' scans apart, such as `water` or `pass 2`."""
    return [kind for kind in f"{frame.contrast}, {frame.part}".lower().split(", ") if kind]


def choice_needed(source: Path, scans: Sequence[Scan], series: object = None) -> ImageError:
    """Return the error that lists the scans of a folder, and says how to choose one."""
    cause = f"holds {len(scans)} scans"
    if series is not None and not callable(series):
        cause = f"series {series!r} does not match exactly one of its scans"
    lines = [f"\n  {scan}" for scan in scans[:LISTED]] + ["\n  ..."] * (len(scans) > LISTED)
    largest = max(scans, key=lambda s: (not any(f.fault for f in s.frames), len(s.frames))).key
    return ImageError(
        f"{source}: {cause}. Choose one, such as the largest, with --series {largest}, the "
        f"manifest's `series` column, or read_volume(..., series={largest!r}):{''.join(lines)}"
    )
