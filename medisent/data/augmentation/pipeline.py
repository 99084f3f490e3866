"""A bundle's `train::augmentation`, as the samplers apply it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medisent.data.augmentation.adapter import PatchTransform
from medisent.data.augmentation.styles import RandStain, StyleChange
from medisent.data.augmentation.warps import RandWarp
from medisent.data.settings import DataSettings
from medisent.errors import SettingsError


class Augmentation:
    """The entries of `train::augmentation`, which are applied in their order.

    Attributes:
        on_crops: The entries before `RandWarp`. They see the crop that a patch is then cut from.
        warp: The geometry of patches.
        on_patches: The entries after `RandWarp`.
    """

    def __init__(self, entries: Sequence[Any], data: DataSettings) -> None:
        self.data, spacing_mm = data, data.spacing_mm or ()
        ours = RandWarp, RandStain, StyleChange
        steps = [e if isinstance(e, ours) else PatchTransform(e, spacing_mm) for e in entries]
        at = next((n for n, step in enumerate(steps) if isinstance(step, RandWarp)), None)
        self.warp: RandWarp = RandWarp() if at is None else steps[at]  # type: ignore[assignment]
        self.on_crops: list[Any] = steps[: at or 0]
        self.on_patches: list[Any] = steps if at is None else steps[at + 1 :]
        if any(isinstance(step, ours) for step in self.on_crops) or any(
            isinstance(step, RandWarp) for step in self.on_patches
        ):
            raise SettingsError(
                "train::augmentation takes one RandWarp, before medisent's other entries. Move it."
            )

    def check(self, channels: int) -> None:
        """Try other libraries' transforms on a patch, so that a fault shows before training."""
        for step in (*self.on_crops, *self.on_patches):
            if isinstance(step, PatchTransform) and step.chance:
                for seed in range(1 if step.is_torchio else 20):  # MONAI's draw their own chance
                    step.try_on(channels, self.data.patch_size or (), seed)
                if self.data.classes:
                    step.check_moves_label()

    def draw(self, random: np.random.Generator) -> list[tuple[PatchTransform, int]]:
        """Return which of `on_crops` apply to one crop, each with its seed."""
        drawn = ((step, step.draw(random)) for step in self.on_crops if step.chance)
        return [(step, seed) for step, seed in drawn if seed is not None]

    def on_crop(
        self, image: Tensor, label: Tensor, drawn: Sequence[tuple[PatchTransform, int]]
    ) -> tuple[Tensor, Tensor]:
        """Apply the transforms that `draw` chose to a crop `(C, *spatial)` and its label."""
        for step, seed in drawn:
            image, label = step(image, label, seed)
        return image, label

    def __call__(
        self, image: Tensor, label: Tensor, random: np.random.Generator, copies: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Apply `on_patches` to patches `(B, C, *spatial)` and their labels `(B, *spatial)`.

        After the batch come `copies` of its first images, with their geometry and another style.
        """
        count = len(image)
        for step in self.on_patches:
            if not isinstance(step, StyleChange):
                image, label = self._with_label(step, image, label, random)
            else:
                image = step(torch.cat([image, image[:copies]]) if len(image) == count else image)
        return torch.cat([image, image[:copies]]) if len(image) == count else image, label

    def _with_label(
        self, step: Any, image: Tensor, label: Tensor, random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Apply a transform that needs the label. A restyled copy gets its original's seed."""
        count = len(label)
        labels = torch.cat([label, label[: len(image) - count]])
        if isinstance(step, RandStain):
            return step(image, labels, len(self.data.classes or ())), label
        seeds, image = [step.draw(random) for _ in range(count)], image.clone()
        for index, seed in enumerate((seeds * 2)[: len(image)]):
            if seed is not None:
                image[index], labels[index] = step(image[index], labels[index], seed)
        return image, labels[:count]

    def transform(
        self, image: Tensor, label: Tensor, random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Apply only other libraries' transforms among `on_patches`."""
        for step in self.on_patches:
            if isinstance(step, PatchTransform):
                image, label = self._with_label(step, image, label, random)
        return image, label

    def restyle(self, image: Tensor) -> Tensor:
        """Apply medisent's intensity augmentations, and no spatial or third-party transform."""
        for step in self.on_patches:
            image = step(image) if isinstance(step, StyleChange) else image
        return image

    def stain(self, image: Tensor, label: Tensor) -> Tensor:
        """Apply only `RandStain`."""
        for step in self.on_patches:
            if isinstance(step, RandStain):
                image = step(image, label, len(self.data.classes or ()))
        return image
