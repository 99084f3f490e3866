"""Ejection and filling rates from a curve of ventricular volumes, robust to noisy masks."""

import math

import numpy as np

#: With fewer frames, a true peak stands out as much as an error does.
FEWEST_FRAMES = 10
#: A frame is off if it lies further from its neighbours' median, as a share of the largest volume.
OFF_SHARE = 0.08


def _windows(curve: np.ndarray, reach: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(np.pad(curve, reach, "wrap"), 2 * reach + 1)


def steady_extremes(curve: np.ndarray) -> tuple[int, int]:
    """Return the frames of a smoothed volume curve's maximum and minimum, skipping outliers.

    A basal slice that drops in or out for a frame or two would otherwise be taken for either.
    """
    if len(curve) < FEWEST_FRAMES:
        return int(curve.argmax()), int(curve.argmin())
    medians = np.median(_windows(curve, 1 + (len(curve) >= 20)), 1)
    is_off = np.abs(curve - medians) > OFF_SHARE * medians.max()
    smooth = _windows(np.where(is_off, medians, curve), 1) @ [0.25, 0.5, 0.25]
    steady = np.ma.masked_array(smooth, is_off)
    return int(steady.argmax()), int(steady.argmin())


def peak_rates(curve: np.ndarray, frame_ms: float | None) -> tuple[float, float]:
    """Return the peak rates of ejection and of filling, in mL a second.

    Each frame's rate is the slope of a cubic through a fifth of the cycle. The fit never spans the
    last frame and the first, between which prospective gating leaves a gap.
    """
    if not frame_ms or len(curve) < FEWEST_FRAMES:
        return math.nan, math.nan
    width, slopes = max(2 * (len(curve) // 10) + 1, 5), []
    for frame in range(1, len(curve) - 1):
        start = min(max(frame - width // 2, 0), len(curve) - width)
        near = np.arange(start, start + width)
        slopes.append(np.polyfit(near - frame, curve[near], 3)[-2] * 1000 / frame_ms)
    return float(-min(slopes)), float(max(slopes))
