"""Splitting a series that covers its slices more than once: Dixon images, or contrast passes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import combinations, pairwise

import numpy as np

from medisent.io.dicom.frames import Frame
from medisent.io.dicom.marks import SETTINGS
from medisent.io.dicom.phases import is_time_series, phase_times
from medisent.io.dicom.positions import SAME_POSITION_MM, Slices, by_position, heights_of, is_even
from medisent.io.dicom.timing import across_midnight

#: The images of each scan that a series is split into.
Parts = list[list[Frame]]
#: With only instance numbers to go by, a pass has at least so many slices.
FEWEST_SWEPT = 3
#: The pause between two passes is at least so many times longer than any within one.
PAUSE_RATIO = 2


def split_repeats(frames: list[Frame]) -> Parts:
    """Return the scans among images of one series, matrix and orientation, with each `part` named.

    A time series stays whole. So does a stack whose blocks share a slice, which gets two `take`s.
    """
    if frames[0].is_flat or len(frames) == 1:
        return [frames]
    slices = _distinct_slices(frames)
    parts = _by_difference(frames, slices) or _passes(frames, slices)
    if len(parts) < 2:
        return parts or [frames]
    scans = (scan for part in parts for scan in split_repeats(part))
    return [[frame._replace(part_rank=rank) for frame in scan] for rank, scan in enumerate(scans)]


def _distinct_slices(frames: list[Frame]) -> Slices:
    """Return the images at each position, without the second copy of a file."""
    return [
        list(
            {frame._replace(path=images[0].path, storage=None): frame for frame in images}.values()
        )
        for images in by_position(frames)
    ]


def _untimed(slices: Slices) -> Slices:
    """Return the positions whose several images no trigger time or temporal position orders."""
    return [images for images in slices if len(images) > 1 and not phase_times(images)]


def _grouped(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> Parts:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _named(frames: list[Frame], name: str) -> list[Frame]:
    return [frame._replace(part=", ".join(filter(None, (frame.part, name)))) for frame in frames]


def _by_difference(frames: list[Frame], slices: Slices) -> Parts:
    """Split by the image type, or else by a setting, that differs at one position."""
    if not (crowded := _untimed(slices)):
        return []
    keys: list[Callable[[Frame], tuple[str, ...]]] = [lambda frame: frame.image_type]
    if not is_time_series(slices):  # such as a T1 map's, whose inversion time changes
        keys += [partial(_setting, index) for index in range(len(SETTINGS))]
    for key in keys:
        most = max(len(set(map(key, images))) for images in crowded)
        if 1 < most == len(values := set(map(key, frames))):
            common = set.intersection(*map(set, values))
            return [
                _named(part, " ".join(word for word in key(part[0]) if word not in common))
                for part in _grouped(sorted(frames, key=_number), key)
            ]
    return []


def _setting(index: int, frame: Frame) -> tuple[str, ...]:
    return frame.settings[index : index + 1]


def _number(frame: Frame) -> tuple[float, int]:
    return frame.instance_number or 0, frame.number


def _passes(frames: list[Frame], slices: Slices) -> Parts:
    """Split by acquisition, if each pass is then one stack."""
    crowded = _untimed(slices)
    is_cine = any(len({image.clocks for image in images}) > 1 for images in slices)
    if is_cine and len(crowded) < max(len(slices), 2):
        return []  # a cine's retaken slices are told by their trigger times
    if crowded and not is_cine and is_time_series(slices):
        return []
    # MR acquires the odd and the even slices of one stack apart, but CT does not.
    if not crowded and frames[0].modality != "CT" and _has_one_step(slices):
        return []
    fitting = [
        parts
        for parts in _divisions(frames, max(map(len, slices)), has_shared=bool(crowded))
        if len(parts) > 1 and all(_is_one_pass(part, is_cine=is_cine) for part in parts)
    ]
    even = [parts for parts in fitting if all(map(_is_even, parts))]
    if not (found := even or (fitting if crowded else [])):
        return []
    parts = found[0]
    if len(slices) > 1 and all(_overlap_mm(*p) <= SAME_POSITION_MM for p in combinations(parts, 2)):
        return [[frame._replace(take=n) for n, part in enumerate(parts) for frame in part]]
    return [_named(part, f"pass {number}") for number, part in enumerate(parts, 1)]


def _has_one_step(slices: Slices) -> bool:
    """Return whether the slice positions are evenly spaced, allowing for a missing slice."""
    steps = np.diff(heights_of([images[0] for images in slices]))
    return len(steps) == 0 or bool(np.mean(steps < 1.1 * steps.min()) > 2 / 3)


def _is_even(frames: list[Frame]) -> bool:
    return is_even(heights_of([images[0] for images in by_position(frames)]))


def _is_one_pass(frames: list[Frame], *, is_cine: bool) -> bool:
    slices = _distinct_slices(frames)
    return not _untimed(slices) and is_cine == (len(slices[0]) > 1)


def _overlap_mm(first: list[Frame], second: list[Frame]) -> float:
    """Return the length that two blocks of images both span; negative if there is a gap."""
    ours, theirs = np.split(heights_of(first + second), [len(first)])
    return float(min(ours.max(), theirs.max()) - max(ours.min(), theirs.min()))


def _divisions(frames: list[Frame], count: int, *, has_shared: bool) -> Iterator[Parts]:
    """Yield the ways to divide images into passes, the most trusted first.

    Args:
        frames: The images of one series.
        count: The most images at one position.
        has_shared: Whether the passes have positions in common.
    """
    times = [frame.acquired_s for frame in frames if frame.acquired_s is not None]
    is_timed = len(times) == len(frames)
    times = across_midnight(times) if is_timed else [0.0] * len(frames)
    order = sorted(range(len(frames)), key=lambda n: (times[n], frames[n].acquisition or 0))
    in_order = [frames[index] for index in order]
    acquisitions = _grouped(in_order, lambda frame: frame.acquisition)
    if len(acquisitions) <= len(frames) / 2 or len(frames) == count:  # or each slice has its own
        if has_shared:
            yield _joined(acquisitions, _share_a_position)
        yield _joined(acquisitions, lambda *blocks: _overlap_mm(*blocks) > SAME_POSITION_MM)
    # Each slice may have a time of its own, and then the longest pauses lie between the passes.
    pauses = np.diff(np.sort(times))
    longest = np.argsort(-pauses)[: max(count - 1, 1)]
    if pauses[longest].min() > PAUSE_RATIO * np.delete(pauses, longest).max(initial=0):
        yield [in_order[a:b] for a, b in pairwise([0, *sorted(longest + 1), len(frames)])]
    if has_shared:
        yield _sweeps(frames)


def _share_a_position(first: list[Frame], second: list[Frame]) -> bool:
    return len(by_position(first + second)) < len(by_position(first)) + len(by_position(second))


def _joined(blocks: Parts, repeats: Callable[[list[Frame], list[Frame]], bool]) -> Parts:
    """Join successive blocks of slices into passes.

    A block starts the next pass if it `repeats` the present one, or lies behind its start.
    """
    parts = [list(blocks[0])]
    start = previous = blocks[0]
    for block in blocks[1:]:
        first, last, new = heights_of([start[0], previous[0], block[0]])
        is_behind = (new - first) * (last - first) < 0 and _overlap_mm(start, block) < 0
        if is_behind or repeats(parts[-1], block):
            parts.append([])
            start = block
        parts[-1] += block
        previous = block
    return parts


def _sweeps(frames: list[Frame]) -> Parts:
    """Cut images where their numbers stop advancing through the stack; nothing if in disorder."""
    copies = _grouped(sorted(frames, key=_number), _number)
    if any(len({frame.plane for frame in alike}) > 1 for alike in copies):
        return []
    steps, starts = np.diff(heights_of([alike[0] for alike in copies])), [0]
    for index, step in enumerate(steps):
        if index > starts[-1] and abs(step - steps[starts[-1]]) > abs(steps[starts[-1]]) / 2:
            starts.append(index + 1)
    sweeps = [copies[start:end] for start, end in pairwise([*starts, len(copies)])]
    if min(map(len, sweeps)) < FEWEST_SWEPT:
        return []
    return [[frame for alike in sweep for frame in alike] for sweep in sweeps]
