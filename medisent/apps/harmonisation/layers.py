"""A site's style, region by region, for scans that have no mask.

The regions are the air, and layers of the body by their depth under the skin. So fat, which lies
outermost, can change apart from blood or brain that is as bright. A voxel's anatomy is its layer,
and how it ranks there among all of its site's scans. Unlike a scan's own ranks, those do not
change with the size of a lesion.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from medisent.apps.harmonisation.sampler import THRESHOLD
from medisent.data.augmentation.regions import FEWEST_VOXELS, LEVELS

#: Where each layer begins, under the skin.
DEPTHS_MM = (0.1, 14.0, 30.0)
#: With fewer subjects, a site's style could not be told from their anatomy.
FEWEST_SUBJECTS = 3
#: The most that a curve stretches or squeezes contrast, or it could split one tissue in two.
STEEPEST = 2.0
#: If bodies fill shares of the view that differ by more, their layers need not be the same parts.
MOST_UNLIKE = 0.25


class Layered(NamedTuple):
    """A normalised scan `(x, y, z)`, with each voxel's layer. The air is layer 0."""

    image: np.ndarray
    layers: np.ndarray

    @classmethod
    def of(cls, image: np.ndarray, spacing_mm: Sequence[float]) -> "Layered":
        """Divide a scan into air and the body's layers. The body includes its enclosed cavities."""
        image = image.astype(np.float32)
        bright = ndimage.gaussian_filter(image.clip(0, 1), (1, 1, 0)) > THRESHOLD
        depths = [
            ndimage.distance_transform_edt(np.pad(ndimage.binary_fill_holes(plane), 1), spacing_mm)
            for plane in np.moveaxis(bright, 2, 0)
        ]
        return cls(image, np.digitize(np.stack(depths, -1)[1:-1, 1:-1], DEPTHS_MM))

    @property
    def brightness(self) -> float:
        """The body's mean. It varies less between subjects than the highest percentile does."""
        body = self.image[self.layers > 0]
        return float(body.clip(0, 1).mean()) if body.size else 1.0

    @property
    def filled(self) -> float:
        """The body's share of the view."""
        return float((self.layers > 0).mean())

    def quantiles(self) -> np.ndarray:
        """Return `(layers, LEVELS)`, in units of `brightness`. A tiny layer has the whole's."""
        parts = (self.image[self.layers == layer] for layer in range(len(DEPTHS_MM) + 1))
        found = [np.quantile(p if p.size >= FEWEST_VOXELS else self.image, LEVELS) for p in parts]
        return np.array(found) / self.brightness


class SiteStyle(NamedTuple):
    """The mean brightness, body size and layer quantiles of a site's scans."""

    quantiles: list[list[float]]
    brightness: float
    filled: float

    @classmethod
    def of(cls, scans: Iterable[Layered]) -> "SiteStyle":
        """Average a site's scans, reading one at a time."""
        told = zip(*((s.quantiles(), s.brightness, s.filled) for s in scans), strict=True)
        return cls(*(np.mean(values, 0).tolist() for values in told))


def are_comparable(*parts: Layered | SiteStyle) -> bool:
    """Return whether the bodies are alike enough in size for their layers to correspond."""
    return bool(np.ptp([part.filled for part in parts]) <= MOST_UNLIKE)


def restyled(frame: np.ndarray, scan: Layered, source: SiteStyle, target: SiteStyle) -> np.ndarray:
    """Render a frame in the target site's style. Tissue layers blend at their borders."""
    usual = frame.astype(np.float32) * source.brightness / scan.brightness
    made = np.zeros_like(usual)
    for layer, (current, wanted) in enumerate(zip(source.quantiles, target.quantiles, strict=True)):
        levels = np.multiply(current, source.brightness), np.multiply(wanted, target.brightness)
        share = ndimage.gaussian_filter((scan.layers == layer).astype(np.float32), (1, 1, 0))
        made += share * level_curve(usual, *levels)
    return made


def level_curve(image: np.ndarray, current: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Take rising levels between 0 and 1 towards others. Values beyond keep their differences."""
    given, asked = (np.r_[0, levels.clip(0, 1), 1] for levels in (current, wanted))
    made = [0.0]
    for step, level in zip(np.diff(given), asked[1:], strict=True):
        made.append(np.clip(level, made[-1] + step / STEEPEST, made[-1] + step * STEEPEST))
    return image + np.interp(image, given, made - given)
