"""A split into anatomy and style that needs no training, only a mask.

The style is each region's distribution of intensities, and the sharpness and noise of the whole.
The anatomy is the regions, and where each voxel ranks in its own. It keeps all texture, and does
not change when a region's intensities pass through a rising curve. Areas at exactly 0 are taken
for padding, and stay so.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from medisent.fields import smooth

#: The quantiles that describe a region.
LEVELS = (0.01, 0.06, 0.16, 0.32, 0.5, 0.68, 0.84, 0.94, 0.99)
BINS = 128
#: A smaller region is drawn as the patch's other voxels are.
FEWEST_VOXELS = 20
#: The Gaussians, in voxels, that part an image into bands. The last band is what is left.
BANDS = (0.7, 1.4, 2.8)
#: A band is never scaled by more, so that faint noise does not become a pattern.
GAINS = (0.1, 2.0)


class Style(NamedTuple):
    """The intensity quantiles of each region of some patches, and the strength of their texture.

    Attributes:
        quantiles: `(B, C, regions + 1, LEVELS)`. The last are the whole patch's; NaN is unknown.
        grain: `(B, C, 2)`: the strength of the two finest bands, over that of the third.
    """

    quantiles: Tensor
    grain: Tensor


def style_of(image: Tensor, regions: Tensor, count: int) -> Style:
    """Read the style of `(B, C, *spatial)`, given indices `(B, *spatial)` of `count` regions."""
    padding = _padding(image)
    return Style(_quantiles(image, regions, count, padding), _bands(image, padding)[1])


def in_style(image: Tensor, regions: Tensor, style: Style) -> Tensor:
    """Draw each patch's anatomy in another style. Regions blend within a voxel of their borders."""
    count, padding = style.quantiles.shape[2] - 1, _padding(image)
    present = _quantiles(image, regions, count, padding)
    present = torch.where(present.isnan(), present[:, :, -1:], present).nan_to_num()
    as_the_rest = _through(
        present.flatten(2)[:, :, None], present[:, :, -1:], style.quantiles[:, :, -1:]
    )
    wanted = torch.where(style.quantiles.isnan(), as_the_rest.view_as(present), style.quantiles)
    wanted = torch.where(wanted.isnan(), present, wanted)

    values, steps = image.flatten(2)[:, :, None], torch.linspace(0, 1, BINS + 1).to(image)
    low, span = _range(values)
    curves = _through(low + span * steps, present[:, :, :-1], wanted[:, :, :-1])
    places = (values - low) / span * BINS
    below = places.long().clamp(max=BINS - 1)
    start, end = (curves.gather(3, (below + n).expand(-1, -1, count, -1)) for n in (0, 1))
    members = functional.one_hot(regions.clamp(min=0), count).movedim(-1, 1)
    shares = smooth(members.float(), 1.0).flatten(2)[:, None]
    drawn = (torch.lerp(start, end, places - below) * shares).sum(2).view_as(image)

    bands, grain = _bands(drawn, padding)
    gains = (style.grain / grain).nan_to_num(1).clamp(*GAINS)
    change = torch.einsum("bck,kbc...->bc...", gains - 1, bands)
    return (drawn + change) * ~padding


def _padding(image: Tensor) -> Tensor:
    return (image == 0) & (smooth((image == 0).float(), BANDS[-1]) > 0.4)


def _range(values: Tensor) -> tuple[Tensor, Tensor]:
    low, high = values.aminmax(dim=-1, keepdim=True)
    return low, high - low + 1e-6


def _quantiles(image: Tensor, regions: Tensor, count: int, padding: Tensor) -> Tensor:
    """Return each region's intensity quantiles, from histograms, which is faster than sorting."""
    values, regions = image.flatten(2), regions.flatten(1)[:, None]
    low, span = _range(values)
    bins = ((values - low) / span * BINS).long().clamp(max=BINS - 1) + regions.clamp(min=0) * BINS
    counted = (~padding.flatten(2) & (regions >= 0)).to(image.dtype)
    histograms = values.new_zeros(*values.shape[:2], count * BINS).scatter_add(2, bins, counted)
    histograms = histograms.unflatten(2, (count, BINS))
    histograms = torch.cat([histograms, histograms.sum(2, keepdim=True)], 2)
    below = functional.pad(histograms.cumsum(3), (1, 0))
    sizes = below[..., -1:]
    edges = low[..., None] + span[..., None] * torch.linspace(0, 1, BINS + 1).to(image)
    quantiles = _through(sizes * image.new_tensor(LEVELS), below, edges.expand_as(below))
    return torch.where(sizes >= FEWEST_VOXELS, quantiles, torch.nan)


def _through(values: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Map values by straight lines that take the knots `old` to `new`, along the last axis."""
    values = values.expand(*old.shape[:-1], -1).contiguous()
    above = torch.searchsorted(old.contiguous(), values).clamp(1, old.shape[-1] - 1)
    start, end = old.gather(-1, above - 1), old.gather(-1, above)
    share = ((values - start) / (end - start + 1e-9)).clamp(0, 1)
    inside = torch.lerp(new.gather(-1, above - 1), new.gather(-1, above), share)
    slope = (new[..., -1:] - new[..., :1]) / (old[..., -1:] - old[..., :1] + 1e-6)
    beyond = values - values.clamp(old[..., :1], old[..., -1:])
    return inside + slope.clamp(max=GAINS[1]) * beyond


def _bands(image: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two finest bands, which are 0 near the padding, and their `grain`."""
    inside = smooth(padding.float(), BANDS[1]) < 0.01
    bands = -torch.stack([image, *(smooth(image, sigma) for sigma in BANDS)]).diff(dim=0) * inside
    strengths = bands.abs().flatten(3).sum(3).movedim(0, 2)
    return bands[:2], strengths[..., :2] / strengths[..., 2:]
