"""Quick scores of disentanglement, for any network that has a content code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from medisent import metrics
from medisent.apps.segmentation.model import Segmenter
from medisent.apps.segmentation.sdnet.explanation import solidity
from medisent.data.augmentation.appearance import apply_gamma
from medisent.evaluation.measures import GAMMAS, agreement, style_moved
from medisent.evaluation.patches import sample_patches
from medisent.inference.inputs import Input
from medisent.networks.blocks import every_other

SCANS = 12


@torch.no_grad()
def code_scores(model: Segmenter, inputs: Sequence[Input]) -> dict[str, float]:
    """Return a network's disentanglement scores: none for a U-Net, none of style for vMFNet."""
    network: Any = model.network
    if not hasattr(network, "split"):
        return {}
    images = sample_patches(inputs[:: -(-len(inputs) // SCANS)], model, "Measuring codes").images

    def split(batch: Tensor) -> tuple[Tensor, Tensor]:
        parts = zip(*(network.split(some.to(model.device)) for some in batch.split(8)), strict=True)
        content, style = (torch.cat(part).cpu() for part in parts)
        return content, style

    content, style = split(images)
    (low, low_style), (high, high_style) = (split(apply_gamma(images, g)) for g in GAMMAS)
    strongest = content.max(1, keepdim=True)[1]
    scores = {
        "content_largest_share": float(strongest.flatten().bincount().max() / strongest.numel()),
        "content_solidity": solidity(strongest),
        "content_changed_by_gamma": float((low.max(1)[1] != high.max(1)[1]).float().mean()),
    }
    if len(images) < 4:
        return scores
    scores["content_agreement"], scores["content_agreement_shuffled"] = agreement(
        low, high
    ).values()
    if style.shape[1]:
        pair = every_other(content), style
        scores["style_moved_by_gamma"] = style_moved(style, low_style, high_style)
        scores["distance_correlation"] = metrics.distance_correlation(*pair, unbiased=True)
    return scores
