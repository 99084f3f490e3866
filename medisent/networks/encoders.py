"""The encoder of the content-style networks, which may be any segmentation network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from medisent.networks.blocks import crop, main_output
from medisent.networks.unet import Encoded, UNet


class Parts(NamedTuple):
    """The content, style and reconstruction of an image.

    Attributes:
        content: Maps `(B, K, *spatial)` of where things are.
        style: What else it takes to draw the image. For most networks a vector, `(B, Z)`.
        reconstruction: The image as both describe it.
    """

    content: Tensor
    style: Tensor
    reconstruction: Tensor

    @property
    def anatomy(self) -> Tensor:
        """The content, as SDNet's paper calls it."""
        return self.content


class WrappedEncoder(nn.Module):
    """Lets any segmentation network stand in for the `UNet`, as one level at full resolution.

    Args:
        network: Maps `(B, C, *spatial)` to `(B, K, *spatial)`.
        multiple: Along each axis, images are padded to a multiple of this.
    """

    #: The network's inner features are unknown, so SDNet's tissue head gets none.
    context_width = 0

    def __init__(self, network: nn.Module, multiple: Sequence[int]) -> None:
        super().__init__()
        self.network, self.multiple, self.stride = network, list(multiple), [1] * len(multiple)

    def encode(self, image: Tensor) -> list[Tensor]:
        """Return the network's output, as the only level."""
        return [self(image)]

    def decode(self, levels: Sequence[Tensor]) -> Tensor:
        """Return the only level."""
        return levels[0]

    def enlarge(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        """Return the maps, which are on the image's grid already."""
        return maps

    def with_bottleneck(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output twice, since the network's inner features are unknown."""
        return (output := self(image)), output

    def with_features(self, image: Tensor) -> Encoded:
        """Return the output, which also stands in for the network's unknown inner features."""
        return Encoded(output := self(image), [output])

    def forward(self, image: Tensor) -> Tensor:
        """Return the network's output, at the image's size."""
        size = image.shape[2:]
        missing = [-n % multiple for n, multiple in zip(size, self.multiple, strict=True)]
        padded = functional.pad(image, [width for n in missing[::-1] for width in (0, n)])
        return crop(main_output(self.network(padded), padded), size)


def as_encoder(network: Any, dims: int, in_channels: int, out_channels: int) -> Any:
    """Return a default U-Net for None, and wrap a network that lacks the U-Net's methods."""
    if network is None:
        return UNet(dims, in_channels, out_channels)
    if isinstance(network, UNet | WrappedEncoder):
        return network
    return WrappedEncoder(network, [32] * dims)


def covered_size(maps: Tensor, stride: Sequence[int]) -> list[int]:
    """Return the size of the image that maps of this stride cover."""
    return [n * by for n, by in zip(maps.shape[2:], stride, strict=True)]
