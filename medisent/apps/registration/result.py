"""Two scans and the field that aligns them."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medisent import limits
from medisent.apps.registration.inverse import inverted
from medisent.errors import ImageError, MedisentWarning, OutputError
from medisent.inference.transforms import Scan, load_label, load_scan
from medisent.io.atomic import refuse_existing
from medisent.io.geometry import is_sheared
from medisent.io.nifti import write_displacement
from medisent.io.resample import resample
from medisent.io.volume import PathLike, Volume
from medisent.metrics.deformation import jacobian_determinant


def load_pair(moving: Scan, fixed: Scan) -> tuple[Volume, Volume]:
    """Return both as 3D volumes, and refuse a cine or one that is too large."""
    volumes = {"moving": load_scan(moving), "fixed": load_scan(fixed)}
    for name, volume in volumes.items():
        if volume.frames > 1:
            raise ImageError(
                f"The {name} scan has {volume.frames} frames. Give one: volume.at(frame) in "
                "Python, or the `frame` column of a manifest."
            )
        if volume.array.size > limits.MAX_REGISTERED_VOXELS:
            raise ImageError(
                f"The {name} scan has {volume.array.size:,} voxels, over the limit of "
                f"{limits.MAX_REGISTERED_VOXELS:,} for registration. Crop it."
            )
    return volumes["moving"].at(0), volumes["fixed"].at(0)


@dataclass(frozen=True, eq=False)
class Registration:
    """The result of `register`.

    Attributes:
        warped: The moving scan on the fixed one's grid, in its own units; 0 where it has no voxel.
        displacement_mm: `(x, y, z, 3)` on the fixed grid, in RAS. The fixed point p matches the
            moving point p + u.
        moving: As it was read.
        fixed: As it was read.
    """

    warped: Volume
    displacement_mm: np.ndarray = field(repr=False)
    moving: Volume = field(repr=False)
    fixed: Volume = field(repr=False)

    @classmethod
    def of(cls, moving: Volume, fixed: Volume, displacement_mm: np.ndarray) -> "Registration":
        """Warp the moving scan by a field."""
        array = resample(moving, fixed.array.shape, fixed.affine, displacement_mm)
        warped = replace(fixed, array=array, classes={}, flags=(), synthetic=moving.synthetic)
        return cls(warped, displacement_mm, moving, fixed)

    @cached_property
    def inverse_mm(self) -> np.ndarray:
        """`(x, y, z, 3)` on the moving grid: the moving point q matches the fixed point q + v."""
        return inverted(self.displacement_mm, self.fixed, self.moving)

    @cached_property
    def jacobian(self) -> np.ndarray:
        """Each fixed voxel's ratio of volumes: the moving scan's to the fixed one's."""
        return jacobian_determinant(self.displacement_mm, self.fixed.affine)

    @property
    def folded_share(self) -> float:
        """The share of the voxels at which the field folds."""
        return float((self.jacobian <= 0).mean())

    def warp_label(self, label: Scan, *, displaced: bool = True) -> Volume:
        """Take a label of the moving scan onto the fixed one's grid, by the nearest voxel.

        Args:
            label: A path or a volume.
            displaced: If false, it goes where the headers put it, as before registration.
        """
        fixed, label = self.fixed, load_label(label, self.moving)
        shift = self.displacement_mm if displaced else None
        array = resample(label.at(0), fixed.array.shape, fixed.affine, shift, nearest=True)
        return replace(fixed, array=array, classes=dict(label.classes), synthetic=label.synthetic)

    def save_displacement(
        self, path: PathLike, *, inverse: bool = False, overwrite: bool = False
    ) -> Path:
        """Write the field or its inverse, as NIfTI for SimpleITK's `DisplacementFieldTransform`."""
        grid = self.moving if inverse else self.fixed
        if not (path := Path(path)).name.lower().endswith((".nii", ".nii.gz")):
            raise OutputError(
                f"{path}: fields are saved as NIfTI. End the name in .nii.gz or .nii."
            )
        refuse_existing(path, overwrite=overwrite)
        if is_sheared(grid.affine) or grid.array.shape[2] == 1:
            message = f"{path}: ITK cannot use a field on a sheared grid, or on a single slice."
            warnings.warn(message, MedisentWarning, stacklevel=2)
        write_displacement(path, self.inverse_mm if inverse else self.displacement_mm, grid.affine)
        return path
