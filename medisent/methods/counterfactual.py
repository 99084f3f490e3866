"""A deep structural causal model (Pawlowski et al. 2020). See `docs/counterfactuals.md`."""

import graphlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, Field, field_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from medisent.data.attributes import Attribute, cell
from medisent.data.batch import Batch
from medisent.data.manifest import Row
from medisent.data.plan import Plan
from medisent.data.settings import DataSettings
from medisent.errors import ManifestError, SettingsError
from medisent.losses.disentanglement import Posterior, gaussian_kl, hsic
from medisent.losses.latent import gaussian_error
from medisent.methods.base import Update
from medisent.methods.viewing import ViewMethod, ViewSettings
from medisent.metrics.similarity import psnr
from medisent.networks.causal import CausalModel, brightness
from medisent.settings import Listed, Name, NonNegative, Positive

IMAGE = "image"
Parents = Annotated[
    list[Name], Listed, BeforeValidator(lambda own: [] if own in (None, "null", "~") else own)
]


class CounterfactualSettings(ViewSettings):
    """The `model` section of the `counterfactual` bundle."""

    TASK = "counterfactual"

    graph: dict[Name, Parents] = Field(
        {"intensity": ["thickness"], IMAGE: ["thickness", "intensity", "digit"]},
        min_length=1,
        max_length=100,
        description="Each attribute's causes. Those of `image` are by default all",
    )
    latents: int = Field(24, ge=1, le=512, description="The length of the image's own noise")
    deviation: Positive = Field(
        0.1, description="Of each voxel's likelihood, as a share of the brightness"
    )
    jitter: NonNegative | None = Field(
        None, description="Noise on the numbers, in deviations. Default: less for more subjects"
    )

    @field_validator("graph")
    @classmethod
    def _acyclic(cls, graph: dict[str, list[str]]) -> dict[str, list[str]]:
        if any(IMAGE in parents for parents in graph.values()):
            raise ValueError("the image cannot be a cause. Remove it from the lists")
        if graph.get(IMAGE) == []:
            raise ValueError("the image needs a cause. Name one")
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = " causes ".join(error.args[1])
            raise ValueError(f"the graph has a cycle: {cycle}. Remove one of these links") from None
        return {name: list(dict.fromkeys(parents)) for name, parents in graph.items()}

    def names(self) -> list[str]:
        """Return the attributes, causes before effects."""
        ordered = dict(sorted(self.graph.items()))
        return [
            name for name in graphlib.TopologicalSorter(ordered).static_order() if name != IMAGE
        ]

    def parents(self) -> list[list[int]]:
        """Return the indices of each attribute's causes, and last the image's."""
        names, graph = self.names(), {IMAGE: self.names()} | self.graph
        return [[names.index(own) for own in graph.get(name, ())] for name in [*names, IMAGE]]

    def choose(self, rows: Sequence[Row], data: DataSettings) -> tuple[list[Row], DataSettings]:
        """A counterfactual is one image, with no value below 0."""
        if data.channels and data.channels[1:]:
            raise SettingsError("A counterfactual is of one modality. Name one in data.channels.")
        if data.normalisation == "zscore":
            raise SettingsError("Counterfactuals need data.normalisation `window` or `percentile`.")
        return super().choose(rows, data)

    def resolved(self, plan: Plan) -> Self:
        """Every row must give every attribute."""
        try:
            own = super().resolved(plan)
        except ManifestError as error:
            raise ManifestError(f"{error} The attributes are those of model.graph.") from None
        for attribute in own.attributes or ():
            for row in (*plan.training, *plan.validation):
                if not cell(row, attribute.name):
                    hint = f", or put {attribute.name}_ml in the graph" * (
                        attribute.kind == "presence"
                    )
                    raise ManifestError(
                        f"{row.place}: the {attribute.name} is missing, which model.graph needs. "
                        f"Fill it in, or remove the row{hint}."
                    )
        jitter = round(0.4 * len({row.person for row in plan.training}) ** -0.25, 3)
        return own.model_copy(update={"jitter": jitter if self.jitter is None else self.jitter})


def as_inputs(values: Tensor, attributes: Sequence[Attribute]) -> list[Tensor]:
    """Turn attributes `(B, A)` into what a `CausalModel` takes."""
    return [
        (own == torch.arange(len(about.levels), device=own.device)).float()
        if about.levels
        else about.standardised(own)
        for own, about in zip(values.split(1, 1), attributes, strict=True)
    ]


class CounterfactualMethod(ViewMethod):
    """Fits each mechanism by its likelihood, and makes the image answer to its parents."""

    Settings = CounterfactualSettings
    model: CounterfactualSettings
    network: Any

    def __init__(self, model: CounterfactualSettings, data: DataSettings) -> None:
        super().__init__(model, data)
        self.about = model.attributes or [Attribute(name=n, kind="number") for n in model.names()]
        levels = [len(own.levels) for own in self.about]
        self.network = CausalModel(levels, model.parents(), self.shape, model.latents)

    def groups(self) -> dict[str, list[nn.Module]]:
        """The reader learns from real images alone."""
        own = self.network
        return {
            "network": [own.encoder, own.generator],
            "attributes": [own.mechanisms, own.gain, own.reader],
        }

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """In a quarter of the views, the parents are swapped, and must be read from the result."""
        assert batch.attributes is not None
        network, image, count = self.network, batch.image, -(-len(batch.image) // 4)
        values = as_inputs(batch.attributes, self.about)
        # All are another view's: the reader cannot judge a mixture that no image has.
        causes, others = network.causes(values), [own[-count:] for own in values]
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
            shown = [own if own.shape[1] == 1 else own.softmax(1) for own in read]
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
            surprise = self._surprise(values, self.model.jitter or 0).mean()
        # A reader of clean images would be fooled by faint patterns.
        noisy = image + 0.05 * scale * torch.randn_like(image)
        gain = (network.gain(causes) - brightness(image).log()).square().mean()
        yield Update(
            "attributes",
            {
                "attributes": surprise,
                "gain": gain,
                "reader": self._misread(noisy, [values[at] for at in network.parents[-1]]),
            },
        )

    def _surprise(self, values: list[Tensor], jitter: float) -> Tensor:
        network = self.network
        blurred = [
            v if k else v + jitter * torch.randn_like(v)
            for v, k in zip(values, network.levels, strict=True)
        ]
        each = enumerate(zip(network.mechanisms, blurred, strict=True))
        return torch.stack(
            [own.surprise(v, network.causes(values, at)) for at, (own, v) in each]
        ).sum(0)

    def _misread(self, image: Tensor, wanted: list[Tensor]) -> Tensor:
        errors = [
            (a - b).square().mean() if b.shape[1] == 1 else cross_entropy(a, b) / 2
            for a, b in zip(self.network.read(image), wanted, strict=True)
        ]
        return torch.stack(errors).sum()

    def measure(self, image: Tensor, attributes: Tensor) -> dict[str, Tensor]:
        """The PSNR of each rebuilt view, and the log-likelihood of its attributes."""
        network, values = self.network, as_inputs(attributes, self.about)
        causes = network.causes(values)
        rebuilt = network.decode(network.encode(image, causes)[0], causes)
        return {"psnr": psnr(rebuilt, image), "log_likelihood": -self._surprise(values, 0)}
