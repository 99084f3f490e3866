"""Other generators for InfoGAN. Each has the `layers` and `forward` of the plain one."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from medisent.networks.blocks import conv, crop, stretch
from medisent.networks.decoders import film
from medisent.networks.vectors import HIDDEN, Generator, dense, halved


class Modulated(nn.Module):
    """A convolution whose inputs a style scales, and whose outputs keep their variance."""

    def __init__(self, dims: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.scales, self.bias = nn.Linear(HIDDEN, inputs), nn.Parameter(torch.zeros(outputs))
        self.conv = conv(dims, inputs, outputs, bias=False)

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        """Scaling the features equals scaling the weights of each sample (Karras et al. 2020)."""
        scales, spatial = 1 + self.scales(style), [1] * (features.ndim - 2)
        squares = next(self.conv.parameters()).square().flatten(2).sum(2)
        norms = (scales.square() @ squares.T + 1e-8).rsqrt()
        made = self.conv(features * scales.view(*scales.shape, *spatial))
        return made * norms.view(*norms.shape, *spatial) + self.bias.view(-1, *spatial)


class StyleGenerator(nn.Module):
    """Starts from a constant. The code is mapped to a style, which modulates each layer."""

    def __init__(
        self, inputs: int, size: Sequence[int], widths: Sequence[int], channels: int
    ) -> None:
        super().__init__()
        self.size, dims, chain = list(size), len(size), [widths[-1], *widths[::-1]]
        self.constant = nn.Parameter(torch.randn(widths[-1], *halved(size, len(widths))))
        self.mapping = dense(inputs, HIDDEN, HIDDEN, HIDDEN)
        self.blocks = nn.ModuleList(Modulated(dims, *pair) for pair in itertools.pairwise(chain))
        self.last = conv(dims, widths[0], channels)

    def layers(self, code: Tensor) -> list[Tensor]:
        """Return each level's output, the image last."""
        style, outputs = self.mapping(code), []
        features = self.constant.expand(code.shape[0], *self.constant.shape)
        for block in self.blocks:
            outputs.append(features := leaky_relu(block(features, style), 0.2))
            features = stretch(features, [2 * n for n in features.shape[2:]])
        return [*outputs, crop(self.last(features), self.size).float()]

    def forward(self, code: Tensor) -> Tensor:
        """Return the image."""
        return self.layers(code)[-1]


class ConstrictedGenerator(Generator):
    """Each code dimension changes the features only within a soft box (Zhu et al. 2021).

    The codes take turns, and where the box lies depends on the features that the earlier ones left.
    """

    def __init__(
        self, inputs: int, size: Sequence[int], widths: Sequence[int], channels: int
    ) -> None:
        super().__init__(1, size, widths, channels)
        width, *self.grid = self.shapes[0]
        self.changes = nn.ModuleList(dense(1, 32, 2 * width) for _ in range(inputs))
        self.edges = nn.ModuleList(nn.Linear(width, 2 * sum(self.grid)) for _ in range(inputs))
        self.mixers = nn.ModuleList(conv(len(size), width, width, 1) for _ in range(inputs))

    def box(self, index: int, features: Tensor) -> Tensor:
        """Return `(B, 1, *grid)`. Along each axis, one gate opens and another then closes."""
        starts, ends = self.edges[index](features.flatten(2).mean(2)).chunk(2, 1)
        box = features.new_ones(())
        for axis, pair in enumerate(
            zip(starts.split(self.grid, 1), ends.split(self.grid, 1), strict=True)
        ):
            opened, closed = (logits.softmax(1) for logits in pair)
            gate = opened.cumsum(1) * (1 - closed.cumsum(1) + closed)
            box = box * gate.view(-1, 1, *(n if a == axis else 1 for a, n in enumerate(self.grid)))
        return box / box.flatten(1).amax(1).view(-1, *[1] * (box.ndim - 1))

    def coarsest(self, code: Tensor) -> Tensor:
        """Return the features after each code has had its turn."""
        features = self.seed(torch.zeros_like(code[:, :1])).unflatten(1, self.shapes[0])
        for index, (change, mixer) in enumerate(zip(self.changes, self.mixers, strict=True)):
            changed = mixer(leaky_relu(film(features, change(2 * code[:, index, None])), 0.2))
            features = features + self.box(index, features) * changed
        return features


class FineGenerator(nn.Module):
    """Draws a background, then a shape on it, then the shape's appearance (Singh et al. 2019).

    The last code is the appearance's, the other codes and the category are the shape's, and the
    noise is the background's.
    """

    def __init__(
        self,
        latents: int,
        noise: int,
        inputs: int,
        size: Sequence[int],
        widths: Sequence[int],
        channels: int,
    ) -> None:
        super().__init__()
        self.cuts, dims = [latents - 1, latents, inputs - noise], len(size)
        self.background = Generator(noise, size, [4] * len(widths), channels)
        self.shape = Generator(inputs - noise - 1, size, widths, 5)
        self.tint, self.paint = dense(1, 32, 2 * 4), conv(dims, 4, channels, 1)

    def stages(self, code: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the background, the shape's mask, and the foreground's appearance."""
        of_shape, appearance, category, noise = code.tensor_split(self.cuts, 1)
        mask, parts = self.shape(torch.cat([of_shape, category], 1)).tensor_split([1], 1)
        painted = self.paint(film(parts, self.tint(appearance))).float()
        return 0.2 * self.background(noise), (4 * mask - 1).sigmoid(), 0.7 + painted

    def layers(self, code: Tensor) -> list[Tensor]:
        """Return the mask and the image."""
        background, mask, painted = self.stages(code)
        return [mask, torch.lerp(background, painted, mask)]

    def forward(self, code: Tensor) -> Tensor:
        """Return the image."""
        return self.layers(code)[-1]
