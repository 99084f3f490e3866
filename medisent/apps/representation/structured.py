"""Two VAEs whose code has a structure: a cyclic group, and a causal prior."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medisent.networks.vae import VAE
from medisent.networks.vectors import Generator

#: So many unit steps along a dimension lead back to the start.
ORDER = 10


class GroupifiedVAE(VAE):
    """Each dimension is an angle, so a unit step along it generates a cyclic group (Yang 2022)."""

    def __init__(
        self, channels: int, size: Sequence[int], widths: Sequence[int], latents: int
    ) -> None:
        super().__init__(channels, size, widths, latents)
        self.generator = Generator(2 * latents, size, widths, channels)

    def decode(self, code: Tensor) -> Tensor:
        """Return the image of the angles' sines and cosines."""
        angles = code * 2 * math.pi / ORDER
        return self.generator(torch.cat([angles.sin(), angles.cos()], 1))

    def group_errors(self, code: Tensor) -> tuple[Tensor, Tensor]:
        """Take random steps from image to image.

        Returns:
            How far two steps' result depends on their order, and how far a step and its inverse
            are from doing nothing. Both are sums over voxels.
        """
        steps = torch.eye(code.shape[1], device=code.device)[torch.rand_like(code).argsort(1)]
        first, second = steps[:, 0], steps[:, 1]
        moved = self(self.decode(torch.cat([code + first, code + second])))
        ends = torch.cat([moved + torch.cat([second, first]), moved[: len(code)] - first, code])
        one_way, other_way, back, start = self.decode(ends).flatten(1).chunk(4)
        return (one_way - other_way).square().sum(1).mean(), (back - start).square().sum(1).mean()


class DearVAE(VAE):
    """The prior is a linear causal model: each concept may cause the later ones (Shen 2022)."""

    def __init__(
        self, channels: int, size: Sequence[int], widths: Sequence[int], latents: int, concepts: int
    ) -> None:
        super().__init__(channels, size, widths, latents)
        self.concepts = concepts
        self.edges = nn.Parameter(torch.zeros(concepts, concepts))
        self.noise_log_var = nn.Parameter(torch.zeros(concepts))

    def adjacency(self) -> Tensor:
        """Return how strongly each row's concept causes each column's."""
        return self.edges.triu(1)

    def prior_kl(self, mean: Tensor, log_var: Tensor) -> Tensor:
        """The KL from the prior. A code's noise is z(I - A), and that map keeps volumes."""
        free = mean.shape[1] - self.concepts
        graph = nn.functional.pad(self.adjacency(), (0, free, 0, free))
        unmixing = torch.eye(len(graph), device=graph.device) - graph
        scales = nn.functional.pad(self.noise_log_var, (0, free))
        squares = (mean @ unmixing).square() + log_var.exp() @ unmixing.square()
        return (squares / scales.exp() + scales - log_var - 1).sum(1).mean() / 2

    def intervene(self, code: Tensor, concept: int, value: Tensor | float) -> Tensor:
        """Set one concept, and let its descendants follow."""
        values, free = code.tensor_split([self.concepts], 1)
        noise = values - values @ self.adjacency()
        fixed = torch.arange(self.concepts, device=code.device) == concept
        for _ in range(self.concepts):
            values = torch.where(fixed, value, values @ self.adjacency() + noise)
        return torch.cat([values, free], 1)
