"""A bundle's `preprocessing` and `postprocessing`, as dictionary transforms for MONAI's `Compose`.

MONAI Label and MONAI Deploy run them too, and may bring a `MetaTensor` in place of a file.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import TypeAdapter

from medisent import limits
from medisent.data.cleanup import CONFIDENT, largest_component, largest_of_each, without_far_pieces
from medisent.data.grid import NetworkGrid, pair_on_grid
from medisent.data.loading import align_channels
from medisent.data.planning.class_values import renumbered
from medisent.data.settings import DataSettings
from medisent.errors import ImageError
from medisent.io.geometry import onto_grid
from medisent.io.labels import read_label
from medisent.io.objects import channels_of_object
from medisent.io.read import finite, read_channels
from medisent.io.series import Series
from medisent.io.volume import PathLike, Volume, voxel_ml
from medisent.settings import Listed

Scan = PathLike | Volume


def load_channels(
    scan: Scan | Sequence[Scan], series: Series = None, *, vectors: bool = False
) -> list[Volume]:
    """Return a scan, or a list of its channels, as volumes on one grid.

    With `vectors`, the components of a SimpleITK image are channels, and no colours to refuse.
    """
    listed: Sequence[Any] = scan if isinstance(scan, list | tuple) else [scan]
    given = [channel for item in listed for channel in _paths_or_volumes(item, vectors)]
    if not given:
        raise ImageError("The list of channels is empty. Give a scan.")
    names: list[object] = []
    volumes: list[Volume] = []
    for number, item in enumerate(given, 1):
        name = f"Channel {number}" if isinstance(item, Volume) else item
        volumes += [finite(item, name)] if isinstance(item, Volume) else read_channels(item, series)
        names += [name] * (len(volumes) - len(names))
    return align_channels(volumes, names)


def _paths_or_volumes(scan: Any, vectors: bool) -> Sequence[Any]:
    is_plain = isinstance(scan, str | os.PathLike | Volume)
    return [scan] if is_plain else channels_of_object(scan, vectors=vectors)


def load_scan(scan: Scan, series: Series = None) -> Volume:
    """Return one scan, and refuse a blank one."""
    volume, *others = load_channels([scan], series)
    if others:
        raise ImageError(f"The scan has {1 + len(others)} channels, but one is needed. Choose it.")
    if volume.array.min() == volume.array.max():
        name = scan if isinstance(scan, str | os.PathLike) else "The scan"
        raise ImageError(f"{name} is blank: all of its voxels are equal. Export it again.")
    return volume


def load_label(label: Scan, like: Volume) -> Volume:
    """Return a label on a scan's grid. It must have one frame, or the scan's number of frames."""
    if isinstance(label, str | os.PathLike):
        return read_label(label, like=like)
    if not isinstance(label, Volume):
        (label,) = load_channels([label])[:1]
        label = replace(label, array=label.array.round().astype(np.int32))
    if label.frames not in (1, like.frames):
        raise ImageError(f"The label has {label.frames} frames, but its scan has {like.frames}.")
    array = onto_grid(label.array, label.affine, like.array.shape, like.affine, source="The label")
    return replace(label, array=array, affine=like.affine)


class Transform:
    """Base class of these transforms. It avoids importing MONAI, which takes seconds."""

    keys: tuple[str, ...] = ("image",)


class Steps(Transform):
    """Calls transforms in turn, as MONAI's `Compose` does."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.transforms = transforms

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        """Apply the transforms in turn, and return the last one's result."""
        return reduce(lambda result, step: step(result), self.transforms, item)


class LoadImaged(Transform):
    """Replaces `image`, a path or volume or a list of them, by a list of volumes."""

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Read the item's scan with `medisent.read_volume`."""
        return {**item, "image": load_channels(item["image"], item.get("series"))}


class ToNetworkGridd(Transform):
    """Replaces `image`, a list of 3D volumes, by a tensor `(C, x, y, z)` on the network's grid."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data = DataSettings.model_validate(data)

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Resample `image`, and add `source`, `grid` and `mask_values` for mapping back."""
        given = item["image"]
        volumes = given if isinstance(given, list) else load_channels(given)
        if (source := volumes[0]).frames > 1:
            raise ImageError("The preprocessing takes one frame at a time. Give volume.at(frame).")
        grid = NetworkGrid.of(source, self.data.spacing_mm or ())
        image = grid.image(volumes, self.data)
        return {
            **item,
            "image": type(given)(image, meta=given.meta) if hasattr(given, "meta") else image,
            "image_meta_dict": {
                "spatial_shape": source.array.shape[:3],
                "original_affine": source.affine,
            },
            "source": source,
            "grid": grid,
            "mask_values": list(self.data.mask_values().values()),
        }


