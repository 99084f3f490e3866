"""Ways to make a batch `(B, C, *spatial)` look as if another scanner had taken it.

None moves an edge, so labels stay true. Random numbers come from torch's generator.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import fft
from torch import Tensor
from torch.nn import functional

#: The side of a DCT block.
BLOCK = 8
HAS_ONEDNN = torch.backends.mkldnn.is_available()


def uniform(image: Tensor, low: float, high: float) -> Tensor:
    """Draw one number for each image and channel."""
    size = (*image.shape[:2], *[1] * (image.ndim - 2))
    return torch.rand(size, device=image.device) * (high - low) + low


def _moments(image: Tensor) -> tuple[Tensor, Tensor]:
    deviation, mean = torch.std_mean(image, tuple(range(2, image.ndim)), keepdim=True)
    return mean, deviation + 1e-5


def apply_gamma(image: Tensor, gamma: Tensor | float) -> Tensor:
    """Apply a gamma to each image, over the range 0 to 1, widened to include all its values."""
    axes = tuple(range(2, image.ndim))
    low = image.amin(axes, keepdim=True).clamp(max=0)
    span = image.amax(axes, keepdim=True).clamp(min=1) - low
    return ((image - low) / span).clamp(min=1e-12).log().mul(gamma).exp() * span + low


def gin(image: Tensor, blend: Tensor) -> Tensor:
    """Blend each channel with its output from a new, random network (GIN; Ouyang et al. 2022).

    The network sees a z-scored image, and the result keeps that norm. `blend` is `(B, C, 1, ...)`.
    """
    dims, (mean, deviation) = image.ndim - 2, _moments(image)
    plain = (image - mean) / deviation
    count, convolve = image.shape[:2].numel(), getattr(functional, f"conv{dims}d")
    features = plain.flatten(0, 1)[None]
    for inputs, outputs in ((1, 2), (2, 2), (2, 2), (2, 1)):
        size = 1 + 2 * int(torch.randint(2, ()))
        kernel = torch.randn(count * outputs, inputs, *[size] * dims, device=image.device)
        bias = torch.randn(count * outputs, device=image.device)
        padded = functional.pad(features, [size // 2] * 2 * dims, "replicate")
        # torch gives a single small image to a kernel that is ten times as slow as oneDNN's.
        padded = padded.to_mkldnn() if dims == 3 and padded.is_cpu and HAS_ONEDNN else padded
        features = convolve(padded, kernel, bias, groups=count).to_dense()
        features = functional.leaky_relu(features) if outputs > 1 else features
    mixed = torch.lerp(plain, features.reshape_as(image), blend)
    norms = [x.flatten(2).norm(dim=2).view_as(mean) for x in (plain, mixed)]
    return mixed * norms[0] / (norms[1] + 1e-5) * deviation + mean


def apply_curve(image: Tensor, knots: Tensor) -> Tensor:
    """Map each channel's range through straight lines between `knots` `(B, C, n)`, from 0 to 1."""
    values, steps = image.flatten(2), knots.shape[2] - 1
    low, high = values.aminmax(dim=2, keepdim=True)
    places = (values - low) / (high - low + 1e-6) * steps
    below = places.long().clamp(max=steps - 1)
    mapped = torch.lerp(knots.gather(2, below), knots.gather(2, below + 1), places - below)
    return (mapped * (high - low) + low).view(image.shape)


def random_curve(image: Tensor, pieces: int = 4) -> Tensor:
    """Map intensities through a random piecewise linear curve, which may be flat or fall."""
    slopes = torch.empty(*image.shape[:2], pieces, device=image.device).uniform_(-0.3, 1)
    heights = functional.pad(slopes.cumsum(2), (1, 0))
    low, high = heights.aminmax(dim=2, keepdim=True)
    return apply_curve(image, (heights - low) / (high - low + 1e-6))


