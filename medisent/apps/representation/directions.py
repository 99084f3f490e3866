"""Finding directions in the code of any trained decoder, without training it again."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from medisent.networks.vectors import Encoder
from medisent.progress import track

#: DisCo's steps and pairs in each, the side that it sees images at, and its temperature.
STEPS, PAIRS, SIDE, TEMPERATURE = 250, 16, 32, 0.2
#: The length of the noise on each of its unit steps.
JITTER = 0.5


class Decoder(NamedTuple):
    """A decoder, with real images and their codes.

    Attributes:
        render: Takes indices of the images, for their content if there is any, and codes.
        network: The module that holds its layers.
    """

    images: Tensor
    codes: Tensor
    render: Callable[[Tensor, Tensor], Tensor]
    network: nn.Module

    def moved(self, indices: Tensor, steps: Tensor) -> Tensor:
        """Render images with their codes moved by steps, in deviations of each dimension."""
        return self.render(indices, self.codes[indices] + steps * self.codes.std(0))

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return random indices, and a standard normal step for each."""
        steps = torch.randn(count, self.codes.shape[1]).to(self.codes)
        return torch.randint(len(self.codes), (count,)), steps


@torch.no_grad()
def dense_outputs(decoder: Decoder, indices: Tensor, steps: Tensor) -> list[Tensor]:
    """Return the outputs of the decoder's dense layers, in the order that they run."""
    outputs: list[Tensor] = []
    layers = (m for m in decoder.network.modules() if isinstance(m, nn.Linear))
    hooks = [m.register_forward_hook(lambda *call: outputs.append(call[2].clone())) for m in layers]
    try:
        decoder.moved(indices, steps)
    finally:
        for hook in hooks:
            hook.remove()
    return [output for output in outputs if output.var(0).sum() > 1e-10]


def _slopes(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return `(inputs, outputs)`, by least squares."""
    return torch.linalg.pinv(inputs - inputs.mean(0), rtol=1e-4) @ (outputs - outputs.mean(0))


def sefa(decoder: Decoder, count: int) -> Tensor:
    """The directions that the first layer stretches most (Shen and Zhou 2021)."""
    steps = decoder.draw(4 * decoder.codes.shape[1])[1]
    first = dense_outputs(decoder, torch.zeros(len(steps), dtype=torch.long), steps)[0]
    return torch.linalg.svd(_slopes(steps, first), full_matrices=False).U.T[:count]


def ganspace(decoder: Decoder, count: int) -> Tensor:
    """The principal components of the later dense layers, regressed back (Härkönen 2020)."""
    indices = torch.arange(len(decoder.codes))
    parts = (
        dense_outputs(decoder, some, 0 * decoder.codes[some])
        for some in indices.tensor_split(len(indices) // 64 + 1)
    )
    hidden = torch.cat([torch.cat(part[1:] or part, 1) for part in parts])
    components = torch.linalg.svd(hidden - hidden.mean(0), full_matrices=False).U[:, :count]
    # A dimension that hardly varies is not in use, whatever it correlates with.
    spreads = decoder.codes.std(0)
    scaled = decoder.codes / spreads.clamp(min=0.1 * spreads.max())
    return functional.normalize(_slopes(components, scaled))


def disco(decoder: Decoder, count: int) -> Tensor:
    """Learn directions whose changes an encoder tells apart, each on one output (Ren 2022)."""
    (channels, *size), device = decoder.images.shape[1:], decoder.codes.device
    size = [min(n, SIDE) for n in size]
    encoder = Encoder(channels, size, [8, 16, 32], 2 * count).to(device)
    navigator = nn.Parameter(sefa(decoder, count).clone())
    groups: list[dict] = [{"params": encoder.parameters()}, {"params": [navigator], "lr": 0.02}]
    optimizer, chosen = torch.optim.Adam(groups, 2e-3), torch.arange(PAIRS) % len(navigator)
    others = ~torch.eye(PAIRS, dtype=torch.bool, device=device)
    alike = (chosen[:, None] == chosen).to(device) & others
    for step in track(range(STEPS), "Learning directions"):
        indices, noise = decoder.draw(PAIRS)
        # Without the noise, directions that hardly differ would be told apart too.
        steps = functional.normalize(navigator)[chosen] + JITTER * functional.normalize(noise)
        images = decoder.moved(indices.repeat(2), torch.cat([steps, -steps]))
        after, before = encoder(functional.interpolate(images, size, mode="area")).chunk(2)
        variation = functional.normalize((after - before).abs())
        logs = (variation @ variation.T / TEMPERATURE).masked_fill(~others, -1e4).log_softmax(1)
        shares = variation.square()
        domination = -(shares * (shares + 1e-8).log()).sum(1).mean()
        optimizer.zero_grad()
        # Early on, that term would have all directions share one output.
        (0.1 * (step > STEPS / 2) * domination - logs[alike].mean()).backward()
        optimizer.step()
    return functional.normalize(navigator.detach())


@torch.no_grad()
def deciding(decoder: Decoder, log_odds: Callable[[Tensor], Tensor]) -> Tensor:
    """The direction along which a classifier's answer changes fastest (Schutte et al. 2021)."""
    draws = [decoder.draw(32) for _ in range(8 + decoder.codes.shape[1] // 8)]
    changes = [
        log_odds(decoder.moved(at, steps / 2)) - log_odds(decoder.moved(at, -steps / 2))
        for at, steps in draws
    ]
    slopes = _slopes(torch.cat([steps for _, steps in draws]), torch.cat(changes)[:, None])
    return functional.normalize(slopes.T)