class ToMaskd(Transform):
    """Replaces `pred`, probabilities `(K, x, y, z)`, by a mask `(1, ...)` on the scan's grid."""

    keys = ("pred",)

    def __init__(
        self,
        largest_component: Any = False,
        each_class: Any = False,
        organs: Any = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        names = TypeAdapter(Annotated[list[str], Listed]).validate_python(organs or [])
        self.organs = [value for value, name in enumerate(classes or (), 1) if name in names]
        self.largest_component, self.each_class = (
            TypeAdapter(bool).validate_python(switch or False)
            for switch in (largest_component, each_class)
        )
        #: The settings of `model` that it amounts to.
        self.settings = {"largest_component": self.largest_component, "each_class": self.each_class}
        self.settings["organs"] = names  # type: ignore[assignment]

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Resample the probabilities, and only then choose each voxel's class.

        Also add `mask`, as a volume, and what post-processing took out: `removed` as a share, and
        `removed_ml`.
        """
        if isinstance(item["pred"], Iterator):  # a large scan's, in slabs
            confidence = CONFIDENT if self.organs else None
            mask, is_confident = item["grid"].mask_of_slabs(item["pred"], confidence)
            return self._cleaned(item, mask, lambda _: is_confident)
        scores = torch.as_tensor(item["pred"]).as_subclass(torch.Tensor).cpu()
        if tuple(scores.shape[1:]) != item["grid"].shape:
            raise ValueError("before ToMaskd, `pred` must keep its size")
        if len(scores) == 1:  # an earlier transform has chosen the classes
            scores = (scores == torch.arange(int(scores.max()) + 1).view(-1, 1, 1, 1)).float()
        elif scores.min() < 0:  # MONAI Label and Deploy hand on any inferer's logits
            scores = scores.softmax(0)
        grid = item["grid"]
        return self._cleaned(item, grid.mask(scores), lambda n: grid.values(scores[n].float()))

    def _cleaned(
        self, item: Mapping[str, Any], raw: np.ndarray, probability: Callable[[int], np.ndarray]
    ) -> dict[str, Any]:
        mask = raw
        if self.largest_component:
            across = item["grid"].orientation.order[2]
            mask = largest_of_each(raw, across) if self.each_class else largest_component(raw)
        mask = without_far_pieces(mask, self.organs, item["source"].spacing_mm, probability)
        if values := item.get("mask_values"):
            mask = renumbered(mask, range(1, len(values) + 1), values)
        volume = replace(item["source"], array=mask)
        return {**item, "pred": mask[None], "mask": volume, **removal(raw, volume)}


def removal(raw: np.ndarray, mask: Volume) -> dict[str, float]:
    """Return how much of a raw mask's foreground is gone: `removed` as a share, `removed_ml`."""
    found = np.count_nonzero(raw)
    gone = found - np.count_nonzero(np.logical_and(raw, mask.array))
    return {"removed": gone / (found or 1), "removed_ml": gone * voxel_ml(mask)}


class ToPairGridd(Transform):
    """Replaces `image`, a moving and a fixed volume, by `(2, x, y, z)` on the network's grid."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data = DataSettings.model_validate(data)

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Resample the pair, and add the fixed scan as `source`, and its `grid`."""
        moving, fixed = item["image"]
        spacing_mm = self.data.spacing_mm or ()
        matched = math.prod(NetworkGrid.of(fixed, spacing_mm).shape[: len(spacing_mm)])
        if matched > limits.MAX_MATCHED_VOXELS:
            raise ImageError(
                f"The fixed scan has {matched:,} voxels at the network's spacing, over the limit "
                f"of {limits.MAX_MATCHED_VOXELS:,} for registration. Crop it."
            )
        grid, image = pair_on_grid(moving, fixed, self.data)
        return {**item, "image": image, "source": fixed, "grid": grid}


class ToDisplacementd(Transform):
    """Replaces `pred`, a field in the network's voxels, by one in mm on the fixed scan's grid."""

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the field to `(x, y, z, 3)`, in RAS."""
        return {**item, "pred": item["grid"].displacement_mm(item["pred"], item["source"].affine)}
