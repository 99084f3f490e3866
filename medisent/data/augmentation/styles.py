"""Random changes of the appearance of a batch `(B, C, *spatial)`, drawn for each channel."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from medisent.data.augmentation import appearance
from medisent.data.augmentation.appearance import uniform
from medisent.data.transfer import send
from medisent.fields import cubic_field
from medisent.settings import Listed, NonNegative, Section, Share

#: The range of the highest frequency whose amplitude is swapped, in cycles for each voxel.
FOURIER_WINDOW = (0.01, 0.1)
#: The two lowest DCT bands and the upper half, which hold least of the anatomy.
STYLE_BANDS = (0, 1, *range(32, 64))
Factor = Annotated[float, Field(ge=1)]


class StyleChange(Section):
    """Base class of the intensity augmentations, which leave the label unchanged."""

    @abstractmethod
    def __call__(self, image: Tensor) -> Tensor:
        """Return the restyled batch. Random numbers come from torch's generator."""


def _sometimes(image: Tensor, chance: float, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a change to a random subset of the patches.

    The patches are chosen on the CPU, which then need not wait for a GPU.
    """
    if not chance or not len(chosen := (torch.rand(len(image)) < chance).nonzero()[:, 0]):
        return image
    chosen = send(chosen, image.device)
    return image.index_put((chosen,), change(image[chosen]))


def _others(batch: Tensor, some: Tensor) -> Tensor:
    return batch[torch.randint(len(batch), (len(some),))]


class RandNoise(StyleChange):
    """Gaussian noise, in a third of the patches."""

    deviation: NonNegative = Field(description="Largest standard deviation of added noise")

    def __call__(self, image: Tensor) -> Tensor:
        """Add the noise. A patch with no negative value, as in a magnitude image, gains none."""
        noise = torch.randn_like(image) * self.deviation
        noisy = image + noise * (1.5 * uniform(image, -1, 1) - 0.5).clamp(min=0)
        return torch.where(image.amin(tuple(range(2, image.ndim)), True) < 0, noisy, noisy.abs())


class RandGamma(StyleChange):
    """Gamma correction."""

    gamma: Factor = Field(description="The largest gamma; its inverse is the smallest")

    def __call__(self, image: Tensor) -> Tensor:
        """Apply a gamma that is drawn log-uniformly."""
        return appearance.apply_gamma(image, (uniform(image, -1, 1) * math.log(self.gamma)).exp())


class RandGain(StyleChange):
    """A factor on all intensities."""

    gain: Factor = Field(
        description="The largest factor on intensities; its inverse is the smallest"
    )

    def __call__(self, image: Tensor) -> Tensor:
        """Multiply by a gain that is drawn log-uniformly."""
        return image * (uniform(image, -1, 1) * math.log(self.gain)).exp()


class RandGIN(StyleChange):
    """The contrast of a new, random network (Ouyang et al. 2022)."""

    prob: Share = Field(
        description="Chance per patch of a contrast change by a random network (global "
        "intensity non-linear augmentation, GIN)"
    )

    def __call__(self, image: Tensor) -> Tensor:
        """Return a random blend of the patch and the random network's output."""
        return _sometimes(image, self.prob, lambda some: appearance.gin(some, uniform(some, 0, 1)))


class RandCurve(StyleChange):
    """A piecewise linear curve of intensities, which may flatten or invert a contrast."""

    prob: Share = Field(description="Chance per patch of a random curve of intensities")

    def __call__(self, image: Tensor) -> Tensor:
        """Return the batch with random curves. Each patch keeps its range of intensities."""
        return _sometimes(image, self.prob, appearance.random_curve)


class RandFourier(StyleChange):
    """Gives a patch the low-frequency amplitudes of a second patch (Yang and Soatto 2020)."""

    prob: Share = Field(description="Chance per patch of another patch's low-frequency amplitudes")

    def __call__(self, image: Tensor) -> Tensor:
        """Take the low frequencies from another patch of the same batch."""

        def swapped(some: Tensor) -> Tensor:
            window = float(torch.empty(()).uniform_(*FOURIER_WINDOW))
            return appearance.swap_amplitudes(
                some, _others(image, some), uniform(some, 0, 1), window
            )

        return _sometimes(image, self.prob, swapped)


class RandDCT(StyleChange):
    """Gives a patch a second patch's histogram in some block DCT bands (Huang et al. 2021)."""

    prob: Share = Field(description="Chance per patch of another patch's histogram in DCT bands")
    bands: Annotated[
        list[Annotated[int, Field(ge=0, le=63)]],
        Listed,
        AfterValidator(lambda bands: list(dict.fromkeys(bands))),
    ] = Field(list(STYLE_BANDS), description="Bands of the 8 by 8 DCT, in zig-zag order")

    def __call__(self, image: Tensor) -> Tensor:
        """Take the bands' histogram from another patch of the same batch."""
        return _sometimes(
            image, self.prob, lambda x: appearance.match_bands(x, _others(image, x), self.bands)
        )


class RandBigAug(StyleChange):
    """BigAug's six changes of quality and appearance (Zhang et al. 2020)."""

    prob: Share = Field(description="Chance per patch of each of BigAug's changes")

    def __call__(self, image: Tensor) -> Tensor:
        """Apply BigAug's intensity transforms. Its three spatial transforms are in `RandWarp`."""
        for change in appearance.BIGAUG:
            image = _sometimes(image, self.prob, change)
        return image


class RandStain(Section):
    """Gives random blobs of each class the mean brightness of another class, as a scar does."""

    prob: Share = Field(
        description="Chance per patch that blobs of a class get another class's mean intensity"
    )

    def __call__(self, image: Tensor, label: Tensor, classes: int) -> Tensor:
        """Add the stains. `label` has class indices `(B, *spatial)`, from 1 to `classes`."""
        size, indices = image.shape[2:], torch.arange(1, classes + 1, device=label.device)
        members = (label.flatten(1)[:, None] == indices[:, None]).to(image.dtype)
        counts = members.sum(2, keepdim=True)
        means = members @ image.detach().flatten(2).mT / counts.clamp(min=1)
        lots = torch.rand_like(members[..., :1].expand(-1, -1, classes)) * (counts.mT > 0)
        wanted = means.gather(1, lots.argmax(2)[..., None].expand_as(means))
        shifts = (wanted - means) * torch.empty_like(means).uniform_(0.5, 1.3)
        shifts = (shifts.mT @ members).reshape_as(image)
        knots = torch.randn(len(image), 1, *(max(n // 12, 2) for n in size), device=image.device)
        blobs = (5 * (cubic_field(knots, size) - 0.3)).sigmoid()
        blobs = blobs * (uniform(knots, 0, 1) < self.prob)
        return image + appearance.blur(shifts, uniform(image, 0.5, 1.0)) * blobs
