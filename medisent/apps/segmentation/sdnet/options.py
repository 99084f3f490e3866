"""SDNet's options, each an object that adds its own images or terms to a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from medisent.apps.segmentation.batch import Batch, Motion
from medisent.data.augmentation import Augmentation
from medisent.data.augmentation.warps import warp
from medisent.engine.method import Update
from medisent.losses.adversarial import least_squares
from medisent.losses.segmentation import soft_dice_distance
from medisent.networks.critics import patch_critic
from medisent.networks.sdnet import SDNet
from medisent.networks.temporal import TemporalNet

#: The share of the run after which the decoder is good enough to render training images.
FACTORS_START = 0.15
#: How many recent styles there are to re-render in.
STYLES = 64


class Movement(NamedTuple):
    """A random turn, zoom and mirroring of each patch, for the equivariance loss (Lorenz 2019)."""

    warps: Tensor

    @classmethod
    def draw(cls, image: Tensor, augmentation: Augmentation) -> "Movement":
        """Draw from the ranges of the augmentation."""
        random = np.random.default_rng(int(torch.randint(2**31, ())))
        warps = augmentation.warp.matrices(len(image), augmentation.data, random)
        return cls(torch.from_numpy(warps).to(image))

    def __call__(self, maps: Tensor) -> Tensor:
        """Move `(B, K, *spatial)`. What comes from beyond the patch is zero."""
        return warp(maps, maps[:, 0].detach(), self.warps, maps.shape[2:])[0]

    def mismatch(self, before: Tensor, after: Tensor) -> Tensor:
        """Return the squared error of `after` from the moved `before`, where that stays in view."""
        in_view = self(torch.ones_like(before[:, :1])) > 0.999
        errors = (self(before) - after).square().sum(1, keepdim=True)
        return (errors * in_view).sum() / in_view.sum().clamp(min=1)


class StyleBank(nn.Module):
    """Factor augmentation (Liu et al. 2020): a labelled anatomy in another scan's style."""

    styles: Tensor

    def __init__(self, style_dims: int, patches: int) -> None:
        super().__init__()
        self.patches = patches
        self.register_buffer("styles", torch.zeros(STYLES, style_dims))

    def add(self, styles: Tensor) -> None:
        """Remember these styles in place of the oldest."""
        self.styles = torch.cat([styles.detach().float(), self.styles])[:STYLES]

    def augment(self, network: SDNet, batch: Batch, progress: float) -> Batch:
        """Return the batch with its last labelled patches in remembered styles."""
        if progress < FACTORS_START:
            return batch
        kept = max(len(batch.image) - self.patches, batch.unlabelled)
        restyled = self.rerender(network, batch.image[kept:])
        return batch._replace(image=torch.cat([batch.image[:kept], restyled]))

    @torch.no_grad()
    def rerender(self, network: SDNet, image: Tensor) -> Tensor:
        """Return the images in remembered styles, with the detail that the decoder leaves out."""
        parts = network.eval().decompose(image)
        network.train()
        styles = self.styles[torch.randint(STYLES, (len(image),))]
        return image + network.decoder(parts.anatomy, styles) - parts.reconstruction


def temporal_error(temporal: TemporalNet, anatomy: Tensor, motion: Motion) -> Tensor:
    """Predict the later frames' anatomy from the earlier ones', which come first in `anatomy`."""
    earlier, later = anatomy.chunk(2)
    return soft_dice_distance(temporal(earlier, motion.times), later.detach())


class MaskCritic(nn.Sequential):
    """The paper's adversary, which tells labels from predicted masks by least squares."""

    def __init__(self, dims: int, classes: int, widths: Sequence[int]) -> None:
        super().__init__(*patch_critic(dims, classes, widths))

    def realism(self, batch: Batch, masks: Tensor) -> Tensor:
        """Return the segmentor's loss, given the class probabilities of the first patches."""
        return least_squares(self(_real_and_fake(batch, masks)[1]), target=1.0)

    def update(self, batch: Batch, masks: Tensor) -> Update:
        """Return the critic's own update."""
        real, fake = _real_and_fake(batch, masks.detach())
        loss = least_squares(self(real), target=1.0) + least_squares(self(fake), target=0.0)
        return Update("critic", {"critic": loss})


def _real_and_fake(batch: Batch, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the batch's labels, and its predictions for unlabelled patches if it has any.

    What a label leaves unknown is blanked in both, or the critic would learn just that.
    """
    first = batch.unlabelled + batch.pseudo_labelled  # a pseudo-label is no example of a real mask
    label, annotated = batch.label[first:, None], batch.annotated[first:]
    spatial = [1] * (masks.ndim - 2)
    indices = torch.arange(1, masks.shape[1], device=label.device).view(-1, *spatial)
    known = annotated.view(*annotated.shape, *spatial) & (label >= 0)
    count = min(batch.unlabelled or len(masks), len(label))
    return (label == indices).float(), masks[:count, 1:] * known[:count]
