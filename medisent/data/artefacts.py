"""The one adapter to TorchIO: MR artefacts, and any transform that a user names.

MONAI's own wrapper treats labels as images, drops the spacing and does not seed TorchIO. It is
imported on first use, since loading a trained model has no need of it.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medisent.errors import SettingsError, suggest

#: Our names for TorchIO's artefacts, which stay the same when TorchIO's change.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "bias_field": ("RandomBiasField", {"coefficients": 0.3, "order": 2}),
    "ghosting": ("RandomGhosting", {"axes": (0, 1), "intensity": (0.1, 0.6)}),
    "motion": ("RandomMotion", {"degrees": 3, "translation": 3, "num_transforms": 1}),
    "spike": ("RandomSpike", {"intensity": (0.05, 0.3)}),
}


class Artefacts:
    """Applies TorchIO transforms to patches, each with its own chance."""

    def __init__(self, chances: Mapping[str, float], spacing_mm: Sequence[float]) -> None:
        self.spacing_mm = spacing_mm
        self.transforms = [(self._build(name, len(spacing_mm)), p) for name, p in chances.items()]

    def _build(self, name: str, dims: int) -> Any:
        import torchio

        kind, options = PRESETS.get(name, (name, {}))
        known = [n for n in dir(torchio.transforms) if n.startswith("Random")]
        if not hasattr(torchio.transforms, kind):
            raise SettingsError(
                f"data.artefacts: {name!r} is no artefact and no TorchIO transform. "
                f"{suggest(name, [*PRESETS, *known])}"
            )
        image = torch.linspace(0, 1, 16**dims).view(1, *[16] * dims)
        try:
            transform = getattr(torchio.transforms, kind)(**options)
            label = image[0].round().short()
            if apply_torchio(transform, image, label, self.spacing_mm, 0)[0].shape != image.shape:
                raise ValueError("it changes the size of a patch")
        except Exception as error:  # TorchIO's transforms raise many kinds
            raise SettingsError(
                f"data.artefacts: TorchIO's {kind} cannot augment patches with its default "
                f"arguments ({error}). Choose another."
            ) from error
        return transform

    def __call__(
        self, image: Tensor, label: Tensor, random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Transform one image `(C, *spatial)` and its label `(*spatial)`, on the CPU."""
        return self.apply(self.draw(random), image, label)

    def draw(self, random: np.random.Generator) -> list[tuple[Any, int]]:
        """Return the transforms that befall one patch, each with its seed."""
        return [
            (transform, int(random.integers(2**63)))
            for transform, chance in self.transforms
            if random.random() < chance
        ]

    def apply(
        self, drawn: Sequence[tuple[Any, int]], image: Tensor, label: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply what `draw` gave."""
        for transform, seed in drawn:
            image, label = apply_torchio(transform, image, label, self.spacing_mm, seed)
        return image, label


def apply_torchio(
    transform: Any, image: Tensor, label: Tensor, spacing_mm: Sequence[float], seed: int
) -> tuple[Tensor, Tensor]:
    """Apply one of TorchIO's transforms to an image `(C, *spatial)` and its label `(*spatial)`."""
    import torchio

    # A 2D patch is a slab so thick that no shift or tilt leaves it.
    flat, affine = label.ndim == 2, np.diag([*(*spacing_mm, 1000.0, 1000.0)[:3], 1.0])
    image, label = (image[..., None], label[..., None]) if flat else (image, label)
    subject = torchio.Subject(
        image=torchio.ScalarImage(tensor=image, affine=affine),
        label=torchio.LabelMap(tensor=label[None], affine=affine),
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(seed)
        result = transform(subject)
    image, label = result["image"].data.float(), result["label"].data[0].to(label.dtype)
    return (image[..., 0], label[..., 0]) if flat else (image, label)
