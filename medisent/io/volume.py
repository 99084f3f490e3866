"""A voxel array together with its geometry."""

import copy
import hashlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np

from medisent.errors import ImageError, OutputError
from medisent.io.atomic import refuse_existing
from medisent.io.geometry import is_usable, spacing_of
from medisent.io.nifti import write_nifti

PathLike = str | os.PathLike[str]
#: The `header` of a volume that was read from a picture, which has no place in the patient.
PICTURE = "picture"


class Doubt(NamedTuple):
    """A model's expected Dice, volume errors and uncertain slices for one frame of its mask.

    Attributes:
        dice: The expected Dice of each class.
        volume_factors: Nine times in ten, a class's labelled volume is within this factor.
        slices: Those to look at, counted from 1 along the slice axis.
    """

    dice: dict[str, float]
    volume_factors: dict[str, float]
    slices: list[int]


class Traced(NamedTuple):
    """The `MetaTensor` state that `Compose.inverse` needs, valid only on the original grid."""

    shape: tuple[int, ...]
    affine: np.ndarray
    meta: dict[str, Any]
    operations: list[Any]


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan or a mask: a voxel array with its geometry.

    Attributes:
        array: The voxels, `(x, y, z)` or `(x, y, z, t)`.
        affine: 4 x 4, from voxel indices to RAS coordinates in mm.
        classes: For a mask, each class's name and value.
        flags: For a predicted mask, what to check, in plain words.
        checks: The numbers behind some flags: `expected_dice`, `style_distance`, `restyled_dice`
            and `removed_ml`. `uncalibrated` is 1 if the expected Dice has no calibration.
        doubts: For a mask fresh from a model, one for each frame. `save` does not keep them.
        predicted: Internal: a hash of each frame as the model made it, which tells a later edit.
        frame: The frame of a 4D scan, from 0, that this 3D volume belongs to, if that is known.
        frame_ms: The time from one frame to the next, if that is known.
        modality: What the manifest or the user calls the scan, such as `ct` or `flair`.
        synthetic: Whether a network drew it, or the scan that it comes from. `save` marks it so.
        header: Internal: what writers need from the source (a NIfTI header or a DICOM scan).
        traced: Internal: the `MetaTensor` that it came from, with no voxels.
    """

    array: np.ndarray = field(repr=False)
    affine: np.ndarray
    classes: dict[str, int] = field(default_factory=dict, kw_only=True)
    flags: tuple[str, ...] = field(default=(), kw_only=True)
    checks: dict[str, float] = field(default_factory=dict, kw_only=True)
    doubts: tuple[Doubt, ...] = field(default=(), kw_only=True, repr=False)
    predicted: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    frame: int | None = field(default=None, kw_only=True)
    frame_ms: float | None = field(default=None, kw_only=True)
    modality: str = field(default="", kw_only=True)
    synthetic: bool = field(default=False, kw_only=True)
    header: Any = field(default=None, kw_only=True, repr=False)
    traced: "Traced | None" = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        array, affine = np.asarray(self.array), np.asarray(self.affine, dtype=float)
        if array.ndim not in (3, 4) or not array.size or array.dtype.kind not in "buif":
            raise ImageError(
                f"A volume needs real numbers of shape (x, y, z) or (x, y, z, t), not "
                f"{array.dtype} of shape {array.shape}. Give a single slice as (x, y, 1)."
            )
        if not is_usable(affine):
            raise ImageError(
                "A volume needs a finite, invertible 4 x 4 affine, from voxels to RAS in mm."
            )
        object.__setattr__(self, "array", array.view(np.uint8) if array.dtype == bool else array)
        object.__setattr__(self, "affine", affine)

    @classmethod
    def from_sitk(cls, image: Any) -> "Volume":
        """Return a copy of a SimpleITK image of two to four axes."""
        from medisent.io.itk import from_image

        array, affine = from_image(image, "The SimpleITK image")
        return cls(array[..., 0] if array.shape[3:] == (1,) else array, affine)

    def to_sitk(self) -> Any:
        """Return a copy as a SimpleITK image of three axes, or four with time as the last."""
        from medisent.io.itk import to_image

        return to_image(self.array, self.affine)

    def to_nibabel(self) -> Any:
        """Return a copy as a NIfTI image."""
        return nib.Nifti1Image(self.array.copy(), self.affine, dtype=self.array.dtype)

    def to_meta_tensor(self) -> Any:
        """Return a copy as a `MetaTensor` `(C, x, y, z)`, in which any frames are the channels.

        The result of a `MetaTensor` has its applied operations, so `Compose.inverse` undoes them.
        For a mask they interpolate by nearest neighbour.
        """
        from monai.data import MetaTensor
        from monai.transforms.utils import convert_applied_interp_mode

        traced = copy.deepcopy(self.traced)
        if traced and traced.shape == self.array.shape[:3] and (traced.affine == self.affine).all():
            operations = traced.operations
            if self.classes:
                operations = convert_applied_interp_mode(operations, "nearest")
            return MetaTensor(self._channels_first(), None, traced.meta, operations)
        meta = {"original_affine": self.affine.copy(), "original_channel_dim": 0}
        return MetaTensor(self._channels_first(), self.affine.copy(), meta)

    def to_torchio(self) -> Any:
        """Return a copy as a TorchIO `ScalarImage`, or for a mask with `classes` a `LabelMap`."""
        import torchio

        kind = torchio.LabelMap if self.classes else torchio.ScalarImage
        return kind(tensor=self._channels_first(), affine=self.affine.copy())

    def _channels_first(self) -> np.ndarray:
        array = np.moveaxis(self.array.reshape(*self.array.shape[:3], -1), 3, 0)
        is_wide_unsigned = (
            array.dtype.kind == "u" and array.itemsize > 1
        )  # torch does little with it
        return array.astype(np.int64 if is_wide_unsigned else array.dtype.newbyteorder("="))

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        """The length of a step along each spatial axis."""
        x, y, z = spacing_of(self.affine).tolist()
        return x, y, z

    @property
    def frames(self) -> int:
        """The length of the time axis; 1 if there is none."""
        return self.array.shape[3] if self.array.ndim == 4 else 1

    def at(self, frame: int) -> "Volume":
        """Return one frame, counted from 0, as a 3D volume."""
        if not 0 <= frame < self.frames:
            raise ImageError(
                f"There is no frame {frame}: the scan has {self.frames}, counted from 0."
            )
        if self.array.ndim == 3:
            return self
        doubts = self.doubts[frame : frame + 1]
        return replace(self, array=self.array[..., frame], frame=frame, doubts=doubts)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write a `.nii` or `.nii.gz` file, with the header of the source if that was NIfTI."""
        return save_volume(self, Path(path), overwrite=overwrite)


