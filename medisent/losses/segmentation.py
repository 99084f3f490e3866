"""The supervised loss, for fully and partly labelled patches alike."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from medisent.losses.pooling import pooled


def dice_cross_entropy(
    probabilities: Tensor, label: Tensor, annotated: Tensor | None = None
) -> Tensor:
    """Soft Dice loss over the batch, averaged over foreground classes, plus mean cross-entropy.

    Where a patch does not label a class, its background may be that class: the two probabilities
    are added there, and the patch is left out of the class's Dice. Under `torchrun`, the batch is
    that of all ranks.

    Args:
        probabilities: `(B, 1 + classes, *spatial)`, summing to 1 over the second axis.
        label: Class indices `(B, *spatial)` or `(B, 1, *spatial)`. Voxels at -1 do not count.
        annotated: Booleans `(B, classes)`: which classes each patch labels. By default all.
    """
    probabilities, label = probabilities.float().flatten(2), label.flatten(1)[:, None]
    indices = torch.arange(probabilities.shape[1], device=label.device)[:, None]
    truth, counted = (label == indices).float(), (label >= 0).float()
    known = torch.ones_like(truth[:, 1:, 0]) if annotated is None else annotated.float()
    # Neither has the background. What needs no gradient is combined first, which saves kernels.
    scored, unknown = (pad(flags, (1, 0))[..., None] for flags in (known, 1 - known))
    targets, allowed = truth * scored, torch.addcmul(truth, truth[:, :1], unknown)

    overlap = (probabilities * targets).sum((0, 2))
    sizes = (probabilities * (counted * scored)).sum((0, 2)) + targets.sum((0, 2))
    log_likelihood = (((probabilities * allowed).sum(1, True) + 1e-7).log() * counted).sum()

    parts = overlap, sizes, scored.sum((0, 2)), log_likelihood[None], counted.sum()[None]
    sums = pooled(torch.cat(parts)).split([len(part) for part in parts])
    overlap, sizes, patches, log_likelihood, voxels = sums
    present = patches.detach().clamp(max=1)
    shares = present / present.sum().clamp(min=1)
    dice_loss = ((1 - (2 * overlap + 1) / (sizes + 1)) * shares).sum()
    return dice_loss - (log_likelihood / voxels.detach().clamp(min=1)).squeeze(0)


class DiceCELoss(nn.Module):
    """`dice_cross_entropy` of logits, which is the bundles' default `loss`."""

    def forward(self, logits: Tensor, label: Tensor, annotated: Tensor | None = None) -> Tensor:
        """Return the loss of logits `(B, 1 + classes, *spatial)` against class indices."""
        return dice_cross_entropy(logits.float().softmax(1), label, annotated)


def on_partial_labels(
    loss: Callable[[Tensor, Tensor], Tensor],
    probabilities: Tensor,
    label: Tensor,
    annotated: Tensor,
) -> Tensor:
    """Apply a loss of logits and one-hot labels to the arguments of `dice_cross_entropy`.

    A class that a patch does not label counts towards its background. Ignored voxels are taken as
    background that was found, so they give no gradient.
    """
    spatial = [1] * (label.ndim - 1)
    counted = annotated.view(*annotated.shape, *spatial) & (label[:, None] >= 0)
    background, classes = probabilities.float().tensor_split([1], 1)
    background = background + (classes * ~counted).sum(1, keepdim=True)
    logits = (torch.cat([background, classes * counted], 1) + 1e-12).log()
    indices = torch.arange(logits.shape[1], device=label.device).view(-1, *spatial)
    return loss(logits, (label.clamp(min=0)[:, None] == indices).float())


def soft_dice_distance(a: Tensor, b: Tensor) -> Tensor:
    """One minus the soft Dice of two maps `(B, K, *spatial)`, averaged over channels.

    The sizes are squared, so it is 0 for any two equal maps, certain or not.
    """
    a, b = (maps.float().transpose(0, 1).flatten(1) for maps in (a, b))
    return ((a - b).square().sum(1) / ((a.square() + b.square()).sum(1) + 10)).mean()
