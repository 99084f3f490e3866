"""A bundle's `preprocessing` and `postprocessing`, as MONAI dictionary transforms.

Stored runs name these classes, so they must keep working.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from monai.transforms import Transform
from pydantic import TypeAdapter

from medisent.data.cleanup import largest_component
from medisent.data.grid import NetworkGrid
from medisent.data.loading import align_channels
from medisent.data.settings import DataSettings
from medisent.errors import ImageError
from medisent.io.read import finite, read_volume
from medisent.io.volume import PathLike, Volume

Scan = PathLike | Volume


def load_channels(scan: Scan | Sequence[Scan], series: str | int | None = None) -> list[Volume]:
    """Return a scan, or a list of its channels, as volumes on one grid."""
    given: Sequence[Any] = scan if isinstance(scan, list | tuple) else [scan]
    names = [f"Channel {n}" if isinstance(own, Volume) else own for n, own in enumerate(given, 1)]
    if not given or not all(isinstance(name, str) or hasattr(name, "__fspath__") for name in names):
        raise ImageError("A scan is a path or a Volume. Wrap an array as Volume(array, affine).")
    volumes = [
        finite(own, name) if isinstance(own, Volume) else read_volume(own, series=series)
        for own, name in zip(given, names, strict=True)
    ]
    return align_channels(volumes, names)


class LoadImaged(Transform):
    """Replaces `image`, a path or volume or a list of them, by a list of volumes."""

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Read with `medisent.read_volume`."""
        return {**item, "image": load_channels(item["image"], item.get("series"))}


class ToNetworkGridd(Transform):
    """Replaces `image`, a list of 3D volumes, by a tensor `(C, x, y, z)` on the network's grid."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data = DataSettings.model_validate(data)

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Also add `source` and `grid`, for the way back."""
        source = item["image"][0]
        if source.frames > 1:
            raise ImageError("The preprocessing takes one frame at a time. Give volume.at(frame).")
        grid = NetworkGrid.of(source, self.data.spacing_mm or ())
        return {
            **item,
            "image": grid.image(item["image"], self.data),
            "source": source,
            "grid": grid,
        }


class ToMaskd(Transform):
    """Replaces `pred`, probabilities `(K, x, y, z)`, by a mask volume on the scan's own grid."""

    def __init__(self, largest_component: Any = False) -> None:
        self.largest_component = TypeAdapter(bool).validate_python(largest_component or False)

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Resample the probabilities, and only then choose each voxel's class."""
        mask = item["grid"].mask(item["pred"])
        mask = largest_component(mask) if self.largest_component else mask
        return {**item, "pred": replace(item["source"], array=mask)}
