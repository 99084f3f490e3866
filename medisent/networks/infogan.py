"""InfoGAN's generator, and its critic, which also reads the codes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medisent.networks.vae import with_category, with_one_hot
from medisent.networks.vectors import Encoder, Generator


class InfoGAN(nn.Module):
    """As a VAE does, it gives an image's code as `forward`, and can `decode` one."""

    def __init__(
        self,
        channels: int,
        size: Sequence[int],
        widths: Sequence[int],
        latents: int,
        categories: int,
        noise: int,
    ) -> None:
        super().__init__()
        self.latents, self.categories, self.noise = latents, categories, noise
        self.generator = Generator(latents + categories + noise, size, widths, channels)
        self.critic = Encoder(channels, size, widths, 1 + latents + categories)

    def judge(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return how real each image looks, its codes, and its category's logits."""
        return self.critic(image).tensor_split([1, 1 + self.latents], 1)

    def forward(self, image: Tensor) -> Tensor:
        """Return the codes, and then the index of the category if there are some."""
        _, code, logits = self.judge(image)
        return with_category(code, logits, self.categories)

    def decode(self, code: Tensor) -> Tensor:
        """Return the image of a code as `forward` gives it, with no noise."""
        noise = code.new_zeros(len(code), self.noise)
        return self.generator(torch.cat([with_one_hot(code, self.categories), noise], 1))
