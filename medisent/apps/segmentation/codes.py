"""Quick scores of disentanglement, for any network that has a content code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from medisent import metrics
from medisent.apps.segmentation.model import Segmenter
from medisent.apps.segmentation.sdnet.explanation import Codes, solidity
from medisent.data.augmentation.appearance import apply_gamma
from medisent.evaluation.measures import GAMMAS, style_moved
from medisent.evaluation.patches import sample_patches
from medisent.inference.inputs import Input
from medisent.networks.blocks import every_other

SCANS = 12


@torch.no_grad()
def code_scores(model: Segmenter, inputs: Sequence[Input]) -> dict[str, float]:
    """Return what can be measured: nothing for a U-Net, and no style's scores for vMFNet."""
    network: Any = model.network
    if not hasattr(network, "split"):
        return {}
    images = sample_patches(inputs[:: -(-len(inputs) // SCANS)], model, "Measuring codes").images

    def split(batch: Tensor) -> tuple[Tensor, Codes]:
        parts = zip(*(network.split(some.to(model.device)) for some in batch.split(8)), strict=True)
        content, style = (torch.cat(part).cpu() for part in parts)
        return content, Codes(content.max(1)[1], style)

    content, codes = split(images)
    styled = codes.style.shape[1] > 0 and len(images) >= 4
    low, high = (split(apply_gamma(images, power))[1] for power in GAMMAS)
    voxels = codes.channels.numel()
    scores = {
        "content_largest_share": float(codes.channels.flatten().bincount().max() / voxels),
        "content_solidity": solidity(codes.channels),
        "content_changed_by_gamma": float((low.channels != high.channels).float().mean()),
    }
    if styled:
        pair = every_other(content), codes.style
        scores["style_moved_by_gamma"] = style_moved(codes.style, low.style, high.style)
        scores["distance_correlation"] = metrics.distance_correlation(*pair, unbiased=True)
    return scores
