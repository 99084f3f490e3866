"""Scoring style swaps, as SDNet's decoder draws them and as region-wise intensity maps do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medisent.data.augmentation.appearance import apply_gamma
from medisent.data.augmentation.regions import in_style, style_of
from medisent.evaluation.patches import VOXELS_AT_ONCE, ScanPatches, middle_slices
from medisent.evaluation.readers import fit_domain_reader
from medisent.metrics.segmentation import dice
from medisent.metrics.similarity import slice_ssim
from medisent.networks.sdnet import SDNet


def by_decoder(network: SDNet, images: Tensor, donors: Tensor) -> Tensor:
    """Render each image's anatomy with the style vector of the other image."""
    return network.render(network.anatomy(images), network.split(donors)[1])


def by_regions(network: SDNet, images: Tensor, donors: Tensor) -> Tensor:
    """Give each class of the network's mask the intensities that it has in the donor image."""
    logits = network(donors)
    style = style_of(donors, logits.argmax(1), logits.shape[1])
    return in_style(images, network(images).argmax(1), style)


RENDERERS = {"decoder": by_decoder, "regions": by_regions}
#: The gamma that gives a patch another style, in which its true appearance is known.
OTHER_GAMMA = 0.6


def swap_scores(network: SDNet, fit: ScanPatches, test: ScanPatches) -> dict[str, Any]:
    """Score style swaps of test patches between domains, or between subjects of one domain."""
    images, donors = test.images, _donors(test)
    masks, named = _masks(network, images), _domain_accuracy(fit, test)
    scores: dict[str, Any] = {"real_domain_named": named(images, torch.arange(len(images)))}
    restyled = apply_gamma(images, OTHER_GAMMA)
    for name, renderer in RENDERERS.items():
        render = partial(_in_batches, network, renderer)
        swapped = render(images, images[donors])
        scores[name] = {
            "own_style_ssim": _ssim(images, render(images, images)),
            "other_style_ssim": _ssim(restyled, render(images, restyled)),
            "there_and_back_ssim": _ssim(images, render(swapped, images)),
            "mask_dice": _dice(masks, _masks(network, swapped)),
            "donor_domain_named": named(swapped, donors),
        }
    return scores


def _donors(test: ScanPatches) -> Tensor:
    random, rows = np.random.default_rng(0), [scan.row for scan in test.inputs]
    donors = []
    for row in rows:
        foreign = [n for n, other in enumerate(rows) if other.domain != row.domain]
        others = [n for n, other in enumerate(rows) if other.person != row.person]
        donors.append(random.choice(foreign or others or len(rows)))
    return torch.tensor(donors)


def _domain_accuracy(
    fit: ScanPatches, test: ScanPatches
) -> Callable[[Tensor, Tensor], float | None]:
    """Return how often a classifier of real patches gives images the domains of some test patches.

    Each domain counts alike. One that the classifier could not learn does not count.
    """
    learnt, tested = ([scan.row.domain for scan in part.inputs] for part in (fit, test))
    if len(domains := sorted({*learnt} & {*tested})) < 2:
        return lambda images, sources: None
    known = [n for n, domain in enumerate(learnt) if domain in domains]
    indices = torch.tensor([domains.index(learnt[n]) for n in known])
    read = fit_domain_reader(_planes(fit.images[known]), indices)

    def accuracy(images: Tensor, sources: Tensor) -> float:
        answers, wanted = np.take(domains, read(_planes(images))), np.take(tested, sources)
        return float(np.mean([np.mean(answers[wanted == d] == d) for d in {*domains} & {*wanted}]))

    return accuracy


@torch.no_grad()
def _in_batches(network: SDNet, function: Callable[..., Tensor], *images: Tensor) -> Tensor:
    device, size = next(network.parameters()).device, VOXELS_AT_ONCE // images[0][0, 0].numel()
    batches = zip(*(part.split(max(size, 1)) for part in images), strict=True)
    return torch.cat([function(network, *(x.to(device) for x in batch)).cpu() for batch in batches])


def _masks(network: SDNet, images: Tensor) -> np.ndarray:
    return _in_batches(network, lambda net, batch: net(batch).argmax(1), images).numpy()


def _planes(images: Tensor) -> Tensor:
    return torch.from_numpy(middle_slices(images)[:, :1])


def _ssim(images: Tensor, renderings: Tensor) -> float:
    a, b = (_planes(batch)[:, 0].movedim(0, 2).numpy() for batch in (images, renderings))
    return float(slice_ssim(a, b, float(np.ptp(np.percentile(a, (0.5, 99.5)))) or 1.0).mean())


def _dice(before: np.ndarray, after: np.ndarray) -> float | None:
    scores = [dice(after == index, before == index) for index in np.unique(before[before > 0])]
    return float(np.mean(scores)) if scores else None
