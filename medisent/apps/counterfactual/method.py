"""A deep structural causal model (Pawlowski et al. 2020). See `docs/concepts/causal-model.md`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from medisent.apps.counterfactual.settings import CounterfactualSettings
from medisent.data.manifests.attributes import Attribute
from medisent.data.settings import DataSettings
from medisent.data.view_sampler import ViewBatch
from medisent.engine.method import Update
from medisent.engine.view_method import ViewMethod
from medisent.losses.disentanglement import Posterior, gaussian_kl, hsic
from medisent.losses.latent import gaussian_error
from medisent.metrics.similarity import psnr
from medisent.networks.causal import brightness


def as_inputs(values: Tensor, attributes: Sequence[Attribute]) -> list[Tensor]:
    """Convert attributes `(B, A)` into the inputs of a `CausalModel`."""
    return [
        (column == torch.arange(len(about.levels), device=column.device)).float()
        if about.levels
        else about.standardised(column)
        for column, about in zip(values.split(1, 1), attributes, strict=True)
    ]


class CounterfactualMethod(ViewMethod):
    """Fits each causal mechanism by maximum likelihood, and conditions the image on its parents."""

    Settings = CounterfactualSettings
    MODEL = "medisent.apps.counterfactual.model:CounterfactualModel"
    model: CounterfactualSettings
    network: Any

    def __init__(self, model: CounterfactualSettings, data: DataSettings, network: Any) -> None:
        super().__init__(model, data, network)
        self.about = model.attributes or [Attribute(name=n, kind="number") for n in model.names()]

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return each update's modules; the attribute regressor learns from real images only."""
        network = self.network
        return {
            "network": [network.encoder, network.generator],
            "attributes": [network.mechanisms, network.gain, network.reader],
        }

    def step(self, batch: ViewBatch, progress: float) -> Iterator[Update]:
        """Yield the losses of a batch.

        In a quarter of the views, the parents are swapped, and must be read from the result.
        """
        network, image, count = self.network, batch.image, -(-len(batch.image) // 4)
        values = as_inputs(batch.attributes, self.about)
        # All are another view's: the reader cannot judge a mixture that no image has.
        causes, others = network.causes(values), [value[-count:] for value in values]
        noise = Posterior.draw(*network.encode(image, causes))
        both = (
            torch.cat([noise.sample, noise.sample[:count]]),
            torch.cat([causes, network.causes(others)]),
        )
        rebuilt, moved = network.decode(*both).split([len(image), count])
        # The aim is what the reader finds in the other view as it is rebuilt. Any higher aim
        # would make the decoder exaggerate.
        with torch.no_grad():
            read = network.read(rebuilt[-count:])
            shown = [reading if reading.shape[1] == 1 else reading.softmax(1) for reading in read]
        scale = network.scale(causes)  # so that a dim image counts as much as a bright one
        terms = {
            "reconstruction": gaussian_error(rebuilt / scale, image / scale, self.model.deviation),
            "kl": gaussian_kl(noise.mean, noise.log_var),
            # Of the sample: HSIC is blind to scale, so it would shrink the means to nothing.
            "independence": hsic(noise.sample, causes),
            "sparsity": network.reliance(),
            "effectiveness": self._misread(moved, shown),
        }
        yield Update("network", terms)
        with torch.autocast("cuda" if image.is_cuda else "cpu", enabled=False):
            of_attributes = self._negative_log_likelihood(values, self.model.jitter or 0).mean()
        # A reader of clean images would be fooled by faint patterns.
        noisy = image + 0.05 * scale * torch.randn_like(image)
        gain = (network.gain(causes) - brightness(image).log()).square().mean()
        misread = self._misread(noisy, [values[at] for at in network.parents[-1]])
        yield Update("attributes", {"attributes": of_attributes, "gain": gain, "reader": misread})

    def _negative_log_likelihood(self, values: list[Tensor], jitter: float) -> Tensor:
        network = self.network
        blurred = [
            v if k else v + jitter * torch.randn_like(v)
            for v, k in zip(values, network.levels, strict=True)
        ]
        each = enumerate(zip(network.mechanisms, blurred, strict=True))
        return torch.stack(
            [
                mechanism.negative_log_likelihood(v, network.causes(values, at))
                for at, (mechanism, v) in each
            ]
        ).sum(0)

    def _misread(self, image: Tensor, wanted: list[Tensor]) -> Tensor:
        errors = [
            (a - b).square().mean() if b.shape[1] == 1 else cross_entropy(a, b) / 2
            for a, b in zip(self.network.read(image), wanted, strict=True)
        ]
        return torch.stack(errors).sum()

    def measure(self, image: Tensor, attributes: Tensor) -> dict[str, Tensor]:
        """Return the PSNR of each reconstructed view, and the log-likelihood of its attributes."""
        network, values = self.network, as_inputs(attributes, self.about)
        causes = network.causes(values)
        rebuilt = network.decode(network.encode(image, causes)[0], causes)
        return {
            "psnr": psnr(rebuilt, image),
            "log_likelihood": -self._negative_log_likelihood(values, 0),
        }
