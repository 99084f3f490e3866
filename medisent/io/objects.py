"""The images of MONAI, nibabel, SimpleITK and TorchIO, as volumes. None is imported before use."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from medisent.errors import ImageError
from medisent.io.geometry import LPS_TO_RAS
from medisent.io.nifti import header_affine
from medisent.io.volume import Traced, Volume


def as_volume(image: Any) -> Volume:
    """Convert an image of MONAI, nibabel, SimpleITK or TorchIO. Several channels become frames."""
    return as_frames(channels_of_object(image))


def channels_of_object(image: Any, *, vectors: bool = False) -> list[Volume]:
    """Return each channel of another library's image. nibabel's fourth axis is time.

    Only with `vectors` are the components of a SimpleITK image taken for channels.
    """
    packages = {kind.__module__.split(".")[0] for kind in type(image).__mro__}
    if "SimpleITK" in packages and vectors and (count := image.GetNumberOfComponentsPerPixel()) > 1:
        from SimpleITK import VectorIndexSelectionCast

        return [Volume.from_sitk(VectorIndexSelectionCast(image, n)) for n in range(count)]
    if "SimpleITK" in packages:
        return [Volume.from_sitk(image)]
    if "nibabel" in packages and hasattr(image, "dataobj"):
        return [_from_nibabel(image)]
    if "torchio" in packages and hasattr(image, "tensor"):
        if image.path is None and (image.affine == np.eye(4)).all():
            raise ImageError("The TorchIO image has no voxel size. Give it the scan's affine.")
        return [Volume(channel, image.affine) for channel in image.numpy()]
    if "monai" in packages and hasattr(image, "meta"):
        return _channels_of_tensor(image)
    raise ImageError(
        "A scan is a path, a Volume, or an image of MONAI, nibabel, SimpleITK or TorchIO. An array "
        "has no voxel size: wrap it as Volume(array, affine), where the affine may be "
        "numpy.diag([*spacing_mm, 1])."
    )


def _from_nibabel(image: Any) -> Volume:
    """Convert a nibabel image, reading a NIfTI header as a file's header is read."""
    array, header = np.atleast_3d(np.asarray(image.dataobj)), image.header
    array = array[..., 0] if array.shape[3:] == (1,) else array
    if image.affine is None:
        raise ImageError("The nibabel image has no voxel size. Give it the scan's affine.")
    if hasattr(header, "get_sform") and np.allclose(
        header.get_best_affine(), image.affine, atol=1e-3
    ):
        return Volume(array, header_affine(header, "The nibabel image"), header=header)
    return Volume(array, image.affine)


def _channels_of_tensor(image: Any) -> list[Volume]:
    """Return a `MetaTensor`'s channels: its first axis, unless `LoadImage` added none."""
    array, affine, meta = image.detach().cpu().numpy(), image.affine.cpu().numpy(), image.meta
    if affine.shape != (4, 4) or array.ndim not in (3, 4):
        raise ImageError(
            f"The tensor has the shape {array.shape}. Give one scan, as (x, y, z) or (C, x, y, z)."
        )
    if (affine == np.eye(4)).all() and "original_affine" not in meta:
        raise ImageError("The tensor has no voxel size. Give it the scan's affine.")
    if meta.get("space") == "LPS":
        affine = LPS_TO_RAS @ affine
    if array.ndim == 4 and array.shape[:3] == tuple(meta.get("spatial_shape", ())):
        array = np.moveaxis(array, 3, 0)
    traced = Traced(array.shape[-3:], affine, *copy.deepcopy((meta, image.applied_operations)))
    channels = array if array.ndim == 4 else [array]
    return [Volume(channel, affine, traced=traced) for channel in channels]


def as_frames(channels: list[Volume]) -> Volume:
    """Return channels as one volume, with them along its fourth axis if there are several."""
    if len(channels) == 1:
        return channels[0]
    array = np.stack([channel.array for channel in channels], -1)
    return Volume(array, channels[0].affine, traced=channels[0].traced)


def as_channels(volume: Volume, count: int) -> list[Volume]:
    """Split a fourth axis of length `count` into channels; or else return the volume alone."""
    if volume.frames != count:
        return [volume]
    return [replace(volume.at(index), frame=None, frame_ms=None) for index in range(count)]
