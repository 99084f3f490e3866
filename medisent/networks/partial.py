"""Running a 2D network on a crop of an image, with the result that the whole image would give."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

#: A range of voxels along each in-plane axis.
Box = tuple[slice, slice]


def folded(network: nn.Module) -> nn.Module:
    """Return a copy in which each batch norm is part of the convolution before it."""
    network = copy.deepcopy(network).eval()
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (first, second) in enumerate(itertools.pairwise(list(layers))):
            if isinstance(first, nn.Conv2d | nn.Conv3d) and isinstance(second, _BatchNorm):
                layers[index] = nn.utils.fuse_conv_bn_eval(first, second)
                layers[index + 1] = nn.Identity()
    return network


class PartialNetwork:
    """Pads each convolution of a part with what lay around it in a similar, whole image.

    Padding with zeros would change the output far into the part, so it would need a wide margin.
    Sizes and boxes are multiples of the network's stride. One thread at a time may use it.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = folded(network)
        self.inputs: list[Tensor] = []
        self.around: Iterator[Tensor] | None = None
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d) and (width := int(layer.padding[0])):
                layer.padding = (0, 0)
                layer.register_forward_pre_hook(partial(self._pad, width))

    def __enter__(self) -> "PartialNetwork":
        return self

    def __exit__(self, *_: object) -> None:
        """Remove the hooks, whose reference cycle would keep the features in memory."""
        self.inputs, self.around = [], None

    def whole(self, images: Tensor) -> Tensor:
        """Return the output for `(B, C, x, y)`, and remember each convolution's input."""
        self.inputs, self.around = [], None
        return self.network(images)

    def part(self, images: Tensor, box: Box, like: int) -> Tensor:
        """Return the output in a box, for images that outside it are like one of the last whole."""
        self.box, self.around = box, (stored[like] for stored in self.inputs)
        return self.network(images[..., *box])

    def _pad(self, width: int, _: nn.Module, given: tuple[Tensor]) -> Tensor:
        (features,) = given
        if self.around is None:
            self.inputs.append(functional.pad(features, [width] * 4))
            return self.inputs[-1]
        stride = (self.box[0].stop - self.box[0].start) // features.shape[2]
        box = (slice(axis.start // stride, axis.stop // stride + 2 * width) for axis in self.box)
        around = next(self.around)[:, *box]
        padded = torch.empty(
            (len(features), *around.shape),
            dtype=features.dtype,
            device=features.device,
            memory_format=torch.channels_last,
        )
        padded[..., width:-width, width:-width] = features
        for edge in (slice(width), slice(-width, None)):
            padded[:, :, edge], padded[..., edge] = around[:, edge], around[..., edge]
        return padded