def save_volume(volume: Volume, path: Path, *, overwrite: bool, **note: Any) -> Path:
    """Write a volume as NIfTI, with its classes, flags and `note` in the header."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        raise OutputError(f"{path}: volumes are saved as NIfTI. End the name in .nii.gz or .nii.")
    refuse_existing(path, overwrite=overwrite)
    array = volume.array.astype(np.float32) if volume.array.dtype == np.float16 else volume.array
    extras = {"classes": volume.classes, "flags": volume.flags, "checks": volume.checks}
    extras["predicted"] = volume.predicted
    write_nifti(
        path,
        array,
        volume.affine,
        like=volume.header if hasattr(volume.header, "get_sform") else None,
        note={key: value for key, value in extras.items() if value} | note,
        synthetic=volume.synthetic,
        frame_ms=volume.frame_ms,
    )
    return path


def synthetic_like(scan: Volume, array: np.ndarray) -> Volume:
    """Return an image that a network drew, on a scan's grid."""
    array = array.reshape(scan.array.shape).astype(np.float32, copy=False)
    return replace(scan, array=array, classes={}, flags=(), synthetic=True)


def voxel_digest(volume: Volume) -> str:
    """Return a hash of the voxel values, independent of their data type and file format."""
    digest = hashlib.sha256(repr(volume.array.shape).encode())
    for plane in volume.array.T:
        digest.update(np.ascontiguousarray(plane, dtype=np.float32).data)
    return digest.hexdigest()


def frame_digests(mask: Volume) -> list[str]:
    """Return a hash of each frame of a mask, whatever type its file gave the values."""
    kind = np.min_scalar_type(max(mask.classes.values(), default=0))
    frames = (mask.at(frame).array.astype(kind, copy=False) for frame in range(mask.frames))
    return [hashlib.sha1(frame.tobytes("F")).hexdigest()[:16] for frame in frames]


def voxel_ml(volume: Volume) -> float:
    """Return the volume of one voxel, on a sheared grid too."""
    return abs(float(np.linalg.det(volume.affine[:3, :3]))) / 1000
