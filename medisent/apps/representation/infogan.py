"""InfoGAN (Chen et al. 2016) and its relatives. See `docs/concepts/vae.md`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot, softplus

from medisent.apps.representation.generators import (
    ConstrictedGenerator,
    FineGenerator,
    StyleGenerator,
)
from medisent.apps.representation.settings import InfoGANSettings
from medisent.data.settings import DataSettings
from medisent.data.view_sampler import ViewBatch
from medisent.engine.method import Update
from medisent.engine.view_method import ViewMethod
from medisent.losses.disentanglement import Posterior, gaussian_kl
from medisent.losses.latent import jacobian_overlap
from medisent.metrics.similarity import psnr
from medisent.networks.infogan import InfoGAN
from medisent.networks.vectors import Encoder, Generator

#: The step of OroJaR's finite differences.
STEP = 0.1
#: The least by which a pair's other codes differ at first. It falls to 0 over the run.
GAP = 1.0


def pair_of_codes(count: int, latents: int, gap: float) -> tuple[Tensor, Tensor, Tensor]:
    """Draw two codes that share one dimension, and return them with that dimension's index.

    The codes differ by `gap` in the other dimensions.
    """
    low, high = (torch.rand(2, count, latents) * (2 - gap) - 1).aminmax(dim=0)
    swap, shared = torch.rand(count, latents) < 0.5, torch.randint(latents, (count,))
    same, value = one_hot(shared, latents).bool(), 2 * torch.rand(count, 1) - 1
    first, second = torch.where(swap, low, high + gap), torch.where(swap, high + gap, low)
    return torch.where(same, value, first), torch.where(same, value, second), shared


def simplicity(
    first_read: Tensor, second_read: Tensor, first: Tensor, second: Tensor, changed: Tensor
) -> Tensor:
    """PS-SC's error in reading two images whose codes differ where `changed` is 1.

    There each must be read right. Elsewhere only the mean of both must be, which a reader gets
    for less if the change is simple (Zhu et al. 2021).
    """
    errors = torch.stack([first_read - first, second_read - second])
    return torch.lerp(errors.mean(0).square(), errors.square().mean(0), changed).sum(1).mean()


def infogan_network(
    generator: str, latents: int, categories: int, noise_dims: int, bottleneck: bool, **shape: Any
) -> InfoGAN:
    """Return an InfoGAN with a kind of generator. `shape` has `channels`, `size` and `widths`."""
    kinds: dict[str, Callable[..., nn.Module]] = {
        "plain": Generator,
        "style": StyleGenerator,
        "constricted": ConstrictedGenerator,
        "fine": partial(FineGenerator, latents, noise_dims),
    }
    counts: dict[str, Any] = {"latents": latents, "categories": categories, "noise": noise_dims}
    drawing = kinds[generator](sum(counts.values()), **shape)
    return InfoGAN(**shape, **counts, generator=drawing, bottleneck=bottleneck)


class InfoGANMethod(ViewMethod):
    """The critic's trunk also reads the codes back, and so serves as the encoder."""

    Settings = InfoGANSettings
    MODEL = "medisent.apps.representation.model:RepresentationModel"
    model: InfoGANSettings
    network: InfoGAN

    def __init__(self, model: InfoGANSettings, data: DataSettings, network: InfoGAN) -> None:
        super().__init__(model, data, network)
        channels, size, widths = model.channels(data), model.size(data), model.widths
        self.shape_reader = None
        if model.generator == "fine":
            self.shape_reader = Encoder(1, size, widths, model.latents - 1)
        self.namer = (
            Encoder(2 * channels, size, widths, model.latents) if model.contrastive else None
        )

    def groups(self) -> dict[str, list[nn.Module]]:
        """The readers of pairs and of shapes learn with the generator, as they want the same."""
        helpers = self.namer, self.shape_reader, self.network.bottleneck
        generator = [self.network.generator, *filter(None, helpers)]
        return {"network": generator, "critic": [self.network.critic]}

    def step(self, batch: ViewBatch, progress: float) -> Iterator[Update]:
        """Both sides learn to make the codes recoverable."""
        model, network, count, real = self.model, self.network, len(batch.image), batch.image
        code = 2 * torch.rand(count, model.latents, device=real.device) - 1
        category = torch.randint(model.categories or 1, (count,), device=real.device)
        noise = torch.randn(count, model.noise_dims, device=real.device)
        rest = torch.cat(
            [one_hot(category, model.categories or 1)[:, : model.categories], noise], 1
        )
        squeezed = Posterior.draw(*network.squeezed(code)) if model.bottleneck else None
        given = squeezed.sample if squeezed else code
        layers = network.generator.layers(torch.cat([given, rest], 1))

        def judged(image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            # Noise keeps the two distributions overlapping, so the critic's slope stays of use.
            score, read, logits = network.judge(
                image + 0.1 * (1.2 - progress) * torch.randn_like(image)
            )
            terms = {"information": (read[:count] - code).square().sum(1).mean()}
            if model.categories:
                terms["category"] = cross_entropy(logits[:count], category)
            return score, terms

        score, terms = judged(layers[-1])
        terms["realism"] = softplus(-score).mean()
        some = -(-count // 2)
        if squeezed:
            terms["bottleneck"] = gaussian_kl(squeezed.mean, squeezed.log_var)
        if self.shape_reader:
            terms["shape"] = (self.shape_reader(layers[0]) - code[:, :-1]).square().sum(1).mean()
        if model.simple:
            changed = one_hot(torch.randint(model.latents, (some,)), model.latents).to(code)
            other = torch.lerp(code[:some], 2 * torch.rand_like(changed) - 1, changed)
            pair_images = layers[-1][:some], network.generator(torch.cat([other, rest[:some]], 1))
            first, second = network.judge(torch.cat(pair_images))[1].chunk(2)
            terms["simplicity"] = simplicity(first, second, code[:some], other, changed)
        if self.namer:
            *pair, shared = pair_of_codes(some, model.latents, GAP * (1 - progress))
            images = (
                network.generator(torch.cat([pair_code.to(code), rest[:some]], 1))
                for pair_code in pair
            )
            terms["contrastive"] = cross_entropy(
                self.namer(torch.cat(list(images), 1)), shared.to(category)
            )
        if model.orojar:
            signs = 2 * torch.randint(2, (2, some, model.latents), device=real.device) - 1
            moved = torch.cat(
                [(given[:some] + STEP * signs).flatten(0, 1), rest[:some].repeat(2, 1)], 1
            )
            slopes = [
                (after.unflatten(0, (2, -1)) - before[:some]) / (STEP * before.detach().std())
                for after, before in zip(network.generator.layers(moved), layers, strict=True)
            ]
            terms["orojar"] = torch.stack(list(map(jacobian_overlap, slopes))).mean()
        yield Update("network", terms)
        score, terms = judged(torch.cat([layers[-1].detach(), real]))
        yield Update(
            "critic",
            terms | {"critic": (softplus(score[:count]) + softplus(-score[count:])).mean()},
        )

    def measure(self, image: Tensor, attributes: Tensor) -> dict[str, Tensor]:
        """The PSNR of each view, as generated from the codes that are read from it."""
        return {"psnr": psnr(self.network.decode(self.network(image)), image)}
