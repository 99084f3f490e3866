"""Flags for a stack that does not hold the whole heart, so that its volumes are too small."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from medisent.apps.cardiac.measures import LV, MYO, NAMES, RV
from medisent.apps.cardiac.wall import ring_of, stack_of
from medisent.io.dicom.stack import Stack
from medisent.io.volume import Volume, voxel_ml

#: Numbers that describe the `base` and the `apex` of a stack.
Signs = dict[str, list[float]]
CUT_STACK = "Cut stack"
#: The kinds of flag that no correction of the mask takes away.
OF_THE_EXAM = "Missing images", "Doubtful view"
#: Usual protocols have at most 10 mm from one slice to the next.
WIDEST_STEP_MM = 12.0
#: A slice's structure flickers if it twice vanishes and returns with this share of the volume.
FLICKER_SHARE = 0.05
#: For each end, the weights of `end_signs` and their limit. `benchmarks/cut_stacks.py` fits
#: them, by logistic regression on ACDC's training and validation patients.
CUT = {
    "base": ([2.1, 4.4, -1.1, -1.4, -7.1, -7.2, 6.3], 4.8),
    "apex": ([0.5, 15.6, 6.4, 6.8, 6.4, -3.9, 2.5], 8.3),
}


def exam_flags(mask: Volume) -> list[str]:
    """Return the flags that the DICOM headers raise: a doubtful view, or missing images."""
    if not isinstance(stack := mask.header, Stack) or stack.scan is None:
        return []
    flags = []
    if stack.scan.doubt:
        flags.append(
            f"Doubtful view: {stack.scan.doubt}, so the exam's longest stack was taken. Check "
            "that this stack is a short-axis cine, or choose another with --series."
        )
    # The count is of one series, or of the whole stack where each slice is a series.
    images = {
        (frame.sop_uid, frame.number, frame.plane, frame.clocks): frame
        for frame in stack.scan.frames
    }
    counts, used = (
        Counter(f.series for f in images.values()),
        len(stack.frames) * len(stack.frames[0]),
    )
    for frame in sorted((frames[0] for frames in stack.frames), key=lambda f: counts[f.series]):
        if counts[frame.series] < frame.image_count not in (used, len(images)):
            flags.append(
                f"Missing images: the headers count {frame.image_count} in the acquisition, but "
                f"{len(images) if frame.image_count > len(images) else counts[frame.series]} are "
                f"here, so volumes may be too low. Export series {frame.series_number} again."
            )
            break
    return flags


def coverage_flags(mask: Volume, frames: Sequence[int]) -> Iterator[str]:
    """Yield the flags that the mask raises about coverage. Its ends are judged in `frames`."""
    array, steps = stack_of(mask.at(0))
    if (step_mm := _step_mm(steps)) > WIDEST_STEP_MM and array.shape[2] > 1:
        yield (
            f"Wide gaps: the slices are {step_mm:.1f} mm apart, too far for their sum to be the "
            "volume. Check whether some are missing from the export."
        )
    yield from cut_flags([end_signs(mask.at(frame)) for frame in frames])
    yield from _flickers(mask)


def cut_flags(signs: Sequence[Signs]) -> list[str]:
    """Return a flag if the frames' `end_signs` show a stack that ends inside the ventricles."""
    cut = [end for end in CUT if signs and all(signs) and cut_score(signs, end) > CUT[end][1]]
    return [
        (
            f"{CUT_STACK}: the stack seems to end inside the ventricles, at the "
            f"{' and the '.join(cut)}, so volumes may be too low. Check that the slices reach from "
            "the valves to the apex."
        )
    ] * bool(cut)


def _step_mm(steps: np.ndarray) -> float:
    return float(abs(np.linalg.det(steps)) / np.linalg.norm(np.cross(steps[:, 0], steps[:, 1])))


def cut_score(signs: Sequence[Signs], end: str) -> float:
    """Return how likely the stack is cut short, from the end slices of some frames.

    An end of the stack counts as whole if the left ventricle is absent there in any frame.
    """
    at_end = np.array([of_frame[end] for of_frame in signs])
    return float(at_end.mean(0) @ CUT[end][0]) if at_end[:, 1].all() else -np.inf


def base_direction(areas: np.ndarray) -> int:
    """Return 1 if the slices run from the base to the apex, and else -1, by the heart's areas."""
    areas = np.trim_zeros(areas)
    half = max(len(areas) // 2, 1)
    return 1 if areas[:half].sum() >= areas[-half:].sum() else -1


def end_signs(mask: Volume) -> Signs:
    """Describe the slice at each end of a 3D mask's stack, unless it has no cavity at all.

    The signs are that slice's share of the largest cavity, left ventricle and right ventricle; how
    much the last two grow within 20 mm; the heart's length over its width; and the wall's evenness.
    """
    array, steps = stack_of(mask)
    spacing_mm, step_mm = np.linalg.norm(steps[:, :2], axis=0), _step_mm(steps)
    areas = np.array([(array == mask.classes.get(name, -1)).sum((0, 1)) for name in (LV, MYO, RV)])
    if not areas[0].any():
        return {}
    from_base, signs = base_direction(areas.sum(0)), {}
    for end, direction in (("base", from_base), ("apex", -from_base)):
        cavity, muscle, right = areas[:, ::direction]
        left, inner = cavity + muscle, min(round(20 / step_mm), len(cavity) - 1)
        width_mm = 2 * np.sqrt(left.max() * spacing_mm.prod() / np.pi)
        ring = ring_of(array[..., ::direction][..., 0], mask.classes, spacing_mm)
        signs[end] = [
            cavity[0] / cavity.max(),
            left[0] / left.max(),
            right[0] / right.max() if right.any() else cavity[0] / cavity.max(),
            (left[inner] - left[0]) / left.max(),
            (right[inner] - right[0]) / max(right.max(), 1),
            np.count_nonzero(left) * step_mm / width_mm,
            ring.thickness_mm.min() / max(ring.thickness_mm.mean(), 0.1) if ring else 0.0,
        ]
    return signs


def _flickers(mask: Volume) -> Iterator[str]:
    """Flag a structure that enters and leaves a slice more than once in a heartbeat."""
    frames = (
        [stack_of(mask.at(frame))[0] for frame in range(mask.frames)] if mask.frames > 3 else []
    )
    for name in (LV, RV) if frames else ():
        value = mask.classes.get(name, -1)
        sizes = np.array([np.count_nonzero(frame == value, (0, 1)) for frame in frames])
        there = sizes > 0
        turns = np.cumsum(there & ~np.roll(there, 1, 0), 0)
        for index in np.flatnonzero(turns[-1] > 1):
            visits = turns[:, index] % turns[-1, index]
            least = min(sizes[visits == visit, index].max() for visit in np.unique(visits))
            if least > FLICKER_SHARE * sizes.sum(1).max():
                yield (
                    f"Flickering structure: {least * voxel_ml(mask):.0f} mL of the {NAMES[name]} "
                    f"come and go between frames in slice {index + 1}. Check it at ED and ES."
                )
