"""Small networks that learn a property of real images, and so can judge synthetic images."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from medisent.networks.critics import domain_critic
from medisent.networks.midnet import code_maps
from medisent.progress import track

STEPS = 600


def fit_reader(
    build: Callable[[], nn.Module],
    loss: Callable[[nn.Module, Tensor], Tensor],
    chances: Tensor,
    title: str,
) -> Callable[[Tensor], Tensor]:
    """Train a small predictor on the CPU, reproducibly, and return it as a function.

    Args:
        build: Makes the network.
        loss: Of the network and a batch's indices.
        chances: How likely each sample is to be drawn.
        title: For the progress.
    """
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network, steps = build(), min(STEPS, 4 * len(chances))
        optimizer = torch.optim.AdamW(network.parameters(), foreach=True)
        for step in track(range(steps), title):
            optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 20, 1 - step / steps)
            loss(network, torch.multinomial(chances, 32, replacement=True)).backward()
            optimizer.step()
            optimizer.zero_grad()
    network.eval().requires_grad_(False)
    return lambda images: torch.cat([network(batch) for batch in images.split(64)])


def fit_domain_reader(slices: Tensor, domains: Tensor) -> Callable[[Tensor], np.ndarray]:
    """Train a classifier of domains on slices `(n, 1, x, y)`, and return it as a function."""
    width, height = slices.shape[2:]

    def loss(network: nn.Module, chosen: Tensor) -> Tensor:
        x, y = torch.randint(min(width, height) // 4 + 1, (2,)).tolist()
        crops = slices[chosen, :, x : x + width * 3 // 4, y : y + height * 3 // 4]
        return nn.functional.cross_entropy(network(crops), domains[chosen])

    def build() -> nn.Module:
        return code_maps(2, 1, [16, 24], 32).append(domain_critic(32, int(domains.max()) + 1))

    read = fit_reader(build, loss, 1 / domains.bincount()[domains], "Learning the domains")
    return lambda others: read(others).argmax(1).numpy()
