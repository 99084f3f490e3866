"""Measuring and drawing how well an SDNet keeps anatomy and style apart."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.sdnet.report import Pictures, write_disentanglement_report
from medisent.apps.segmentation.sdnet.swaps import swap_scores
from medisent.data.augmentation.appearance import apply_gamma
from medisent.data.manifests.manifest import Row
from medisent.evaluation.explain import Explanation, explain_patches
from medisent.evaluation.measures import GAMMAS, agreement, dependence, information, style_moved
from medisent.evaluation.patches import VOXELS_AT_ONCE, ScanPatches, middle_slices
from medisent.inference.model import Model
from medisent.networks.sdnet import SDNet

#: The most scans that are drawn, and the most style dimensions that are traversed.
SHOWN, WALKED = 4, 32


class Codes(NamedTuple):
    """The anatomies `(n, K, *patch)` of some patches, as booleans, and their styles `(n, Z)`."""

    anatomy: Tensor
    style: Tensor


def explain(
    model: Model, rows: Sequence[Row], split: str | None, outputs: Sequence[Path]
) -> Explanation:
    """Measure and draw an SDNet's anatomy and style, on patches of the split's scans."""
    return explain_patches(model, rows, split, outputs, _measure, write_disentanglement_report)


def _measure(model: Model, fit: ScanPatches, test: ScanPatches) -> tuple[dict[str, Any], Pictures]:
    network = model.network
    assert isinstance(network, SDNet)
    codes = encode(network, test.images)
    shifted = [encode(network, apply_gamma(test.images, gamma)) for gamma in GAMMAS]
    scores = {
        "channel_shares": [_share(channel) for channel in codes.anatomy.unbind(1)],
        "neighbours_sharing_a_channel": solidity(codes.anatomy),
        "gamma": gamma_scores(codes, shifted),
        "information_over_bias": information(partial(encode, network), fit.images, test.images),
        "dependence": dependence(test.images, *codes),
        "swaps": swap_scores(network, fit, test),
    }
    return scores, _pictures(model, network, test, codes)


def _share(marks: Tensor) -> float:
    return float(marks.count_nonzero() / marks.numel())


def solidity(anatomy: Tensor) -> float:
    """Return the share of neighbouring voxels of `(n, K, *spatial)` that agree in every channel."""
    axes = range(2, anatomy.ndim)
    return float(np.mean([_share((anatomy.diff(dim=axis) == 0).all(1)) for axis in axes]))


def changed_share(a: Tensor, b: Tensor) -> float:
    """Return the share of voxels in which two anatomies `(n, K, *spatial)` differ."""
    return _share((a != b).any(1))


def gamma_scores(plain: Codes, shifted: Sequence[Codes]) -> dict[str, Any]:
    """Return how far the codes differ between the two `GAMMAS`."""
    low, high = shifted
    return {
        "values": list(GAMMAS),
        "anatomy_changed": changed_share(low.anatomy, high.anatomy),
        "anatomy_changed_from_original": [changed_share(c.anatomy, plain.anatomy) for c in shifted],
        "anatomy_agreement": agreement(low.anatomy, high.anatomy),
        "style_moved": style_moved(plain.style, low.style, high.style),
    }


def _shown(test: ScanPatches, styles: Tensor) -> list[int]:
    """Choose the middle patches of up to four scans: of different domains, and unlike in style."""
    by_case: dict[str, list[int]] = {}
    for index, scan in enumerate(test.inputs):
        by_case.setdefault(scan.row.case, []).append(index)
    first, *others = (indices[len(indices) // 2] for indices in by_case.values())
    shown = [first]

    def novelty(index: int) -> tuple[bool, float]:
        seen = {test.inputs[n].row.domain for n in shown}
        nearest = (styles[shown] - styles[index]).norm(dim=1).min()
        return test.inputs[index].row.domain not in seen, float(nearest)

    while others and len(shown) < SHOWN:
        shown.append(max(others, key=novelty))
        others.remove(shown[-1])
    return shown


@torch.no_grad()
def _pictures(model: Model, network: SDNet, test: ScanPatches, codes: Codes) -> Pictures:
    shown = _shown(test, codes.style)
    rows, images = [test.inputs[n].row for n in shown], test.images[shown].to(model.device)
    parts = network.decompose(images)
    changed = network.decompose(varied := torch.cat([apply_gamma(images[:1], g) for g in GAMMAS]))

    def render(anatomy: Tensor, styles: Tensor) -> np.ndarray:
        drawn = network.render(anatomy.expand(len(styles), *anatomy.shape), styles)
        return middle_slices(drawn)[:, 0]

    spreads, steps = codes.style.std(0).to(model.device), torch.linspace(-3, 3, 5)
    dims = spreads.argsort(descending=True)[:WALKED].tolist()
    walks = [torch.outer(steps.to(spreads), spreads.diag()[dim]) + parts.style[0] for dim in dims]
    several_domains = len({row.domain for row in rows}) > 1
    return Pictures(
        names=[row.domain if several_domains else row.case for row in rows],
        images=middle_slices(images)[:, 0],
        anatomy=middle_slices(parts.anatomy),
        classes=list(model.classes) if getattr(model.settings.model, "tied", False) else [],
        has_tissues=bool(network.tissue_head),
        swaps=np.stack([render(anatomy, parts.style) for anatomy in parts.anatomy]),
        gamma_images=middle_slices(varied)[:, 0],
        gamma_anatomy=middle_slices(changed.anatomy),
        gamma_reconstructions=render(parts.anatomy[0], changed.style),
        traversals={
            dim: render(parts.anatomy[0], walk) for dim, walk in zip(dims, walks, strict=True)
        },
        steps=steps.tolist(),
    )


@torch.no_grad()
def encode(network: SDNet, images: Tensor) -> Codes:
    """Return the codes of each image, on the CPU."""
    device, anatomies, styles = next(network.parameters()).device, [], []
    for batch in images.split(max(VOXELS_AT_ONCE // images[0, 0].numel(), 1)):
        anatomy, style = network.split(batch.to(device))
        anatomies.append(anatomy.bool().cpu())
        styles.append(style.cpu())
    return Codes(torch.cat(anatomies), torch.cat(styles))
