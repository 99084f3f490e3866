"""Variational autoencoders. Each gives its code `(B, Z)` as `forward`, and can `decode` one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medisent.networks.graphs import Traceable
from medisent.networks.vectors import Encoder, Generator, dense

#: The side of the Lie group's matrices.
GROUP = 10


class VAE(Traceable):
    """A Gaussian code. With `categories`, one more dimension holds the index of a category."""

    def __init__(
        self,
        channels: int,
        size: Sequence[int],
        widths: Sequence[int],
        latents: int,
        *,
        categories: int = 0,
        features: int = 0,
    ) -> None:
        super().__init__()
        self.example = channels, *size
        self.latents, self.categories = latents, categories
        self.encoder = Encoder(channels, size, widths, features or 2 * latents + categories)
        self.generator = Generator(features or latents + categories, size, widths, channels)

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the means, the log-variances, and whatever else the objective needs."""
        mean, log_var, rest = self.encoder(image).tensor_split([self.latents, 2 * self.latents], 1)
        return mean, bounded(log_var), rest

    def forward(self, image: Tensor) -> Tensor:
        """Return the most likely code."""
        mean, _, logits = self.encode(image)
        return with_category(mean, logits, self.categories)

    def decode(self, code: Tensor) -> Tensor:
        """Return the image of a code as `forward` gives it."""
        return self.generator(with_one_hot(code, self.categories))


def with_category(code: Tensor, logits: Tensor, categories: int) -> Tensor:
    """Add the index of the likeliest category to a code, if there are categories."""
    return torch.cat([code, logits.argmax(1, True).to(code)], 1) if categories else code


def with_one_hot(code: Tensor, categories: int) -> Tensor:
    """Turn that index into a dimension for each category."""
    if not categories:
        return code
    index = code[:, -1:].round().clamp(0, categories - 1)
    return torch.cat([code[:, :-1], (index == torch.arange(categories).to(code)).to(code)], 1)


def bounded(log_var: Tensor) -> Tensor:
    """Keep a log-variance from overflowing. It starts low, or noise would drown the first codes."""
    return 12 * torch.tanh((log_var - 2) / 12)


class LadderVAE(VAE):
    """A share of the code enters and leaves at each of the deepest levels, the deepest first."""

    def __init__(
        self, channels: int, size: Sequence[int], widths: Sequence[int], latents: int
    ) -> None:
        rungs = min(len(widths), latents, 3)
        shares = [len(rung) for rung in torch.arange(latents, device="cpu").tensor_split(rungs)]
        super().__init__(channels, size, widths, shares[0])
        self.shares, self.readers, self.writers = shares, nn.ModuleList(), nn.ModuleList()
        for at, share in enumerate(shares[1:], 1):
            shape = self.generator.shapes[at]
            self.readers.append(dense(self.encoder.sizes[-1 - at], 32, 2 * share))
            self.writers.append(dense(share, 32, math.prod(shape)).append(nn.Unflatten(1, shape)))

    def encode(
        self, image: Tensor, fades: Sequence[float] = (1, 1)
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`fades` scale the paths of the shallower rungs."""
        deepest, *levels = (level.flatten(1) for level in self.encoder.levels(image)[::-1])
        parts = [self.encoder.head(deepest)]
        parts += [r(f * level) for r, f, level in zip(self.readers, fades, levels, strict=False)]
        halves = zip(*(part.float().chunk(2, 1) for part in parts), strict=True)
        mean, log_var = (torch.cat(half, 1) for half in halves)
        return mean, bounded(log_var), mean[:, :0]

    def decode(self, code: Tensor, fades: Sequence[float] = (1, 1)) -> Tensor:
        """Return the image of a code. `fades` scale the paths of the shallower rungs."""
        first, *rest = code.split(self.shares, 1)
        added = [
            f * w(code_part) for w, f, code_part in zip(self.writers, fades, rest, strict=False)
        ]
        return self.generator(first, added)


class LieVAE(VAE):
    """Maps the code to an element of a learnt matrix group, and decodes that element."""

    def __init__(
        self, channels: int, size: Sequence[int], widths: Sequence[int], latents: int
    ) -> None:
        super().__init__(channels, size, widths, latents, features=GROUP**2)
        self.to_code = dense(GROUP**2, 128, 2 * latents)
        self.basis = nn.Parameter(0.05 * torch.randn(latents, GROUP, GROUP))

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the posterior's mean and log-variance, and the encoder's group element."""
        mean, log_var = self.to_code(feature := self.encoder(image)).float().chunk(2, 1)
        return mean, bounded(log_var), feature

    def element(self, code: Tensor) -> Tensor:
        """Return the exponential of the code's sum of the basis, flattened.

        Scaling and squaring a short series is several times quicker to train than torch's own.
        """
        with torch.autocast("cuda" if code.is_cuda else "cpu", enabled=False):
            step = (code.float() @ self.basis.flatten(1)).unflatten(1, (GROUP, GROUP)) / 16
            power = unit = torch.eye(GROUP, device=code.device)
            for order in (4, 3, 2, 1):
                power = unit + step @ power / order
            return torch.linalg.matrix_power(power, 16).flatten(1)

    def decode(self, code: Tensor) -> Tensor:
        """Return the image of the code's element."""
        return self.generator(self.element(code))


class CausalVAE(VAE):
    """The first dimensions are concepts, which cause one another along a learnt graph."""

    def __init__(
        self, channels: int, size: Sequence[int], widths: Sequence[int], latents: int, concepts: int
    ) -> None:
        super().__init__(channels, size, widths, latents)
        self.concepts = concepts
        self.edges = nn.Parameter(torch.zeros(concepts, concepts))
        self.mechanisms = nn.ModuleList(dense(concepts, 16, 1) for _ in range(concepts))

    def adjacency(self) -> Tensor:
        """Return how strongly each row's concept causes each column's."""
        return self.edges * (1 - torch.eye(self.concepts, device=self.edges.device))

    def linear(self, noise: Tensor) -> Tensor:
        """Solve z = zA + noise. For an acyclic graph, one iteration for each concept is exact."""
        values = noise = noise[:, : self.concepts]
        for _ in range(self.concepts - 1):
            values = noise + values @ self.adjacency()
        return values

    def effects(self, values: Tensor) -> Tensor:
        """Return each concept's input from its causal parents: CausalVAE's mask layer."""
        masked = (values[:, :, None] * self.adjacency()).unbind(2)
        return torch.cat(
            [g(causes) for g, causes in zip(self.mechanisms, masked, strict=True)], 1
        ).float()

    def propagate(self, noise: Tensor) -> Tensor:
        """Return the code of the encoder's independent noise."""
        concept_noise, free = noise.tensor_split([self.concepts], 1)
        return torch.cat([self.effects(self.linear(concept_noise)) + concept_noise, free], 1)

    def forward(self, image: Tensor) -> Tensor:
        """Return the concepts, and then the free dimensions."""
        return self.propagate(self.encode(image)[0])

    def intervene(self, code: Tensor, concept: int, value: Tensor | float) -> Tensor:
        """Set one concept, and let its descendants follow."""
        values, free = code.tensor_split([self.concepts], 1)
        noise = values - self.effects(values)
        fixed = torch.arange(self.concepts, device=code.device) == concept
        for _ in range(self.concepts):
            values = torch.where(fixed, value, self.effects(values) + noise)
        return torch.cat([values, free], 1)
