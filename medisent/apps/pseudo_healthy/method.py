"""Pseudo-healthy synthesis: a lesion mask and a healthy image that reconstruct a scan."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, l1_loss

from medisent.apps.pseudo_healthy.sampler import (
    CyclePatches,
    PseudoHealthyBatch,
    PseudoHealthySampler,
)
from medisent.apps.pseudo_healthy.settings import PseudoHealthySettings
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.data.augmentation.appearance import uniform
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.method import Update
from medisent.errors import SettingsError
from medisent.fields import smooth
from medisent.losses.adversarial import gradient_penalty
from medisent.losses.texture import band_energies, weighted_mean
from medisent.networks.critics import patch_critic
from medisent.networks.pseudo_healthy import PseudoHealthy, gate_of


class Comparison(NamedTuple):
    """Real and generated images for a critic. `where` `(B, 1, *spatial)` marks edited voxels."""

    critic: str
    real: Tensor
    fake: Tensor
    where: Tensor


class PseudoHealthyMethod(SegmentationMethod):
    """Runs the diseased and the healthy cycle. A gated generator also learns to fill holes."""

    Settings = PseudoHealthySettings
    MODEL = "medisent.apps.pseudo_healthy.model:PseudoHealthyModel"
    model: PseudoHealthySettings
    network: PseudoHealthy

    def __init__(
        self, model: PseudoHealthySettings, data: DataSettings, network: PseudoHealthy
    ) -> None:
        super().__init__(model, data, network)
        if self.in_channels > 1:
            raise SettingsError(
                "pseudo_healthy works on a single modality. Give one name in data.channels."
            )
        if data.normalisation == "zscore":
            raise SettingsError(
                "pseudo_healthy needs intensities from 0 to 1. Set data.normalisation to "
                "percentile, or to window for CT."
            )
        dims, classes = model.spatial_dims, len(self.classes)

        inputs = {"image": 1} if model.paired else {"image": 1, "mask": classes}
        self.critics = nn.ModuleDict(
            {
                k: patch_critic(dims, 2 * n, model.critic_widths, bounded=False)
                for k, n in inputs.items()
            }
        )

    @property
    def reads_unlabelled(self) -> bool:
        """Return True, since healthy scans need no label."""
        return True

    def sampler(self, plan: Plan, cache: Path, batch_size: int) -> PseudoHealthySampler:
        """Return the sampler of training patches."""
        cases = self.training_cases(plan, cache)
        return PseudoHealthySampler(
            cases, self.augmentation, self.model, batch_size=batch_size, streams=self.streams
        )

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules of each optimizer update; the critics have their own update."""
        return super().groups() | {"critics": [self.critics]}

    def step(self, batch: PseudoHealthyBatch, progress: float) -> Iterator[Update]:
        """Yield the losses of a batch. On some steps only the critics are updated."""
        learning = bool(torch.rand(()) * self.model.critic_steps < 1)
        with torch.set_grad_enabled(learning):
            terms, comparisons = self._cycles(batch, progress)
        if learning:
            realism = {name: self._generator_loss(pair) for name, pair in comparisons.items()}
            yield Update("network", terms | realism)
        critic_losses = list(map(self._critic_loss, comparisons.values()))
        yield Update("critics", {"critic": torch.stack(critic_losses).sum()})

    def _cycles(
        self, batch: PseudoHealthyBatch, progress: float
    ) -> tuple[dict[str, Tensor], dict[str, Comparison]]:
        """Return the losses of both cycles, and the images that the critics compare.

        The diseased cycle takes a lesion out and paints it back. The healthy cycle paints an empty
        mask into a healthy patch, which must come back as it was.
        """
        network, patches, count = self.network, batch.cycles, len(batch.cycles.diseased)
        diseased, healthy = patches.diseased[:, :1], patches.healthy[:, :1]
        cycled_healthy, other_healthy = healthy.chunk(2)
        real_masks = self._channels(patches.masks)
        unpainted = network.render(cycled_healthy, torch.zeros_like(real_masks[:count]))
        terms, in_diseased, in_unpainted = self._segment(batch, unpainted, progress)

        lesions = self._channels(in_diseased.max(1)[1])
        if not self.model.paired:  # where labels teach the mask, the cycle must not bend it
            lesions = lesions + in_diseased[:, 1:] - in_diseased[:, 1:].detach()
        groups = [
            (diseased, patches.diseased[:, 1:], lesions.detach()),
            (unpainted, patches.healthy[:count, 1:], self._channels(in_unpainted.max(1)[1])),
        ]
        if self.model.gated:  # it also learns to fill holes that are cut in healthy tissue
            groups.append((healthy, patches.healthy[:, 1:], real_masks))
        images, hints, holes = (torch.cat(parts) for parts in zip(*groups, strict=True))
        gates = gate_of(holes.amax(1, True), self.model.margin)
        generated = network.heal(images, gates, hints, self._trusted(gates))
        pseudo_healthy, returned, filled = generated.tensor_split([count, 2 * count])
        terms |= {
            "reconstruction": l1_loss(network.render(pseudo_healthy, lesions), diseased),
            "healthy_cycle": l1_loss(returned, cycled_healthy),
            "no_lesion": 1 - in_unpainted[:, 0].mean(),
        }

        everywhere = torch.ones_like(unpainted)
        comparisons = {
            "realism": Comparison("image", other_healthy, pseudo_healthy, everywhere),
            "healthy_realism": Comparison("image", cycled_healthy, unpainted, everywhere),
        }
        if self.model.gated:
            lesion_gates, _, hole_gates = gates.tensor_split([count, 2 * count])
            terms |= _filling(filled, healthy, hole_gates)
            real, fake = torch.cat([other_healthy, healthy]), torch.cat([pseudo_healthy, filled])
            where = torch.cat([lesion_gates, hole_gates])
            comparisons["realism"] = Comparison("image", real, fake, where)
        if not self.model.paired:
            real = real_masks[:count]
            comparisons["mask_realism"] = Comparison("mask", real, lesions, everywhere)
        return terms, comparisons

    def _trusted(self, gates: Tensor) -> Tensor:
        """Hide parts of the mirror images, as inference does where both sides have a lesion."""
        same_place, elsewhere = (
            gate * (uniform(gate, 0, 1) < 0.25) for gate in (gates, gates.roll(1, 0))
        )
        shown = self.model.gated and self.model.mirrored
        return (1 - torch.maximum(same_place, elsewhere)) * shown

    def _channels(self, label: Tensor) -> Tensor:
        """Turn class indices into one binary channel for each class of lesion."""
        return torch.stack([label == n for n in range(1, len(self.classes) + 1)], 1).float()

    def _segment(
        self, batch: PseudoHealthyBatch, unpainted: Tensor, progress: float
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return the segmentation losses, and the diseased and `unpainted` patches' soft masks."""
        cycles, count = batch.cycles, len(unpainted)
        if not self.model.paired:
            cycles = cycles._replace(masks=cycles.masks * _plain_tissue(cycles.healthy[:, :1]))
        patches = batch.patches
        taught = patches.all_images() if patches else self._painted(cycles, progress)
        images = torch.cat([taught, cycles.diseased[:, :1], unpainted])
        logits, bottleneck = self.network.segmentor.with_bottleneck(images)
        probabilities = logits.float().softmax(1)
        masks, in_diseased, in_unpainted = probabilities.split([len(taught), count, count])
        if patches:
            terms = {"segmentation": self.supervised_loss(patches, patches.of_patches(masks))}
            terms |= self.shared_terms(patches, masks, bottleneck, progress)
            return terms, in_diseased, in_unpainted
        label = torch.cat([cycles.masks, torch.zeros_like(cycles.masks[:count])])
        annotated = masks.new_ones(len(label), len(self.classes))
        # A slice that has a lesion has at least a few voxels of it, somewhere.
        chances = (1 - in_diseased[:, 0]).flatten(1)
        likeliest = chances.topk(max(chances.shape[1] // 400, 1))[0]
        terms = {
            "segmentation": self.mask_loss(torch.cat([masks, in_unpainted]), label, annotated),
            "presence": -((likeliest.mean(1) + 1e-3).log() * cycles.certain).mean(),
        }
        return terms, in_diseased, in_unpainted

    @torch.no_grad()
    def _painted(self, cycles: CyclePatches, progress: float) -> Tensor:
        """Paint other subjects' masks into healthy patches: by rule, and later as learnt too."""
        healthy, masks = cycles.healthy[:, :1], self._channels(cycles.masks)
        mottled = 1 + 3 * smooth(torch.randn_like(healthy), 3) * uniform(healthy, 0, 1)
        strength = smooth(masks.amax(1, True), 1) * uniform(healthy, 0.2, 0.9) * mottled
        by_rule = healthy * (strength if self.model.lesions == "bright" else -strength).exp()
        learnt = uniform(healthy, 0, 1) < progress - 0.4
        by_rule = torch.minimum(by_rule, healthy.amax(tuple(range(1, healthy.ndim)), True))
        return torch.where(learnt, self.network.render(healthy, masks), by_rule)

    def _scores(self, critic: str, images: Tensor, where: Tensor) -> tuple[Tensor, Tensor]:
        detail = images - smooth(images, 1.5)  # too faint for a critic to find by itself
        scores = self.critics[critic](torch.cat([4 * images - 1, 20 * detail], 1)).float()
        return scores, interpolate(where, scores.shape[2:], mode="area")

    def _generator_loss(self, pair: Comparison) -> Tensor:
        scores, weights = self._scores(pair.critic, pair.fake, pair.where)
        return weighted_mean(
            (scores - 1) ** 2 if self.model.adversary == "lsgan" else -scores, weights
        )

    def _critic_loss(self, pair: Comparison) -> Tensor:
        both = torch.cat([pair.real, pair.fake.detach()])
        scores, weights = self._scores(pair.critic, both, torch.cat([pair.where] * 2))
        (real, fake), weights = scores.chunk(2), weights.chunk(2)[0]
        if self.model.adversary == "lsgan":
            return weighted_mean((real - 1) ** 2 + fake**2, weights)

        def score(images: Tensor) -> Tensor:
            weighted = self._scores(pair.critic, images, pair.where)[0] * weights
            return weighted.flatten(1).sum(1) / weights.flatten(1).sum(1).clamp(min=1)

        return weighted_mean(fake - real, weights) + 10 * gradient_penalty(score, *both.chunk(2))


def _plain_tissue(image: Tensor) -> Tensor:
    """Return `(B, *spatial)`: where a lesion may be painted. Air and bone would pass for it."""
    axes = tuple(range(1, image.ndim))
    body = image > 0.5 * image.mean(axes, True)
    typical = (image * body).sum(axes, True) / body.sum(axes, True).clamp(min=1)
    return smooth(((image - typical).abs() < 0.5 * typical).float(), 2)[:, 0] > 0.65


def _filling(filled: Tensor, truth: Tensor, gate: Tensor) -> dict[str, Tensor]:
    """Return the inpainting and texture losses of a filled hole.

    Broad shades must be right. Detail cannot be, so it must only be as strong as it was.
    """
    drawn, real = (smooth(band_energies(image), 4) for image in (filled, truth))
    return {
        "inpainting": weighted_mean(smooth(filled - truth, 1).abs(), gate),
        "texture": weighted_mean((drawn - real).abs(), gate),
    }
