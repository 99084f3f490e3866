"""Layers that several networks share."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

NormKind = Literal["batch", "instance", "group"]
Binarisation = Literal["argmax", "round", "gumbel"]

#: By the number of spatial axes. MONAI has such tables too, but takes seconds to import.
CONVOLUTION: dict[int, Any] = {2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED: dict[int, Any] = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
BATCH_NORM: dict[int, Any] = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def conv(
    dims: int,
    inputs: int,
    outputs: int,
    kernel: int | Sequence[int] = 3,
    stride: int | Sequence[int] = 1,
    *,
    bias: bool = True,
) -> nn.Module:
    """A convolution that divides the size by its stride."""
    sizes = [kernel] * dims if isinstance(kernel, int) else kernel
    padding = [(size - 1) // 2 for size in sizes]
    return CONVOLUTION[dims](inputs, outputs, sizes, stride, padding, bias=bias)


def conv_norm(
    dims: int,
    inputs: int,
    outputs: int,
    kernel: int | Sequence[int] = 3,
    stride: int | Sequence[int] = 1,
    *,
    norm: NormKind | None,
) -> nn.Sequential:
    """Convolution, normalisation and ReLU."""
    layer: nn.Module = nn.Identity()
    if norm == "batch":
        layer = BATCH_NORM[dims](outputs)
    elif norm:
        groups = outputs if norm == "instance" else max(g for g in (1, 2, 4) if outputs % g == 0)
        layer = nn.GroupNorm(groups, outputs)
    return nn.Sequential(
        conv(dims, inputs, outputs, kernel, stride, bias=not norm), layer, nn.ReLU(inplace=True)
    )


class Residual(nn.Module):
    """Two convolutions beside a shortcut."""

    def __init__(self, dims: int, width: int, *, norm: NormKind | None) -> None:
        super().__init__()
        first, second = (conv_norm(dims, width, width, norm=norm) for _ in range(2))
        self.body = nn.Sequential(*first, *list(second)[:-1])

    def forward(self, features: Tensor) -> Tensor:
        """Return features of the input's shape."""
        return functional.relu(features + self.body(features))


def stretch(features: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `(B, C, *spatial)` linearly. Transposed convolutions would leave checkerboards."""
    mode = "bilinear" if features.ndim == 4 else "trilinear"
    return functional.interpolate(features, list(size), mode=mode)


def crop(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Cut `(B, C, *spatial)` down to a size, which undoes padding at the far edges."""
    return maps[tuple(map(slice, (None, None, *size)))]


def main_output(outputs: Any, image: Tensor) -> Tensor:
    """Return a network's finest logits. Deep supervision gives several, listed or stacked."""
    logits = outputs[0] if isinstance(outputs, list | tuple) else outputs
    return logits[:, 0] if logits.ndim > image.ndim else logits


def require_one_channel(network: nn.Module, in_channels: int) -> None:
    """Refuse several channels, for a network that draws one image."""
    if in_channels != 1:
        raise ValueError(f"{type(network).__name__} takes in_channels=1, not {in_channels}.")


def in_fast_layout(network: nn.Module, dims: int) -> None:
    """Store the weights of convolutions in the layout that they are quickest in."""
    for layer in network.modules():
        if isinstance(layer, CONVOLUTION[dims] | TRANSPOSED[dims]):
            layer.to(memory_format=torch.channels_last if dims == 2 else torch.channels_last_3d)


def channels_last(features: Tensor) -> Tensor:
    """Return the features in the layout that convolutions are quickest on. ONNX has no layouts."""
    layout = torch.channels_last if features.ndim == 4 else torch.channels_last_3d
    return features if torch.jit.is_tracing() else features.contiguous(memory_format=layout)


def every_other(features: Tensor) -> Tensor:
    """Halve `(B, C, *spatial)` along each spatial axis, without mixing values."""
    return features[(slice(None),) * 2 + (slice(None, None, 2),) * (features.ndim - 2)]


def standardise_locally(image: Tensor, sigma: float) -> Tensor:
    """Subtract each voxel's in-plane surroundings' mean, and divide by their deviation.

    The surroundings are a Gaussian of `sigma` voxels. A floor keeps flat regions flat.
    """

    def smoothing(size: int) -> Tensor:
        places = torch.arange(size, dtype=torch.float32, device=image.device)
        return (-0.5 * ((places[:, None] - places) / sigma) ** 2).clamp(min=-30).softmax(1)

    last = image.ndim - 2, image.ndim - 1
    with torch.autocast("cuda" if image.is_cuda else "cpu", enabled=False):
        planes = image.float().movedim((2, 3), last)
        rows, columns = smoothing(image.shape[2]), smoothing(image.shape[3]).T
        centred = planes - rows @ planes @ columns
        deviation = (rows @ centred.square() @ columns + 0.02**2).sqrt()
        return (centred / deviation).movedim(last, (2, 3))


def mix_styles(features: Tensor) -> Tensor:
    """MixStyle: blend channel means and deviations between samples (Zhou et al. 2021)."""
    axes, count = tuple(range(2, features.ndim)), len(features)
    variance, mean = torch.var_mean(features.detach(), axes, correction=0, keepdim=True)
    statistics = torch.stack([mean, (variance + 1e-6).sqrt()])
    share = torch.distributions.Beta(0.1, 0.1).sample((count, *[1] * (features.ndim - 1)))
    new_mean, new_deviation = torch.lerp(
        statistics, statistics[:, torch.randperm(count)], share.to(statistics)
    )
    return (features - mean) * (new_deviation / statistics[1]) + new_mean


def reverse_gradient(features: Tensor, strength: float) -> Tensor:
    """Return the features as they are, with their gradient times `-strength` (Ganin 2015)."""
    return features.detach() - strength * (features - features.detach())


def binarise(
    logits: Tensor, how: Binarisation, *, sample: bool, tied: int = 0
) -> tuple[Tensor, Tensor]:
    """Turn `(B, K, *spatial)` logits into channels of exactly 0 and 1.

    Args:
        logits: One map for each channel.
        how: `argmax` and `gumbel` put each voxel in one channel. `round` leaves a voxel in none
            if no channel has a probability above one half.
        sample: Whether `gumbel` adds its noise, as it does in training only.
        tied: If given, the channels after so many count as one against these. Otherwise a
            background that is divided would lose to a class that is less likely than it.

    Returns:
        The binary channels, which pass their gradient straight through, and the probabilities.
    """
    soft = drawn = logits.float().softmax(1)
    if how == "gumbel" and sample:
        drawn = (logits.float() - torch.empty_like(soft).exponential_().add(1e-12).log()).softmax(1)
    if how == "round":
        hard = drawn.detach().round()
    else:
        winner = drawn.detach().max(1, keepdim=True)[1]
        if tied:
            of_classes, free = drawn.detach().tensor_split([tied], 1)
            background = free.sum(1, keepdim=True) > of_classes.amax(1, keepdim=True)
            winner = torch.where(background, tied + free.max(1, keepdim=True)[1], winner)
        hard = torch.zeros_like(drawn).scatter(1, winner, 1.0)
    return (hard + (drawn - drawn.detach()) if drawn.requires_grad else hard), soft
