"""Whether a content code stays the same when only the style of its image changes."""

from typing import Any, NamedTuple

import numpy as np

from medisent.errors import MedisentError
from medisent.metrics.arrays import paired_samples


class ContentAgreement(NamedTuple):
    """Correlations of two content codes, up to 1.

    Attributes:
        paired: Between the codes of one anatomy in two styles.
        shuffled: Between the codes of different samples: what the common layout alone gives.
    """

    paired: float
    shuffled: float


def content_agreement(a: Any, b: Any) -> ContentAgreement:
    """Correlate the content maps `(n, K, *spatial)` of the same n anatomies in two styles.

    Each channel's mean over all samples and voxels is subtracted first, so a channel that is always
    on or always off earns nothing, and a constant code scores 0. The maps may be binary or not.

    Example:
        >>> maps = np.eye(4).reshape(4, 1, 4)
        >>> np.round(content_agreement(maps, 2 * maps), 2).tolist()
        [1.0, -0.33]
    """
    a, b = paired_samples(a, b, least=2)
    if a.shape != b.shape or a.ndim < 3:
        raise MedisentError(
            f"Both codes must have one shape, (n, K, *spatial), not {a.shape} and {b.shape}."
        )
    a, b = (maps.reshape(*maps.shape[:2], -1).astype(float) for maps in (a, b))
    a, b = a - a[:1, :, :1], b - b[:1, :, :1]  # a constant channel becomes exactly 0
    a, b = (maps - maps.mean((0, 2), keepdims=True) for maps in (a, b))
    if not (scale := np.linalg.norm(a) * np.linalg.norm(b)):
        return ContentAgreement(0.0, 0.0)
    paired = np.vdot(a, b)
    unpaired = (np.vdot(a.sum(0), b.sum(0)) - paired) / (len(a) - 1)
    return ContentAgreement(float(paired / scale), float(unpaired / scale))
