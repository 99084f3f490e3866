"""Networks between a view of a set size and a vector."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medisent.networks.blocks import TRANSPOSED, channels_last, conv, crop

#: The width of the dense layers.
HIDDEN = 128


def dense(*widths: int) -> nn.Sequential:
    """Return linear layers with a leaky ReLU between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def halved(size: Sequence[int], times: int) -> list[int]:
    """Return a size after repeated halving, rounded up."""
    return [-(-n // 2**times) for n in size]


class Encoder(nn.Module):
    """Halving convolutions, and dense layers that may also take a `context` vector."""

    def __init__(
        self,
        channels: int,
        size: Sequence[int],
        widths: Sequence[int],
        outputs: int,
        *,
        context: int = 0,
    ) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(conv(len(size), inputs, width, 3, 2), nn.LeakyReLU(0.2, inplace=True))
            for inputs, width in itertools.pairwise([channels, *widths])
        )
        #: How many values each level has.
        self.sizes = [w * math.prod(halved(size, n)) for n, w in enumerate(widths, 1)]
        self.head = dense(self.sizes[-1] + context, 2 * HIDDEN, HIDDEN, outputs)

    def levels(self, image: Tensor) -> list[Tensor]:
        """Return each level's features."""
        features = [channels_last(4 * image - 1)]
        for level in self.down:
            features.append(level(features[-1]))
        return features[1:]

    def forward(self, image: Tensor, *context: Tensor) -> Tensor:
        """Return `(B, outputs)`."""
        return self.head(torch.cat([self.levels(image)[-1].flatten(1), *context], 1)).float()


class Generator(nn.Module):
    """Dense layers, and doubling convolutions up to a view."""

    def __init__(
        self, inputs: int, size: Sequence[int], widths: Sequence[int], channels: int
    ) -> None:
        super().__init__()
        self.size, dims = list(size), len(size)
        coarsest = halved(size, len(widths))
        #: The shape of each level's input, from the coarsest.
        self.shapes = [(w, *(n * 2**at for n in coarsest)) for at, w in enumerate(widths[::-1])]
        self.seed = dense(inputs, HIDDEN, HIDDEN, math.prod(self.shapes[0]))
        self.up = nn.ModuleList(
            TRANSPOSED[dims](wide, narrow, 4, 2, 1)
            for wide, narrow in itertools.pairwise([*widths[::-1], channels])
        )

    def coarsest(self, code: Tensor) -> Tensor:
        """Return the first level's input."""
        return self.seed(code).unflatten(1, self.shapes[0])

    def layers(self, code: Tensor, added: Sequence[Tensor] = ()) -> list[Tensor]:
        """Return each level's output, the image last. `added` join the second and later inputs."""
        features, outputs = channels_last(self.coarsest(code)), []
        for at, level in enumerate(self.up):
            if 0 < at <= len(added):
                features = features + added[at - 1]
            outputs.append(features := level(nn.functional.leaky_relu(features, 0.2)))
        return [*outputs[:-1], crop(features, self.size).float()]

    def forward(self, code: Tensor, added: Sequence[Tensor] = ()) -> Tensor:
        """Return the image."""
        return self.layers(code, added)[-1]
