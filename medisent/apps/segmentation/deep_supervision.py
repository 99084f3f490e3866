"""Deep supervision (Lee et al. 2015): the decoder's coarser levels must segment too."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from medisent.networks.blocks import conv
from medisent.networks.unet import UNet

#: How many levels below the finest get a head.
LEVELS = 2


class DeepSupervision(nn.Module):
    """Heads that exist only in training, so the run's network is the same with or without them."""

    def __init__(self, dims: int, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(conv(dims, n, outputs, 1) for n in widths[1:-1][:LEVELS])

    def weighted_masks(
        self, unet: UNet, decoded: Sequence[Tensor], size: Sequence[int]
    ) -> Iterator[tuple[float, Tensor]]:
        """Yield each level's weight, which halves as in nnU-Net, and its class probabilities."""
        for depth, (head, features) in enumerate(zip(self.heads, decoded[-2::-1], strict=False), 1):
            yield 0.5**depth, unet.enlarge(head(features), size).float().softmax(1)
