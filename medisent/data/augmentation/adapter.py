"""Applying one of MONAI's or TorchIO's transforms to a patch and its label.

MONAI's own wrapper of TorchIO treats labels as images, drops the spacing and seeds nothing.
"""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medisent.errors import SettingsError

#: The modules of the transforms that load, resample or crop a scan.
GEOMETRIC = (
    "monai.transforms.io", "monai.transforms.spatial", "monai.transforms.croppad",
    "torchio.transforms.preprocessing.spatial", "torchio.transforms.augmentation.spatial",
)  # fmt: skip


def has_base(kind: Any, package: str, name: str) -> bool:
    """Return whether a class derives from a package's class, without importing that package."""
    bases = getattr(kind, "__mro__", ())
    return (package, name) in {(base.__module__.split(".")[0], base.__name__) for base in bases}


def _steps(transform: Any) -> list[Any]:
    inner = getattr(transform, "transforms", None)
    return [transform] if inner is None else [step for each in inner for step in _steps(each)]


def is_geometric(transform: Any) -> bool:
    """Return whether a transform, or any within a `Compose`, loads, moves or crops an image."""
    return any(type(step).__module__.startswith(GEOMETRIC) for step in _steps(transform))


class PatchTransform:
    """Another library's transform, as a function of an image `(C, *spatial)` and its label.

    Attributes:
        chance: Of a TorchIO transform. It is drawn outside, since making a `Subject` takes time.
    """

    def __init__(self, transform: Any, spacing_mm: Sequence[float]) -> None:
        self.transform, self.spacing_mm, self.chance = transform, spacing_mm, 1.0
        self.is_torchio = has_base(type(transform), "torchio", "Transform")
        if getattr(transform, "lazy", False):  # nothing later would apply what it leaves pending
            transform.lazy = False
        if self.is_torchio:
            self.transform, self.chance = copy.copy(transform), transform.probability
            self.transform.probability = 1

    def draw(self, random: np.random.Generator) -> int | None:
        """Return the seed with which to transform one patch, or None to leave the patch alone."""
        return int(random.integers(2**63)) if random.random() < self.chance else None

    def __call__(self, image: Tensor, label: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Apply the transform on the CPU, and refuse a result of another shape."""
        try:
            with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                torch.default_generator.manual_seed(seed)
                apply = self._apply_torchio if self.is_torchio else self._apply_monai
                changed, marks = apply(image.cpu().clone(), label.cpu().clone(), seed)
        except Exception as error:  # another library's transform raises many kinds
            raise self._refusal(
                f"fails on tensors under the keys `image` and `label` ({error.__cause__ or error})"
            ) from error
        if changed.shape != image.shape or marks.shape != label.shape:
            raise self._refusal("changes the size, which data.spacing_mm and patch_size decide")
        if marks.is_floating_point() and (marks - marks.round()).abs().max() > 1e-3:
            raise self._refusal(
                "blends the label's classes, unless its `mode` is [bilinear, nearest]"
            )
        return changed.to(image), marks.float().round().to(label)

    def _apply_monai(self, image: Tensor, label: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        if hasattr(self.transform, "set_random_state"):
            self.transform.set_random_state(seed % 2**31)
        item = self.transform({"image": image, "label": label[None].float()})
        image, label = (torch.as_tensor(item[k]).as_subclass(Tensor) for k in ("image", "label"))
        return image, label.squeeze(0)

    def _apply_torchio(self, image: Tensor, label: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        import torchio

        # A 2D patch is a slab so thick that no shift or tilt leaves it.
        flat, affine = label.ndim == 2, np.diag([*(*self.spacing_mm, 1000.0, 1000.0)[:3], 1.0])
        image, label = (image[..., None], label[..., None]) if flat else (image, label)
        subject = torchio.Subject(
            image=torchio.ScalarImage(tensor=image, affine=affine),
            label=torchio.LabelMap(tensor=label[None], affine=affine),
        )
        result = self.transform(subject)
        image, label = result["image"].data, result["label"].data[0]
        return (image[..., 0], label[..., 0]) if flat else (image, label)

    def try_on(self, channels: int, size: Sequence[int], seed: int = 0) -> tuple[float, bool]:
        """Transform a ramp image. Return the contrast left, and whether the label is kept."""
        ramp = torch.linspace(0, 1, math.prod(size)).view(*size)
        image, label = ramp.repeat(channels, *[1] * ramp.ndim), ramp.round().short()
        changed, marks = self(image, label, seed)
        return float(changed.std() / image.std()), marks.equal(label)

    def check_moves_label(self) -> None:
        """Refuse a spatial transform that is given the image alone."""
        for step in _steps(self.transform):
            keys = getattr(step, "keys", None) or getattr(step, "include", None)
            if is_geometric(step) and keys and "label" not in keys:
                raise self._refusal("moves the image, but not the label, which its `keys` lack")

    def check_preprocessing(self, channels: int) -> None:
        """Refuse a transform that cannot prepare the whole scans of the network's grid."""
        if is_geometric(self.transform):
            raise self._refusal("loads, resamples or crops, which medisent does by its plan")
        contrast, keeps_label = self.try_on(channels, [13, 11, 9])
        if not keeps_label:
            raise self._refusal("changes the label, which is for the manifest's `classes` to do")
        if contrast < 0.05:
            raise self._refusal("flattens scans, which by then are normalised; see data.window")

    def _refusal(self, fault: str) -> SettingsError:
        name = type(self.transform).__name__
        return SettingsError(f"The transform {name} {fault}. Correct it, or remove it.")
