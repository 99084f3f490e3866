"""A training batch taken apart by an SDNet, into named parts for the losses to use."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from medisent.data.augmentation.appearance import apply_gamma, uniform
from medisent.fields import cubic_field
from medisent.losses.disentanglement import Posterior
from medisent.networks.sdnet import Anatomy, SDNet
from medisent.networks.tissues import relative_intensities
from medisent.networks.unet import Encoded

#: The side of the crop that a network with tissues reconstructs, by the number of spatial axes.
#: Its head and decoder are shallow, so they learn as well from a crop as from a whole patch.
CROP = {2: 44, 3: 12}
#: The restyled copy's shading, gain of each class and gamma, as logarithms, and its noise.
SHADING, CLASS_GAIN, GAMMA, NOISE = 0.06, 0.4, 0.4, 0.02


class Rendered(NamedTuple):
    """The patches of a batch that are reconstructed.

    Attributes:
        image: `(n, C, *spatial)`.
        anatomy: The image's channels.
        restyled: The channels of a copy in another style; without `cross_style`, `anatomy` again.
        style: The posterior of the image's style.
        reconstruction: The `restyled` anatomy in the image's style. That anatomy cannot know the
            image's appearance, so only the style can carry it.
    """

    image: Tensor
    anatomy: Anatomy
    restyled: Anatomy
    style: Posterior
    reconstruction: Tensor

    @classmethod
    def of(cls, network: SDNet, image: Tensor, anatomy: Anatomy, restyled: Anatomy) -> "Rendered":
        """Read the image's style, and reconstruct the image."""
        style = Posterior.draw(*network.style_encoder(anatomy.binary.detach(), image))
        return cls(image, anatomy, restyled, style, network.render(restyled.binary, style.sample))


class BatchParts(NamedTuple):
    """An SDNet's outputs for a batch.

    Attributes:
        encoded: The encoder's output for `batch.all_images()`: restyled copies, then patches.
        masks: The class probabilities of the same images, from the segmentor if there is one.
        rendered: The patches that are reconstructed.
        further: The encoder's logits of the images that each option added, by the option's class.
    """

    encoded: Encoded
    masks: Tensor
    rendered: Rendered
    further: Mapping[type, Tensor]


def class_probabilities(logits: Tensor, classes: int) -> Tensor:
    """Return the background's and then the classes' probabilities, from tied channels' logits."""
    tied, free = logits.float().softmax(1).tensor_split([classes], 1)
    return torch.cat([free.sum(1, keepdim=True), tied], 1)


def with_tissues(network: SDNet, image: Tensor, encoded: Encoded, *, cross_style: bool) -> Rendered:
    """Reconstruct a crop of each image from both layers. No gradient reaches the encoder."""
    box = _random_box(image.shape[2:])
    context = network.tissue_context(encoded._replace(logits=encoded.logits.detach()), box)
    images = [image := image[:, :, *box].contiguous()]
    if cross_style:  # the copy shares the deep features, which saves a pass of the encoder
        images.append(_restyled(image, context[:, : network.tied_channels].detach()))
    intensities = relative_intensities(torch.cat(images))
    both = network.with_tissues(intensities, torch.cat([context] * len(images)))
    own, restyled = (Anatomy(*(part.chunk(len(images))[n] for part in both)) for n in (0, -1))
    return Rendered.of(network, image, own, restyled)


def encoder_anatomy(network: SDNet, logits: Tensor) -> Anatomy:
    """Return the anatomy of a network with no tissue head, for the losses on appearance.

    Protected class channels get no gradient, which reaches only how the background is divided.
    Reconstruction would move dark muscle out of a bright cavity, and smoothness shrink thin parts.
    """
    anatomy, count = network.binarise(logits), network.tied_channels
    if not count:
        return anatomy
    tied = anatomy.soft[:, :count].detach()
    free = (1 - tied.sum(1, keepdim=True)) * logits[:, count:].float().softmax(1)
    soft = torch.cat([tied, free], 1)
    return Anatomy(anatomy.binary.detach() + (soft - soft.detach()), soft)


def _restyled(image: Tensor, classes: Tensor) -> Tensor:
    """Return the images under other shading, gamma and noise, and with a gain for each class."""
    count, _, *size = image.shape
    knots = torch.randn(count, 1, *[3] * len(size), device=image.device)
    gains = (uniform(classes, -CLASS_GAIN, CLASS_GAIN) * classes).sum(1, keepdim=True)
    shaded = image * (SHADING * cubic_field(knots, size) + gains).exp()
    curved = apply_gamma(shaded, uniform(image, -GAMMA, GAMMA).exp())
    return curved + uniform(image, 0, NOISE) * torch.randn_like(image)


def _random_box(size: torch.Size) -> list[slice]:
    """Return a crop near the middle, where a patch's structures are, of about `CROP` a side."""
    share = min(CROP[len(size)] / math.prod(size) ** (1 / len(size)), 1)
    sides = [max(round(share * n), min(n, 8)) for n in size]
    starts = [
        int(torch.randint(n - side + 1, (2,)).sum()) // 2
        for n, side in zip(size, sides, strict=True)
    ]
    return [slice(start, start + side) for start, side in zip(starts, sides, strict=True)]
