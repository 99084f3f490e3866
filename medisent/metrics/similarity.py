"""How alike two images look."""

from typing import Any

import numpy as np
from scipy import ndimage
from scipy.stats import entropy

WINDOW = 7


def psnr(a: Any, b: Any) -> Any:
    """Return the PSNR in dB of each of two batches of tensors, whose values span 1."""
    return -10 * (a - b).square().flatten(1).mean(1).clamp(min=1e-10).log10()


def normalised_mutual_information(a: np.ndarray, b: np.ndarray, bins: int = 32) -> float:
    """Return (H(a) + H(b)) / H(a, b) where `b` is not NaN: from 1 if unrelated, up to 2.

    It is Studholme et al.'s (1999), and asks nothing of how the two contrasts relate.
    """
    a, b = (image[~np.isnan(b)] for image in (a, b))
    if not a.size:
        return 1.0
    clipped = [image.clip(*np.percentile(image, (0.5, 99.5))) for image in (a, b)]
    counts = np.histogram2d(clipped[0], clipped[1], bins)[0]
    first, second, joint = map(entropy, (counts.sum(0), counts.sum(1), counts.ravel()))
    return float((first + second) / joint) if joint else 1.0


def slice_ssim(a: np.ndarray, b: np.ndarray, value_range: float) -> np.ndarray:
    """Return the SSIM (Wang et al. 2004) of each slice of two `(x, y, z)` images.

    It is the mean over all whole 7 by 7 windows, with equal weights and sample covariances.
    """
    a, b, rim = a.astype(float), b.astype(float), WINDOW // 2
    mean_a, mean_b, aa, bb, ab = (
        ndimage.uniform_filter(image, (WINDOW, WINDOW, 1))[rim:-rim, rim:-rim]
        for image in (a, b, a * a, b * b, a * b)
    )
    unbiased, squares = WINDOW**2 / (WINDOW**2 - 1), mean_a**2 + mean_b**2
    first, second = (0.01 * value_range) ** 2, (0.03 * value_range) ** 2
    brightness = (2 * mean_a * mean_b + first) / (squares + first)
    structure = (2 * unbiased * (ab - mean_a * mean_b) + second) / (
        unbiased * (aa + bb - squares) + second
    )
    return (brightness * structure).mean((0, 1))
