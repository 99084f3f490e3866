"""InfoGAN's generator, and its critic, which also reads the codes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from medisent.networks.graphs import Traceable
from medisent.networks.vae import bounded, with_category, with_one_hot
from medisent.networks.vectors import Encoder, Generator, dense


class InfoGAN(Traceable):
    """An InfoGAN with a VAE's interface: `forward` gives an image's code, and `decode` an image.

    With a `bottleneck`, the inputs that the critic reads back pass through a noisy layer on their
    way to the `generator`, and the code is that layer's (Jeon et al. 2021).
    """

    def __init__(
        self,
        channels: int,
        size: Sequence[int],
        widths: Sequence[int],
        latents: int,
        categories: int,
        noise: int,
        *,
        generator: nn.Module | None = None,
        bottleneck: bool = False,
    ) -> None:
        super().__init__()
        self.example = channels, *size
        self.latents, self.categories, self.noise = latents, categories, noise
        inputs = latents + categories + noise
        self.generator: Any = generator or Generator(inputs, size, widths, channels)
        self.critic = Encoder(channels, size, widths, 1 + latents + categories)
        self.bottleneck = dense(latents, 64, 2 * latents) if bottleneck else None

    def squeezed(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log-variance of the bottleneck."""
        assert self.bottleneck is not None
        mean, log_var = self.bottleneck(inputs).float().chunk(2, 1)
        return mean + inputs, bounded(log_var - 2)

    def judge(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return how real each image looks, its codes, and its category's logits."""
        return self.critic(image).tensor_split([1, 1 + self.latents], 1)

    def forward(self, image: Tensor) -> Tensor:
        """Return the codes, and then the index of the category if there are some."""
        _, code, logits = self.judge(image)
        code = self.squeezed(code)[0] if self.bottleneck else code
        return with_category(code, logits, self.categories)

    def decode(self, code: Tensor) -> Tensor:
        """Return the image of a code as `forward` gives it, with no noise."""
        noise = code.new_zeros(len(code), self.noise)
        return self.generator(torch.cat([with_one_hot(code, self.categories), noise], 1))
