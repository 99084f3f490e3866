"""Disentangled registration (Qin et al. 2019): a translator first, and then the matcher."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from medisent.data.appearance import uniform
from medisent.data.batch import Batch, Sides, Streams
from medisent.data.cache import Case
from medisent.data.settings import DataSettings
from medisent.fields import cubic_field, in_view, per_component, random_fields, regrid, warp
from medisent.losses.alignment import huber_penalty, structure_distance, warped_error
from medisent.methods.base import Mapper, Method, Update
from medisent.methods.settings import Width, level_strides
from medisent.methods.translation import Critics, TranslatorSettings
from medisent.networks.inference import Inferer
from medisent.networks.matcher import Matcher, RegistrationNetwork
from medisent.networks.munit import SOURCE, TARGET
from medisent.networks.refinement import FieldInferer
from medisent.settings import NonNegative, Positive, Share, per_axis


class RegistrationSettings(TranslatorSettings):
    """The `model` section of the `registration` bundle."""

    TASK = "registration"
    AT_INFERENCE = ("refine_steps", "refine_smoothness")

    translator: str | None = Field(
        None, description="A `munit` run to take the translator from. Default: train one first"
    )
    translator_share: Annotated[float, Field(gt=0, lt=1)] = Field(
        0.4, description="The share of the run that trains the translator"
    )
    levels: int = Field(3, ge=1, le=6, description="Of the matcher; each doubles its reach")
    level_steps: int = Field(2, ge=1, le=8, description="Matching steps at each level")
    matcher_width: Width = Field(24, description="Its convolutions' width")
    features: Width = Field(8, description="How many features it matches")
    diffeomorphic: bool = Field(False, description="Predict a velocity, and integrate it")
    pairs: int = Field(1, ge=0, le=1024, description="Real pairs in a step, if there are any")
    warp_voxels: Positive = Field(
        4.0, description="Largest deviation of the random warps' control points"
    )
    inverted: Share = Field(0.3, description="Chance of inverted contrast in a self-made pair")
    content_loss: Literal["correlation", "difference"] = Field(
        "correlation",
        description="Of real pairs: local squared `correlation`, or mean `difference`",
    )
    refine_steps: int = Field(
        0, ge=0, le=1000, description="Steps of improving the field of each pair at inference"
    )
    refine_smoothness: NonNegative = Field(3.0, description="The Huber penalty's weight in those")

    def inferer(self) -> Inferer:
        """Return the inferer that these settings describe."""
        return FieldInferer(steps=self.refine_steps, smoothness=self.refine_smoothness)


class RegistrationMethod(Method):
    """Learns from misaligned pairs, whose field nobody knows, and from warps of its own making."""

    Settings = RegistrationSettings
    network: RegistrationNetwork

    def __init__(self, model: RegistrationSettings, data: DataSettings) -> None:
        super().__init__()
        self.model, dims = model, model.spatial_dims
        self.spacing_mm = per_axis(data.spacing_mm or [1.0], dims)
        strides = level_strides(model.levels, data, dims, stem_stride=2)
        matcher = Matcher(
            [[1] * dims, *strides[1:]],
            content=model.content_channels,
            width=model.matcher_width,
            features=model.features,
            steps=model.level_steps,
            diffeomorphic=model.diffeomorphic,
        )
        self.network = RegistrationNetwork(
            model.make_translator(data), matcher, strides=strides, spacing_mm=self.spacing_mm
        )
        self.critics = Critics(model)
        self.streams = Streams(
            sides=model.translated, pairs=model.pairs, misalignment=model.warp_voxels
        )

    def groups(self) -> dict[str, list[nn.Module]]:
        """The first two are the first stage's."""
        return {
            "translator": [self.network.translator],
            "critics": [self.critics],
            "matcher": [self.network.matcher],
        }

    def validate(self, cases: Sequence[Case], each: Mapper = map) -> dict[str, float]:
        """No true field is known, so the last weights are kept."""
        return {}

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Each stage has a schedule of its own."""
        assert batch.sides is not None
        share = 0.0 if self.model.translator else self.model.translator_share
        if progress >= share:
            terms = self._match(batch.sides, batch.pairs)
            yield Update("matcher", terms, (progress - share) / (1 - share))
            return
        translator, sides = self.network.translator, batch.sides
        made = self.critics.translate(translator, sides)
        invariance = l1_loss(translator.content(sides.restyled, sides.side), made.content)
        yield Update("translator", made.terms | {"invariance": invariance}, progress / share)
        yield self.critics.update(sides, made)._replace(progress=progress / share)

    @torch.no_grad()
    def _own_pairs(self, sides: Sides) -> tuple[Tensor, Tensor, Tensor]:
        """Return the content of each patch's translation and of its warp, and the field."""
        network, side = self.network, sides.side
        styles = sides.image.new_empty(len(side), network.translator.style_size).normal_()
        translated = network.translator(sides.image, styles, side, 1 - side)
        # A translator that is wrong must not be all that the matcher has seen.
        plain = uniform(translated, 0, 1) < 0.5
        other = _with_lesions(torch.where(plain, sides.restyled, translated))
        other = torch.where(uniform(other, 0, 1) < self.model.inverted, 1 - other, other)
        field = random_fields(other, self.model.warp_voxels, self.spacing_mm)
        moving = network.content(other, torch.where(plain.flatten(), side, 1 - side))
        return moving, network.content(warp(sides.image, field), side), field

    def _match(self, sides: Sides, pairs: Tensor | None) -> dict[str, Tensor]:
        network, size = self.network, sides.image.shape[2:]
        moving, fixed, truth = self._own_pairs(sides)
        real = [moving[:0]] * 2
        if pairs is not None:
            with torch.no_grad():
                real = list(map(network.content, pairs.chunk(2, 1), (SOURCE, TARGET)))
        own, count = len(moving), len(real[0])
        # Real pairs go both ways, from one set of features.
        levels = [
            level.split([own, own, count, count])
            for level in network.matcher.pyramid(torch.cat([moving, fixed, *real]))
        ]
        velocities = network.matcher(
            [torch.cat([a, c, d]) for a, _, c, d in levels],
            [torch.cat([b, d, c]) for _, b, c, d in levels],
            network.extent(size),
        )
        steps = per_component(network.steps, truth)
        counted = in_view(truth) * _textured(warp(sides.image, truth))
        errors = [
            (((network.field(v[:own], size) - truth) * steps).square().sum(1, True) + 0.01).sqrt()
            for v in velocities
        ]
        error = errors[-1] + 0.2 * sum(errors[:-1])
        grid = velocities[-1].shape[2:]
        spacing = [e / n for e, n in zip(network.extent(size), grid, strict=True)]
        terms = {
            "known_warp": (error * counted).sum() / counted.sum().clamp(min=1e-6),
            "smoothness": huber_penalty(velocities[-1], spacing),
        }
        if count:
            field = regrid(network.matcher.displacement(velocities[-1][own:]), moving.shape[2:])
            moving, fixed = torch.cat(real), torch.cat(real[::-1])
            # A translator may miss an inversion, and the difference would then push them apart.
            terms["content"] = (
                structure_distance(warp(moving, field), fixed)
                if self.model.content_loss == "correlation"
                else warped_error(moving, fixed, field)
            )
        return terms


def _with_lesions(image: Tensor) -> Tensor:
    """Brighten and darken random blobs, since one modality shows what the other does not."""
    size = image.shape[2:]
    knots = torch.randn(len(image), 2, *(max(n // 10, 2) for n in size), device=image.device)
    shape, change = cubic_field(knots, size).chunk(2, 1)
    blobs = (4 * (shape - 0.7)).sigmoid()
    return image * (1 + blobs * change.tanh())


def _textured(image: Tensor) -> Tensor:
    """Air shows no warp, so it counts for little."""
    low = image.flatten(2).amin(2).view(-1, *[1] * (image.ndim - 1))
    return 0.05 + (image - low > 0.05)
