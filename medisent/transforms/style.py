"""Augmentations that change how a scan looks, and leave its anatomy and its label as they are."""

import copy
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, RandomizableTransform
from monai.utils import convert_to_dst_type
from torch import Tensor
from torch.nn import functional

from medisent.data.augmentation import RandGain, RandGamma, RandGIN, RandNoise
from medisent.data.augmentation.appearance import (
    gin,
    match_bands,
    random_curve,
    swap_amplitudes,
    uniform,
)
from medisent.data.augmentation.styles import FOURIER_WINDOW, STYLE_BANDS


class StyleTransform(RandomizableTransform, MapTransform):
    """Base class of style transforms. A subclass overrides `restyled`, using torch's generator.

    Args:
        keys: Of the images. Each gets a style of its own.
        prob: The chance that an item is changed.
        allow_missing_keys: Whether an item may lack some.
    """

    def __init__(
        self, keys: KeysCollection = "image", prob: float = 0.5, allow_missing_keys: bool = False
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        RandomizableTransform.__init__(self, prob)

    @abstractmethod
    def restyled(self, image: Tensor) -> Tensor:
        """Return a batch of one image, `(1, C, *spatial)`, with a random style."""

    def __call__(self, data: Mapping[Hashable, Any]) -> Any:
        """Return a copy of the item. An image keeps its type, and becomes floating point."""
        item: Any = copy.copy(data)
        in_torchio = hasattr(item, "update_attributes")
        # TorchIO seeds torch's generator in each worker, and knows nothing of MONAI's.
        seed = int(torch.randint(2**31, ()) if in_torchio else self.R.randint(2**31))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            if torch.rand(()) >= self.prob:
                return item
            for key in self.key_iterator(item):
                item[key] = self._changed(item[key])
        if in_torchio:
            item.update_attributes()
        return item

    def _changed(self, image: Any) -> Any:
        is_torchio = hasattr(image, "set_data")
        voxels = torch.as_tensor(image.data if is_torchio else image).as_subclass(Tensor)
        is_flat = voxels.ndim == 4 and voxels.shape[3] == 1
        batch = (voxels[..., 0] if is_flat else voxels).float().cpu()[None]
        changed = self.restyled(batch).reshape(voxels.shape)
        if not is_torchio:
            return convert_to_dst_type(changed, image, dtype=torch.float32)[0]
        image = copy.copy(image)
        image.set_data(changed)
        return image


class RandStyled(StyleTransform):
    """Training's default change of an MR image from 0 to 1: noise, gamma, gain and at times GIN."""

    def restyled(self, image: Tensor) -> Tensor:
        """Return the restyled image. Values outside 0 to 1 are scaled to that range and back."""
        low, span = image.min().clamp(max=0), (image.max() - image.min().clamp(max=0)).clamp(min=1)
        image = RandGamma(gamma=1.8)(RandNoise(deviation=0.03)((image - low) / span))
        return RandGIN(prob=0.1)(RandGain(gain=2)(image)) * span + low


class RandGINd(StyleTransform):
    """Blends the image with its output from a new, random network (GIN; Ouyang et al. 2022)."""

    def restyled(self, image: Tensor) -> Tensor:
        """Return the image blended with the network's output, by a random share from 0 to 1."""
        return gin(image, uniform(image, 0, 1))


class RandIntensityCurved(StyleTransform):
    """Maps intensities through a random curve, which may flatten or invert a contrast."""

    def restyled(self, image: Tensor) -> Tensor:
        """Return the image under a random curve, within its original range of values."""
        return random_curve(image)


class _FromReferences(StyleTransform):
    def __init__(
        self,
        keys: KeysCollection,
        references: Sequence[Any],
        prob: float = 0.5,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, prob, allow_missing_keys)
        if not len(references):
            raise ValueError("Give at least one reference image, as (C, *spatial).")
        self.references = references

    def reference(self, like: Tensor) -> Tensor:
        """Draw one of the reference images, and resize it to the image's size."""
        chosen = self.references[int(torch.randint(len(self.references), ()))]
        chosen = torch.as_tensor(chosen).as_subclass(Tensor).float().cpu()[None]
        if chosen.ndim > like.ndim:  # a slice takes the style of a volume's middle one
            chosen = chosen[..., chosen.shape[-1] // 2]
        mode = "bilinear" if like.ndim == 4 else "trilinear"
        return functional.interpolate(chosen, like.shape[2:], mode=mode).expand_as(like)


class RandFourierStyled(_FromReferences):
    """Moves the lowest frequencies' amplitudes towards a reference's (Yang and Soatto 2020).

    `references` are images `(C, *spatial)` of other scanners, normalised as the items are.
    """

    def restyled(self, image: Tensor) -> Tensor:
        """Return the image with new low-frequency amplitudes and its own phase."""
        window = float(torch.empty(()).uniform_(*FOURIER_WINDOW))
        return swap_amplitudes(image, self.reference(image), uniform(image, 0, 1), window)


class RandDCTStyled(_FromReferences):
    """Gives bands of an 8 by 8 block DCT the histogram of one of the `references` (Huang 2021)."""

    def restyled(self, image: Tensor) -> Tensor:
        """Return the image with a reference's histogram in some DCT bands.

        The bands are the two lowest and the upper half, which hold least of the anatomy.
        """
        return match_bands(image, self.reference(image), STYLE_BANDS)
