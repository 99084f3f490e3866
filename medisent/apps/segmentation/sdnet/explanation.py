"""Measuring and drawing how well an SDNet keeps anatomy and style apart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.sdnet.report import Pictures, write_disentanglement_report
from medisent.apps.segmentation.sdnet.swaps import by_regions, swap_scores
from medisent.data.augmentation.appearance import apply_gamma
from medisent.data.manifests.manifest import Row
from medisent.evaluation.explain import Explanation, explain_patches
from medisent.evaluation.measures import GAMMAS, dependence, information, style_moved
from medisent.evaluation.patches import VOXELS_AT_ONCE, ScanPatches, middle_slices
from medisent.inference.model import Model
from medisent.networks.sdnet import SDNet


class Codes(NamedTuple):
    """Each voxel's anatomy channel `(n, *patch)`, or -1 for none, and the styles `(n, Z)`."""

    channels: Tensor
    style: Tensor


def explain(
    model: Model, rows: Sequence[Row], split: str | None, outputs: Sequence[Path]
) -> Explanation:
    """Measure on patches of the split's scans."""
    return explain_patches(model, rows, split, outputs, _measure, write_disentanglement_report)


def _measure(model: Model, fit: ScanPatches, test: ScanPatches) -> tuple[dict[str, Any], Pictures]:
    network = model.network
    assert isinstance(network, SDNet)
    codes, count = encode(network, test.images), network.anatomy_channels
    shifted = [encode(network, apply_gamma(test.images, gamma)) for gamma in GAMMAS]

    def split(images: Tensor) -> tuple[Tensor, Tensor]:
        channels, style = encode(network, images)
        return binary(channels, count), style

    scores = {
        "channel_shares": [_share(codes.channels == index) for index in range(count)],
        "neighbours_sharing_a_channel": solidity(codes.channels),
        "gamma": gamma_scores(codes, shifted),
        "information_over_bias": information(split, fit.images, test.images),
        "dependence": dependence(test.images, binary(codes.channels, count), codes.style),
        "swaps": swap_scores(network, fit, test),
    }
    return scores, _pictures(model, network, test, codes)


def _share(marks: Tensor) -> float:
    return float(marks.count_nonzero() / marks.numel())


def solidity(channels: Tensor) -> float:
    """Return the share of neighbouring voxels of `(n, *spatial)` that are in one channel."""
    return float(np.mean([_share(channels.diff(dim=a) == 0) for a in range(1, channels.ndim)]))


def gamma_scores(plain: Codes, shifted: Sequence[Codes]) -> dict[str, Any]:
    """Return how far the codes differ between the two `GAMMAS`."""
    low, high = shifted
    return {
        "values": list(GAMMAS),
        "anatomy_changed": _share(low.channels != high.channels),
        "anatomy_changed_from_original": [_share(c.channels != plain.channels) for c in shifted],
        "style_moved": style_moved(plain.style, low.style, high.style),
    }


@torch.no_grad()
def _pictures(model: Model, network: SDNet, test: ScanPatches, codes: Codes) -> Pictures:
    # Show the middle patch of up to four scans, chosen to differ most in style.
    by_case: dict[str, list[int]] = {}
    for index, scan in enumerate(test.inputs):
        by_case.setdefault(scan.row.case, []).append(index)
    middles = [indices[len(indices) // 2] for indices in by_case.values()]
    shown = middles[:1]
    while len(shown) < min(4, len(middles)):
        distances = torch.cdist(codes.style[middles], codes.style[shown]).amin(1)
        shown.append(middles[int(distances.argmax())])
    images, styles = test.images[shown].to(model.device), codes.style.to(model.device)
    parts = network.decompose(images)
    changed = network.decompose(varied := torch.cat([apply_gamma(images[:1], g) for g in GAMMAS]))

    def render(anatomy: Tensor, styles: Tensor) -> np.ndarray:
        return middle_slices(network.decoder(anatomy.expand(len(styles), *anatomy.shape), styles))[
            :, 0
        ]

    spreads = styles.std(0)
    dims, steps = spreads.argsort(descending=True)[:4].tolist(), torch.linspace(-3, 3, 7)
    walks = [torch.outer(steps.to(spreads), spreads.diag()[dim]) + parts.style[0] for dim in dims]
    return Pictures(
        names=[test.inputs[index].row.case for index in shown],
        images=middle_slices(images)[:, 0],
        anatomy=middle_slices(parts.anatomy),
        classes=list(model.classes) if getattr(model.settings.model, "tied", False) else [],
        swaps=np.stack([render(anatomy, parts.style) for anatomy in parts.anatomy]),
        region_swaps=np.stack(
            [middle_slices(by_regions(network, x.expand_as(images), images))[:, 0] for x in images]
        ),
        gamma_images=middle_slices(varied)[:, 0],
        gamma_anatomy=middle_slices(changed.anatomy),
        gamma_rebuilt=render(parts.anatomy[0], changed.style),
        traversals={
            dim: render(parts.anatomy[0], walk) for dim, walk in zip(dims, walks, strict=True)
        },
        steps=steps.tolist(),
    )


@torch.no_grad()
def encode(network: SDNet, images: Tensor) -> Codes:
    """Return the codes of each image, on the CPU."""
    device, channels, styles = next(network.parameters()).device, [], []
    for batch in images.split(max(VOXELS_AT_ONCE // images[0, 0].numel(), 1)):
        anatomy = network.anatomy(batch := batch.to(device))
        present, index = anatomy.max(1)
        channels.append(index.masked_fill(present == 0, -1).short().cpu())
        styles.append(network.style_encoder(anatomy, batch)[0].cpu())
    return Codes(torch.cat(channels), torch.cat(styles))


def binary(channels: Tensor, count: int) -> Tensor:
    """Turn channel indices `(n, *patch)` back into booleans `(n, count, *patch)`."""
    return torch.stack([channels == index for index in range(count)], 1)
