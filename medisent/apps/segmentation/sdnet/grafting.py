"""The geometry of putting one slice's structures in the place of another's."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage


class Graft(NamedTuple):
    """Where each pixel of a mixed slice comes from.

    Attributes:
        region: The donor's structures, in their new place.
        donor: `(2, x, y)`: the places in the donor's slice.
        recipient: The places in the recipient's, whose other tissue makes room or closes in.
        reach: From 1 at the region to 0 where the recipient stays as it is.
    """

    region: np.ndarray
    donor: np.ndarray
    recipient: np.ndarray
    reach: np.ndarray


def matching_slices(recipient: np.ndarray, donor: np.ndarray) -> dict[int, int]:
    """For masks `(x, y, z)`: pair the marked slices that are equally far through each."""
    host_slices, donor_slices = (np.flatnonzero(mask.any((0, 1))) for mask in (recipient, donor))
    places = ((np.arange(len(host_slices)) + 0.5) * len(donor_slices) / len(host_slices)).astype(
        int
    )
    return dict(zip(host_slices.tolist(), donor_slices[places].tolist(), strict=True))


def bearing(chosen: np.ndarray, others: np.ndarray) -> float:
    """Return the in-plane angle at which the other structures lie from the chosen ones."""
    x, y, *_ = np.argwhere(others).mean(0) - np.argwhere(chosen).mean(0)
    return float(np.arctan2(y, x))


def sample(image: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Read a slice at these places, linearly."""
    return ndimage.map_coordinates(image.astype(np.float32), places, order=1, mode="nearest")


def _distance(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's signed distance from a mask's edge, negative inside."""
    outside, inside = map(ndimage.distance_transform_edt, (~mask, mask))
    return np.where(mask, 0.5 - inside, outside - 0.5)


def graft(recipient: np.ndarray, donor: np.ndarray, angle: float) -> Graft:
    """Match the centroids of two masks `(x, y)`. The donor's axes are turned by `angle`."""
    here, there = (np.argwhere(mask).mean(0)[:, None, None] for mask in (recipient, donor))
    pixels, cos, sin = np.indices(recipient.shape), np.cos(angle), np.sin(angle)
    from_donor = np.tensordot([[cos, -sin], [sin, cos]], pixels - here, 1) + there
    region = ndimage.map_coordinates(donor.astype(np.float32), from_donor, order=1) > 0.5
    if not region.any():  # a speck fell between pixels
        region.flat[np.abs(pixels - here).sum(0).argmin()] = True
    # Moving down the old outline's distance by the two distances' gap puts it on the new outline.
    old, new = _distance(recipient), _distance(region)
    rim = np.abs(new) < 1
    extent = 3 * np.abs(old[rim]).max() + 6
    reach = np.cos(np.pi / 2 * (new / extent).clip(0, 1)) ** 2
    slopes = np.array(np.gradient(ndimage.gaussian_filter(old, 1.5)))
    steps = slopes / np.maximum(np.hypot(*slopes), 0.3) * (new - old)
    return Graft(
        region, from_donor, pixels + reach * ndimage.gaussian_filter(steps, (0, 1, 1)), reach
    )