def swap_amplitudes(image: Tensor, reference: Tensor, share: Tensor, window: float) -> Tensor:
    """Move the lowest frequencies' amplitudes towards a reference's (Yang and Soatto 2020).

    The phase stays. `window` is the highest frequency that moves, in cycles for each voxel.
    """
    axes = tuple(range(2, image.ndim))
    spectrum, other = (torch.fft.fftn(x, dim=axes) for x in (image, reference))
    steps = [torch.fft.fftfreq(size, device=image.device).abs() for size in image.shape[2:]]
    inside = torch.stack(torch.meshgrid(*steps, indexing="ij")).amax(0) <= window
    amplitude = torch.lerp(spectrum.abs(), other.abs(), share * inside)
    return torch.fft.ifftn(torch.polar(amplitude, spectrum.angle()), dim=axes).real


def match_bands(image: Tensor, reference: Tensor, bands: Sequence[int]) -> Tensor:
    """Give some bands of the in-plane block DCT a reference's histogram (Huang et al. 2021).

    Bands are numbered from 0 to 63, in JPEG's zig-zag order.
    """
    basis = image.new_tensor(fft.dct(np.eye(BLOCK), axis=0, norm="ortho"))
    order = sorted(np.ndindex(BLOCK, BLOCK), key=lambda at: (sum(at), at[1 - sum(at) % 2]))
    chosen = torch.einsum("ux,vy->uvxy", basis, basis).flatten(0, 1)
    chosen = chosen[[order[band][0] * BLOCK + order[band][1] for band in bands]]
    width, height = image.shape[2:4]

    def coefficients(batch: Tensor) -> Tensor:
        padding = (0, 0, 0, -height % BLOCK, 0, -width % BLOCK)
        slabs = functional.pad(batch.reshape(*batch.shape[:4], -1), padding, "replicate")
        blocks = slabs.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
        return torch.einsum("bcixjyz,kxy->bckijz", blocks, chosen)

    original = coefficients(image)
    wanted = coefficients(reference).flatten(3).sort(3)[0]
    matched = torch.empty_like(wanted).scatter(
        3, original.flatten(3).argsort(dim=3, stable=True), wanted
    )
    change = torch.einsum("bckijz,kxy->bcixjyz", matched.view(original.shape) - original, chosen)
    return image + change.flatten(4, 5).flatten(2, 3)[:, :, :width, :height].reshape_as(image)


def blur(image: Tensor, sigma: Tensor) -> Tensor:
    """Smooth in plane with a Gaussian. `sigma` is in voxels, `(B, C, 1, ...)`."""
    offsets = torch.arange(-4, 5, device=image.device)
    weights = (-0.5 * (offsets / sigma[..., None]) ** 2).softmax(-1)
    for axis in (2, 3):
        places = torch.arange(image.shape[axis], device=image.device)
        shifted = (
            image.index_select(axis, (places + o).clamp(0, len(places) - 1)) for o in offsets
        )
        image = sum(x * w for x, w in zip(shifted, weights.unbind(-1), strict=True))  # type: ignore[assignment]
    return image


def _sharpen(image: Tensor) -> Tensor:
    smooth = blur(image, uniform(image, 1.0, 1.5))
    return smooth + uniform(image, 10, 30) * (smooth - blur(smooth, uniform(image, 0.4, 0.6)))


#: BigAug's changes of quality and appearance (Zhang et al. 2020), for intensities of 0 to 1.
BIGAUG: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: blur(x, uniform(x, 0.25, 1.5)),
    _sharpen,
    lambda x: x + torch.randn_like(x) * uniform(x, 0.1, 1.0) * _moments(x)[1],
    lambda x: x + uniform(x, -0.1, 0.1),
    lambda x: apply_gamma(x, uniform(x, math.log(0.5), math.log(4.5)).exp()),
    lambda x: x * uniform(x, 0.9, 1.1) + uniform(x, -0.1, 0.1),
)
