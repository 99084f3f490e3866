"""SDTNet's network that moves an anatomy through the cardiac cycle (Valvano et al. 2019)."""

from torch import Tensor, nn

from medisent.networks.decoders import film
from medisent.networks.unet import UNet


class TemporalNet(nn.Module):
    """Maps binary channels and `(B, 2)`, a phase and a step from it, to the channels then."""

    def __init__(self, unet: UNet, deepest_width: int) -> None:
        super().__init__()
        self.unet = unet
        self.time = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2 * deepest_width))

    def forward(self, anatomy: Tensor, times: Tensor) -> Tensor:
        """Add a bounded change. Rounding in training would leave values hovering at one half."""
        *levels, deepest = self.unet.encode(anatomy)
        change = self.unet.decode([*levels, film(deepest, self.time(times))])
        moved = anatomy + self.unet.enlarge(change, anatomy.shape[2:]).float().tanh()
        return moved if self.training else moved.clamp(0, 1).round()
