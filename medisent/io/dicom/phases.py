"""Putting the images at each position of a scan in time order, with as many at every position."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medisent.errors import ImageError
from medisent.io.dicom.frames import Frame
from medisent.io.dicom.positions import Slices
from medisent.io.dicom.timing import across_midnight

#: With no other sign of a time series, it takes so many images at every position.
FEWEST_UNTIMED = 5
#: A slice with a smaller share of another's phases has lost images.
FEWEST_SHARE = 0.7
#: Rounding noise allowed in the components of a diffusion gradient's direction.
SAME_DIRECTION = 0.01


class Order(NamedTuple):
    """A sort key for each image of one slice, and the assumption behind that order."""

    times: list[float]
    remark: str = ""


def without_retakes(slices: Slices, source: Path, *, allowed: bool) -> tuple[Slices, list[str]]:
    """Keep the last acquisition at each position, if that is `allowed`, and say where."""
    counts = Counter(len(take) for frames in slices for take in _series_at(frames))
    usual, kept, retaken = max(counts, key=lambda count: (counts[count], -count)), [], []
    for index, frames in enumerate(slices):
        takes = [take for series in _series_at(frames) for take in _repeats(series, usual)]
        whole = [take for take in takes if len(take) >= FEWEST_SHARE * usual]
        kept.append((whole or takes)[-1])
        retaken += [index + 1] * (len(takes) > 1)
    if retaken and not allowed:
        numbers = sorted({frame.series_number for frames in slices for frame in frames})
        at_first = sorted({frame.series_number for frame in slices[retaken[0] - 1]})
        raise ImageError(
            f"{_place(slices, retaken[0] - 1, source)} was acquired more than once, in series "
            f"{' and '.join(map(str, at_first))}. To keep every slice, and the last of each that "
            f"was repeated, give --series {','.join(map(str, numbers))}."
        )
    where = ", ".join(map(str, retaken))
    remark = f"slice {where} of {len(slices)} was acquired more than once, and the last was taken."
    return kept, [remark] * bool(retaken)


def _series_at(frames: list[Frame]) -> Slices:
    series: dict[tuple[str, int], list[Frame]] = {}
    for frame in sorted(frames, key=lambda f: (f.series_number, f.take, f.instance_number or 0)):
        series.setdefault((frame.series, frame.take), []).append(frame)
    return list(series.values())


def _repeats(frames: list[Frame], usual: int) -> Slices:
    """Return the acquisitions at one slice position.

    Within one series, a repeated slice has twice the images, and its times start again.
    """
    takes = [frames[start : start + usual] for start in range(0, len(frames), usual)]
    if usual == 1 or len(frames) % usual or len(takes) == 1:
        return [frames]
    times = [phase_times(take) for take in takes]
    if any(of_take is None for of_take in times):
        return [frames]
    starts, ends = ([end(of_take or [0]) for of_take in times] for end in (min, max))
    return takes if max(starts) < min(ends) else [frames]


def in_time_order(slices: Slices, source: Path) -> tuple[Slices, list[str]]:
    """Return each slice's images in time order, and the assumptions behind that order."""
    counts = Counter(map(len, slices))
    if set(counts) == {1}:
        return slices, []
    usual = max(counts, key=lambda count: (counts[count], count))
    ordered, times, remark = [], [], ""
    for index, frames in enumerate(slices):  # trigger times differ between slices
        order = _order(frames, slices[0]) if len(frames) > 1 else Order([0])
        if order is None or (len(frames) > 1 and usual == 1):
            raise _not_told_apart(slices, index, source)
        ordered.append([frames[place] for place in np.argsort(order.times, kind="stable")])
        times.append(np.sort(order.times))
        remark = order.remark or remark
    remarks = [remark] * bool(remark)
    if len(counts) == 1:
        return _with_directions_aligned(ordered, source), remarks
    _refuse_lost_images(ordered, times, usual, source)
    fewest, most = min(counts), max(counts)
    remark = f"its slices have {fewest} to {most} phases, and {fewest} of each were taken."
    return _equalised(ordered, times), [*remarks, remark]


def _place(slices: Slices, index: int, source: Path) -> str:
    return f"{source}: slice {index + 1} of {len(slices)} ({slices[index][0].path})"


def _not_told_apart(slices: Slices, index: int, source: Path) -> ImageError:
    first, *others = (frame.path for frame in slices[index])
    if first == others[0]:
        remedy = "Export the scans in this file as separate series, or convert it with dcm2niix."
    elif min(map(len, slices)) == 1:
        remedy = (
            f"The next one is {others[0]}. Keep one image of each position in the folder, and "
            "move the others out of it."
        )
    else:
        remedy = (
            "Move the files of each scan into a folder of their own, and give one of the folders. "
            "If an anonymiser removed their times, export them again with those kept."
        )
    return ImageError(
        f"{_place(slices, index, source)} has more than one image at the same position. They are "
        f"not the phases of a cine, and no header field sorts them into scans. {remedy}"
    )


def is_time_series(slices: Slices) -> bool:
    """Return whether the images at each position are frames of one scan, and not several scans."""
    first = slices[0][0]
    is_declared = first.phase_count > 1 or first.is_diffusion
    is_gated = any(_distinct(zip(*(f.gates for f in frames), strict=True)) for frames in slices)
    is_long = np.median(list(map(len, slices))) >= FEWEST_UNTIMED
    return bool(is_declared or is_gated or is_long) and all(
        _order(frames, slices[0]) for frames in slices if len(frames) > 1
    )


