"""SDNet's options. Each is an object that adds its own images, losses or updates to a step."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.sdnet.parts import BatchParts, class_probabilities
from medisent.data.augmentation import Augmentation
from medisent.data.augmentation.warps import warp
from medisent.engine.method import Update
from medisent.engine.regularisers import Regulariser
from medisent.losses.adversarial import least_squares
from medisent.losses.disentanglement import (
    Posterior,
    clustering,
    disagreement,
    edge_share,
    gradient_error,
)
from medisent.losses.segmentation import soft_dice_distance
from medisent.networks.critics import patch_critic
from medisent.networks.sdnet import SDNet
from medisent.networks.temporal import TemporalNet

#: The share of the run after which the decoder is good enough to render training images.
FACTORS_START = 0.15
#: How many recent styles the style bank holds.
STYLES = 64

Terms = dict[str, Tensor]


class Option:
    """Base class of the options. By default an option adds nothing."""

    def images(self, batch: Batch, augmentation: Augmentation) -> Tensor | None:
        """Return further images for the encoder, whose logits come back in `parts.further`."""
        return None

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Return further losses of the network's update."""
        return {}

    def updates(self, batch: Batch, parts: BatchParts) -> Iterator[Update]:
        """Yield the updates of the option's own critic, which follow the network's."""
        yield from ()


class Smoothness(Option):
    """Keeps the channels from encoding brightness as stripes or checkerboards."""

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Return the share of neighbouring voxels that are in different channels."""
        return {"smoothness": edge_share(parts.rendered.anatomy.soft)}


class Invariance(Option):
    """Asks an image and its restyled copy for the same anatomy."""

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Return the share of voxels whose channel changes with the style."""
        rendered = parts.rendered
        return {"invariance": disagreement(rendered.anatomy.soft, rendered.restyled.soft)}


class Tissues(Option):
    """Keeps the tissue channels in use, and the reconstruction's edges sharp."""

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Return the spread of intensities in each tissue, and the error of image gradients."""
        rendered = parts.rendered
        return {
            "clustering": clustering(rendered.anatomy.soft, rendered.image),
            "edges": gradient_error(rendered.reconstruction, rendered.image),
        }


class TiedChannels(Option):
    """In a network with a segmentor, also supervises one anatomy channel as each class."""

    def __init__(self, supervised_loss: Callable[[Batch, Tensor], Tensor]) -> None:
        self.supervised_loss = supervised_loss

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Return the segmentation loss of the encoder's first channels."""
        masks = class_probabilities(parts.encoded.logits[batch.patches], parts.masks.shape[1] - 1)
        return {"tied": self.supervised_loss(batch, masks)}


class StylePrior(Option):
    """Another objective in place of the style's KL. It compares the styles of all patches."""

    def __init__(self, regulariser: Regulariser) -> None:
        self.regulariser = regulariser

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Return the regulariser's losses."""
        with torch.no_grad():
            anatomy = network.anatomy_of(batch.image, parts.encoded.rows(batch.patches)).binary
        self.styles = Posterior.draw(*network.style_encoder(anatomy, batch.image))
        return self.regulariser(self.styles, progress)

    def updates(self, batch: Batch, parts: BatchParts) -> Iterator[Update]:
        """Train FactorVAE's critic, if the regulariser has one."""
        return self.regulariser.updates(self.styles.sample)


class Equivariance(Option):
    """Asks the anatomy to turn, zoom and mirror as the image does (Lorenz et al. 2019)."""

    def images(self, batch: Batch, augmentation: Augmentation) -> Tensor:
        """Return the restyled copies, moved within the ranges of the augmentation."""
        random = np.random.default_rng(int(torch.randint(2**31, ())))
        warps = augmentation.warp.matrices(len(batch.restyled), augmentation.data, random)
        self.warps = torch.from_numpy(warps).to(batch.image)
        return self.moved(batch.restyled)

    def moved(self, maps: Tensor) -> Tensor:
        """Warp `(B, K, *spatial)` as the patches' copies were warped, with zero padding."""
        return warp(maps, maps[:, 0].detach(), self.warps, maps.shape[2:])[0]

    def mismatch(self, before: Tensor, after: Tensor) -> Tensor:
        """Return the squared error of `after` from the moved `before`, within the moved view."""
        in_view = self.moved(torch.ones_like(before[:, :1])) > 0.999
        errors = (self.moved(before) - after).square().sum(1, keepdim=True)
        return (errors * in_view).sum() / in_view.sum().clamp(min=1)

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Compare the encoder's channels for each patch and for its warped copy."""
        after = parts.further[Equivariance].float().softmax(1)
        before = parts.encoded.logits[batch.patches][: len(after)].float().softmax(1)
        return {"equivariance": self.mismatch(before, after)}


class TemporalPrediction(TemporalNet, Option):
    """SDTNet (Valvano et al. 2019): predicts a later frame's anatomy from an earlier frame's."""

    def images(self, batch: Batch, augmentation: Augmentation) -> Tensor | None:
        """Return the earlier frames, and then the later ones."""
        return batch.motion and torch.cat([batch.motion.earlier, batch.motion.later])

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Return the soft Dice distance of the prediction from the later frame's channels."""
        if not batch.motion:
            return {}
        earlier, later = network.binarise(parts.further[TemporalPrediction]).binary.chunk(2)
        return {"temporal": soft_dice_distance(self(earlier, batch.motion.times), later.detach())}


class StyleBank(nn.Module, Option):
    """Factor augmentation (Liu et al. 2020): a labelled anatomy in another scan's style."""

    styles: Tensor

    def __init__(self, style_dims: int, patches: int) -> None:
        super().__init__()
        self.patches = patches
        self.register_buffer("styles", torch.zeros(STYLES, style_dims))

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Remember this step's styles in place of the oldest. The bank has no loss."""
        self.styles = torch.cat([parts.rendered.style.mean.detach(), self.styles])[:STYLES]
        return {}

    def augment(self, network: SDNet, batch: Batch, progress: float) -> Batch:
        """Return the batch with its last labelled patches rendered in earlier patches' styles."""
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
        return image + network.render(parts.anatomy, styles) - parts.reconstruction


class MaskCritic(nn.Sequential, Option):
    """The paper's adversary, which tells labels from predicted masks by least squares."""

    def __init__(self, dims: int, classes: int, widths: Sequence[int]) -> None:
        super().__init__(*patch_critic(dims, classes, widths))

    def terms(self, network: SDNet, batch: Batch, parts: BatchParts, progress: float) -> Terms:
        """Return how far the critic is from taking the predicted masks for labels."""
        fake = _real_and_fake(batch, parts.masks[batch.patches])[1]
        return {"realism": least_squares(self(fake), target=1.0)}

    def updates(self, batch: Batch, parts: BatchParts) -> Iterator[Update]:
        """Train the critic."""
        real, fake = _real_and_fake(batch, parts.masks[batch.patches].detach())
        loss = least_squares(self(real), target=1.0) + least_squares(self(fake), target=0.0)
        yield Update("critic", {"critic": loss})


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
