"""A classifier whose class code is kept apart from a nuisance code (Meng et al. 2021)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medisent.networks.blocks import Residual, channels_last, conv, conv_norm, stretch
from medisent.networks.graphs import Traceable


def code_maps(dims: int, channels: int, widths: Sequence[int], outputs: int) -> nn.Sequential:
    """Return an encoder that halves at each width, and keeps its code as maps."""
    layers = nn.Sequential(conv_norm(dims, channels, widths[0], 3, 2, norm="batch"))
    for narrow, wide in itertools.pairwise(widths):
        layers.append(conv_norm(dims, narrow, wide, 3, 2, norm="batch"))
        layers.append(Residual(dims, wide, norm="batch"))
    return layers.append(conv(dims, widths[-1], outputs, 1))


class MIDNet(Traceable):
    """Gives class logits `(B, levels)` for images of any size.

    Args:
        dims: 2 or 3.
        channels: Of the image.
        widths: Of the class encoder. The nuisance encoder has a quarter of each.
        code: The channels of either code.
        levels: How many classes there are.
        plain: Leave out the nuisance encoder and the decoder.
    """

    def __init__(
        self,
        dims: int,
        channels: int,
        widths: Sequence[int],
        code: int,
        levels: int,
        *,
        plain: bool,
    ) -> None:
        super().__init__()
        self.example = channels, *[64] * dims
        self.class_encoder = code_maps(dims, channels, widths, code)
        self.classifier = nn.Sequential(
            conv(dims, code, 32, 1), nn.ReLU(), conv(dims, 32, levels, 1)
        )
        if not plain:
            self.nuisance_encoder = code_maps(
                dims, channels, [max(w // 4, 4) for w in widths], code
            )
            self.coarse = nn.Sequential(conv(dims, 2 * code, 32), nn.ReLU(), conv(dims, 32, 8))
            self.fine = nn.Sequential(nn.ReLU(), conv(dims, 8, channels))

    def evidence(self, code: Tensor) -> Tensor:
        """Return each place's logits, against the first class's."""
        logits = self.classifier(code).float()
        return logits - logits[:, :1]

    def classify(self, code: Tensor) -> Tensor:
        """Return the class logits, taking each class's maximum over all positions."""
        return self.evidence(code).flatten(2).amax(2)

    def reconstruct(self, code: Tensor, nuisance: Tensor, size: Sequence[int]) -> Tensor:
        """Reconstruct the image from the class code and the nuisance code, at the given size."""
        return self.fine(stretch(self.coarse(torch.cat([code, nuisance], 1)), size)).float()

    def forward(self, image: Tensor) -> Tensor:
        """Return the class logits. The nuisance encoder and the decoder do not run."""
        return self.classify(self.class_encoder(channels_last(image)))