def phase_times(frames: list[Frame]) -> list[float] | None:
    """Return the trigger times or temporal positions of one slice's images, if they all differ."""
    return _distinct(zip(*(frame.clocks for frame in frames), strict=True))


def _distinct(clocks: Iterable[Sequence[float | None]]) -> list[float] | None:
    """Return the values of the first time field that differs between all the images."""
    for clock in clocks:
        times = [time for time in clock if time is not None]
        if len(set(times)) == len(clock) > 1:
            return times
    return None


def _order(frames: list[Frame], first_slice: list[Frame]) -> Order | None:
    """Return the order of one slice's images, by the most trusted field that tells them apart."""
    if times := phase_times(frames) or _distinct(zip(*(f.gates for f in frames), strict=True)):
        return Order(times)
    acquired = _distinct([[frame.acquired_s for frame in frames]])
    times = across_midnight(acquired) if acquired else _distinct([[f.acquisition for f in frames]])
    if times:
        repeats = len({frame.trigger_ms for frame in frames}) > 1
        return Order(times, "its trigger times repeat, so it is in order of acquisition." * repeats)
    untimed = "its images have no times, so they are in the order of their numbers."
    indices = sorted({frame.indices for frame in frames})
    first = frames[0]
    if len(indices) == len(frames):
        is_expected = first.modality == "PT" or first.is_diffusion  # PET's index is that of time
        return Order(
            [indices.index(frame.indices) for frame in frames], untimed * (not is_expected)
        )
    numbers = _numbers(frames)
    if first.is_diffusion and any(any(frame.direction) for frame in frames):
        return Order(numbers)
    # Anonymisers may remove the times. Numbers stand in for them if they run in even steps, or
    # in diffusion, where the b-values take turns, in the same steps at every position.
    steps, first_steps = np.diff(sorted(numbers)), np.diff(sorted(_numbers(first_slice)))
    is_regular = len(set(steps)) == 1 or (first.is_diffusion and np.array_equal(steps, first_steps))
    is_series = first.phase_count > 1 or first.is_diffusion or len(frames) >= FEWEST_UNTIMED
    return Order(numbers, untimed) if is_series and is_regular and steps.all() else None


def _numbers(frames: list[Frame]) -> list[float]:
    return [float((frame.instance_number or 0) + frame.number) for frame in frames]


def _with_directions_aligned(slices: Slices, source: Path) -> Slices:
    """Give every slice of a diffusion scan the first slice's order of gradient directions."""
    if not slices[0][0].b_value:
        return slices
    aligned = []
    for index, frames in enumerate(slices):
        left, matched = list(frames), []
        for wanted in slices[0]:
            if not (found := next((f for f in left if _same_direction(f, wanted)), None)):
                raise ImageError(
                    f"{_place(slices, index, source)} lacks a diffusion direction that slice 1 "
                    "has, so images are missing. Export the series again."
                )
            left.remove(found)
            matched.append(found)
        aligned.append(matched)
    return aligned


def _same_direction(a: Frame, b: Frame) -> bool:
    pairs = zip_longest(a.direction, b.direction, fillvalue=0.0)
    return all(abs(ours - theirs) <= SAME_DIRECTION for ours, theirs in pairs)


def _refuse_lost_images(slices: Slices, times: list[np.ndarray], usual: int, source: Path) -> None:
    """Refuse slices with unequal numbers of images, unless cardiac gating explains that."""
    most, first = max(map(len, slices)), slices[0][0]
    may_be_gated = first.trigger_ms is not None or first.phase_count > 1 or most >= FEWEST_UNTIMED
    may_be_gated &= not (first.is_diffusion or first.modality == "PT")
    for index in sorted(range(len(slices)), key=lambda n: len(slices[n])):  # the fewest first
        frames, time = slices[index], times[index]
        steps, declared = np.diff(time), frames[0].phase_count
        is_whole = len(frames) == declared if declared else len(frames) >= FEWEST_SHARE * most
        if may_be_gated and is_whole and len(frames) > 1:
            is_timed = frames[0].trigger_ms is not None
            starts_late = is_timed and time[0] - min(t[0] for t in times) > 0.9 * steps.min()
            if steps.max() < 1.5 * steps.min() and not starts_late:
                continue
        if len(frames) < max(most, declared):
            raise ImageError(
                f"{_place(slices, index, source)} has {len(frames)} phases, but others have "
                f"{usual if usual != len(frames) else most}: the counts are unequal because "
                f"images are missing. Export series {frames[0].series_number} again."
            )


def _equalised(slices: Slices, times: list[np.ndarray]) -> Slices:
    """Return the same number of phases for every slice.

    Prospective gating has one interval for all slices. Retrospective gating spans one beat.
    """
    fewest = min(map(len, slices))
    intervals = np.array([np.ptp(time) / (len(time) - 1) for time in times])
    if slices[0][0].trigger_ms is not None and np.ptp(intervals) <= 0.02 * intervals.mean():
        return [frames[:fewest] for frames in slices]
    return [
        [frames[round(phase * len(frames) / fewest)] for phase in range(fewest)]
        for frames in slices
    ]
