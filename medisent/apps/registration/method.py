"""Disentangled registration (Qin et al. 2019): a translator first, and then the matcher."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from medisent.apps.registration.inherit import load_translator
from medisent.apps.registration.sampler import RegistrationBatch, RegistrationSampler
from medisent.apps.registration.settings import RegistrationSettings
from medisent.apps.translation.critics import Critics
from medisent.apps.translation.sampler import UnpairedBatch
from medisent.data.augmentation.appearance import uniform
from medisent.data.cache import Case, cache_pairs, cache_rows
from medisent.data.manifests.modalities import pair_rows
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.method import Mapper, Method, Update
from medisent.fields import cubic_field, in_view, per_component, random_fields, regrid, warp
from medisent.losses.alignment import huber_penalty, structure_distance, warped_error
from medisent.networks.matcher import RegistrationNetwork
from medisent.networks.munit import SOURCE, TARGET
from medisent.settings import per_axis


class RegistrationMethod(Method):
    """Learns from real misaligned pairs, and from synthetic warps whose true field is known."""

    Settings = RegistrationSettings
    MODEL = "medisent.apps.registration.model:RegistrationModel"
    network: RegistrationNetwork

    def __init__(
        self, model: RegistrationSettings, data: DataSettings, network: RegistrationNetwork
    ) -> None:
        super().__init__(model, data, network)
        self.spacing_mm = per_axis(data.spacing_mm or [1.0], model.spatial_dims)
        self.critics = Critics(model)

    def sampler(self, plan: Plan, cache: Path, batch_size: int) -> RegistrationSampler:
        """Its batch has `model.translated` patches of each modality, and `model.pairs` pairs."""
        data = plan.data
        modalities = data.source or "", data.target or ""
        paired = pair_rows(plan.training, *modalities) if self.model.pairs else []
        cases, pairs = cache_rows(plan.training, plan, cache), cache_pairs(paired, plan, cache)
        return RegistrationSampler(cases, pairs, self.augmentation, self.model)

    def load_borrowed(self) -> None:
        """Load the pretrained translator that `model.translator` names."""
        load_translator(self.model.translator or "", self.network, self.data)

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules of each optimizer update; the first two train the translator."""
        return {
            "translator": [self.network.translator],
            "critics": [self.critics],
            "matcher": [self.network.matcher],
        }

    def validate(self, cases: Sequence[Case], each: Mapper = map) -> dict[str, float]:
        """Return no score: with no true field to validate against, the last weights are kept."""
        return {}

    def step(self, batch: RegistrationBatch, progress: float) -> Iterator[Update]:
        """Yield the losses of the translator's stage or the matcher's, each on its own schedule."""
        share = 0.0 if self.model.translator else self.model.translator_share
        if progress >= share:
            terms = self._match(batch.unpaired, batch.pairs)
            yield Update("matcher", terms, (progress - share) / (1 - share))
            return
        translator, unpaired = self.network.translator, batch.unpaired
        translation = self.critics.translate(translator, unpaired)
        invariance = l1_loss(
            translator.content(unpaired.restyled, unpaired.side), translation.content
        )
        yield Update("translator", translation.terms | {"invariance": invariance}, progress / share)
        yield self.critics.update(unpaired, translation)._replace(progress=progress / share)

    @torch.no_grad()
    def _synthetic_pairs(self, unpaired: UnpairedBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the content of each patch's translation and of its warp, and the field."""
        network, side = self.network, unpaired.side
        styles = unpaired.image.new_empty(len(side), network.translator.style_size).normal_()
        translated = network.translator(unpaired.image, styles, side, 1 - side)
        # A translator that is wrong must not be all that the matcher has seen.
        plain = uniform(translated, 0, 1) < 0.5
        other = _with_lesions(torch.where(plain, unpaired.restyled, translated))
        other = torch.where(uniform(other, 0, 1) < self.model.inverted, 1 - other, other)
        field = random_fields(other, self.model.warp_voxels, self.spacing_mm)
        moving = network.content(other, torch.where(plain.flatten(), side, 1 - side))
        return moving, network.content(warp(unpaired.image, field), side), field

    def _match(self, unpaired: UnpairedBatch, pairs: Tensor | None) -> dict[str, Tensor]:
        """Register the synthetic pairs, and the real pairs in both directions, in one batch."""
        network, size = self.network, unpaired.image.shape[2:]
        moving, fixed, true_field = self._synthetic_pairs(unpaired)
        sources = targets = moving[:0]
        if pairs is not None:
            with torch.no_grad():
                sources, targets = map(network.content, pairs.chunk(2, 1), (SOURCE, TARGET))
        contents, moving_levels, fixed_levels = [moving, fixed, sources, targets], [], []
        for level in network.matcher.pyramid(torch.cat(contents)):
            of_moving, of_fixed, of_sources, of_targets = level.split(list(map(len, contents)))
            moving_levels.append(torch.cat([of_moving, of_sources, of_targets]))
            fixed_levels.append(torch.cat([of_fixed, of_targets, of_sources]))
        velocities = network.matcher(moving_levels, fixed_levels, network.extent(size))

        fields = [network.field(velocity[: len(moving)], size) for velocity in velocities]
        finest = velocities[-1]
        spacing = [e / n for e, n in zip(network.extent(size), finest.shape[2:], strict=True)]
        terms = {
            "known_warp": self._field_error(fields, true_field, unpaired.image),
            "smoothness": huber_penalty(finest, spacing),
        }
        if pairs is not None:
            field = regrid(network.matcher.displacement(finest[len(moving) :]), moving.shape[2:])
            moving, fixed = torch.cat([sources, targets]), torch.cat([targets, sources])
            # A translator may miss an inversion, and the difference would then push them apart.
            if self.model.content_loss == "correlation":
                terms["content"] = structure_distance(warp(moving, field), fixed)
            else:
                terms["content"] = warped_error(moving, fixed, field)
        return terms

    def _field_error(self, fields: Sequence[Tensor], truth: Tensor, image: Tensor) -> Tensor:
        """Return the mean distance from the true field, with less weight on coarser levels."""
        steps = per_component(self.network.steps, truth)
        squares = (((field - truth) * steps).square().sum(1, True) for field in fields)
        *coarser, finest = ((square + 0.01).sqrt() for square in squares)
        counted = in_view(truth) * _textured(warp(image, truth))
        return ((finest + 0.2 * sum(coarser)) * counted).sum() / counted.sum().clamp(min=1e-6)


def _with_lesions(image: Tensor) -> Tensor:
    """Brighten and darken random blobs, to imitate lesions that only one modality shows."""
    size = image.shape[2:]
    knots = torch.randn(len(image), 2, *(max(n // 10, 2) for n in size), device=image.device)
    shape, change = cubic_field(knots, size).chunk(2, 1)
    blobs = (4 * (shape - 0.7)).sigmoid()
    return image * (1 + blobs * change.tanh())


def _textured(image: Tensor) -> Tensor:
    """Return a weight for each voxel that is low in air, where a warp is invisible."""
    low = image.flatten(2).amin(2).view(-1, *[1] * (image.ndim - 1))
    return 0.05 + (image - low > 0.05)
