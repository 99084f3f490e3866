"""Measures of content and style codes: their information on the image, and their dependence."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medisent import metrics
from medisent.data.augmentation.appearance import apply_gamma
from medisent.networks.blocks import every_other
from medisent.progress import track

GAMMAS = (0.7, 1.5)


def style_moved(plain: Tensor, low: Tensor, high: Tensor) -> float:
    """Return the styles' distance between the two `GAMMAS`, in units of their spread."""
    return float((low - high).norm(dim=1).mean() / plain.std(0).norm().clamp(min=1e-12))


def agreement(a: Tensor, b: Tensor) -> dict[str, float]:
    """Return the `content_agreement` of two styles' content maps, from every other voxel."""
    return metrics.content_agreement(every_other(a), every_other(b))._asdict()


def information(
    split: Callable[[Tensor], tuple[Tensor, Tensor]], fit: Tensor, test: Tensor
) -> dict[str, Any]:
    """Return each code's information over bias. `split` is given `fit` and `test`, joined."""
    images = torch.cat([fit, test])
    held = np.arange(len(images)) >= len(fit)
    low, high = np.log(GAMMAS)
    powers = np.exp(np.random.default_rng(0).uniform(low, high, len(images)))
    varied = apply_gamma(images, torch.tensor(powers).float().view(-1, *[1] * (images.ndim - 1)))
    content, style = split(images)
    pairs = {
        "style": (style, images),
        "style_under_gamma": (split(varied)[1], varied),
        "anatomy": (content, images),
    }
    return {
        name: metrics.information_over_bias(*pair, test=held)._asdict()
        for name, pair in track(pairs.items(), "Fitting decoders")
    }


def dependence(images: Tensor, anatomy: Tensor, style: Tensor) -> dict[str, Any]:
    """Return measures of dependence between each pair of image, anatomy and style."""
    # Every other voxel along each axis gives all but the same distances, much sooner.
    images, anatomy = every_other(images), every_other(anatomy)
    pairs = {
        "anatomy_and_style": (anatomy, style),
        "image_and_anatomy": (images, anatomy),
        "image_and_style": (images, style),
    }
    return {
        name: {
            "distance_correlation": metrics.distance_correlation(*pair),
            "shuffled": metrics.shuffled_distance_correlation(*pair),
            "unbiased": metrics.distance_correlation(*pair, unbiased=True),
            "hsic": metrics.hsic(*pair),
            "hsic_p": metrics.hsic_p_value(*pair),
            "alignment": metrics.kernel_target_alignment(*pair),
        }
        for name, pair in track(pairs.items(), "Comparing codes")
    }
