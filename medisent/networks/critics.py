"""Networks that tell real samples from generated ones."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from medisent.networks.blocks import conv
from medisent.networks.vectors import dense


def patch_critic(
    dims: int, in_channels: int, widths: Sequence[int], scores: int = 1, *, bounded: bool = True
) -> nn.Sequential:
    """Return strided convolutions that give a coarse map of scores.

    If `bounded`, they are spectrally normalised. That is steady, but blind to fine differences.
    """
    norm: Callable[[nn.Module], nn.Module] = spectral_norm if bounded else lambda layer: layer
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([in_channels, *widths]):
        layers += [norm(conv(dims, inputs, outputs, 3, 2)), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, norm(conv(dims, widths[-1], scores, 1)))


class MultiScaleCritic(nn.Module):
    """PatchGAN discriminators at several scales, with one output for each of two modalities."""

    def __init__(self, dims: int, widths: Sequence[int], scales: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(
            patch_critic(dims, 2, widths, 2, bounded=False) for _ in range(scales)
        )

    def forward(self, image: Tensor, side: Tensor) -> Tensor:
        """Return scores `(B, n)` of how much each image looks like its side's modality."""
        # The standardised copy shows the texture of an image of little contrast.
        image, scores = torch.cat([4 * image - 1.5, functional.group_norm(image, 1)], 1), []
        for critic in self.scales:
            first, second = critic(image).flatten(2).unbind(1)
            scores.append(torch.where(side[:, None] == 1, second, first))
            halved = [max(n // 2, 1) for n in image.shape[2:]]
            image = functional.interpolate(image, halved, mode="area")
        # Repeating the coarse scales' scores makes each scale count about as much.
        most = scores[0].shape[1]
        return torch.cat([score.repeat(1, most // score.shape[1]) for score in scores], 1)


class _Pooled(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.flatten(2).mean(2)


def domain_critic(in_channels: int, domains: int) -> nn.Sequential:
    """Return a classifier that gives each domain's logit from the mean of a map of features."""
    return nn.Sequential(
        _Pooled(), nn.Linear(in_channels, 64), nn.LeakyReLU(0.2), nn.Linear(64, domains)
    )


class Mine(nn.Module):
    """Estimates the mutual information of two codes `(B, Z)` from below (Belghazi et al. 2018)."""

    average: Tensor

    def __init__(self, first: int, second: int) -> None:
        super().__init__()
        self.critic = dense(first + second, 64, 64, 1)
        self.register_buffer("average", torch.ones(()))

    def _scores(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores of the true pairs of codes, and of pairs shifted by one sample."""
        pairs = torch.cat([torch.cat([a, b], 1), torch.cat([a, b.roll(1, 0)], 1)])
        joint, apart = (10 * torch.tanh(self.critic(pairs).float() / 10)).chunk(2)
        return joint, apart

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the estimate, in nats."""
        joint, apart = self._scores(a, b)
        return joint.mean() - apart.exp().mean().log()

    def loss(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the critic's loss. A moving average removes the bias of its gradient."""
        joint, apart = self._scores(a, b)
        self.average = torch.lerp(self.average, (mean := apart.exp().mean()).detach(), 0.01)
        return mean / self.average - joint.mean()
