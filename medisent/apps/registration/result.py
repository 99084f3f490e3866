"""Two scans and the field that aligns them."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.linalg import polar
from scipy.spatial.transform import Rotation

from medisent import limits
from medisent.apps.registration.background import background_of
from medisent.apps.registration.inverse import inverted
from medisent.apps.registration.solver import Solution
from medisent.data.manifests.classes import label_values
from medisent.errors import ImageError, MedisentWarning, OutputError
from medisent.inference.transforms import Scan, load_label, load_scan
from medisent.io.atomic import refuse_existing, write_text
from medisent.io.geometry import LPS_TO_RAS, is_sheared
from medisent.io.nifti import write_displacement
from medisent.io.resample import resample
from medisent.io.volume import PathLike, Volume
from medisent.metrics.deformation import jacobian_determinant

FOLDED = (
    "The deformation folds at {:.3%} of the voxels, which no tissue does. Do not trust the result "
    "near the folds, or use a rigid or affine transform."
)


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


class VolumeChange(NamedTuple):
    """The volume of one class of a label, before and after a registration.

    Attributes:
        moving_ml: In the moving scan.
        warped_ml: In the warped label, which lacks whatever lies outside the fixed scan.
        ratio: The factor by which the transform alone changes the volume, from its Jacobian. It is
            None if all of the class lies outside the fixed scan.
    """

    moving_ml: float
    warped_ml: float
    ratio: float | None

    @property
    def in_words(self) -> str:
        """The transform's change, such as `+2.5%`."""
        return "out of view" if self.ratio is None else f"{self.ratio - 1:+z.1%}"


@dataclass(frozen=True, eq=False)
class Registration:
    """The result of `register`.

    Attributes:
        warped: The moving scan on the fixed one's grid, in its own units. Where the moving scan
            has no voxel, it has that scan's background value, such as air for a CT.
        displacement_mm: `(x, y, z, 3)` on the fixed grid, in RAS. The fixed point p matches the
            moving point p + u. It holds all stages, `matrix` too.
        moving: As it was read.
        fixed: As it was read.
        matrix: 4 x 4 in RAS, from fixed points to moving points: the rigid and affine stages.
        stages: For each stage that was asked for, whether it was kept.
        distinctness: How far the match stands out from wrong alignments nearby, as a z-score.
        flags: Why the result may be wrong, in plain words. A good result has none.
    """

    warped: Volume
    displacement_mm: np.ndarray = field(repr=False)
    moving: Volume = field(repr=False)
    fixed: Volume = field(repr=False)
    matrix: np.ndarray = field(repr=False)
    stages: dict[str, bool]
    distinctness: float
    flags: tuple[str, ...]

    @classmethod
    def of(cls, moving: Volume, fixed: Volume, solution: Solution) -> "Registration":
        """Warp the moving scan by a solution's field."""
        grid, outside = (fixed.array.shape, fixed.affine), background_of(moving.array)
        array = resample(moving, *grid, solution.displacement_mm, outside=outside)
        warped = replace(fixed, array=array, classes={}, flags=(), synthetic=moving.synthetic)
        result = cls(warped, moving=moving, fixed=fixed, **solution._asdict())
        if solution.stages.get("deformable") and result.folded_share:
            return replace(result, flags=(*result.flags, FOLDED.format(result.folded_share)))
        return result

    @property
    def turn_degrees(self) -> list[float]:
        """The rotation in `matrix`, as a rotation vector in RAS whose length is the angle."""
        return Rotation.from_matrix(polar(self.matrix[:3, :3])[0]).as_rotvec(degrees=True).tolist()

    @property
    def shift_mm(self) -> list[float]:
        """How far `matrix` moves the middle of the fixed scan, in RAS."""
        middle = self.fixed.affine @ [*((np.array(self.fixed.array.shape) - 1) / 2), 1]
        return (self.matrix @ middle - middle)[:3].tolist()

    @cached_property
    def inverse_mm(self) -> np.ndarray:
        """`(x, y, z, 3)` on the moving grid: the moving point q matches the fixed point q + v."""
        return inverted(self.displacement_mm, self.fixed, self.moving)

    @cached_property
    def jacobian(self) -> np.ndarray:
        """The Jacobian determinant: each fixed voxel's volume in the moving scan, as a ratio."""
        return jacobian_determinant(self.displacement_mm, self.fixed.affine)

    @property
    def folded_share(self) -> float:
        """The share of the voxels at which the field folds."""
        return float((self.jacobian <= 0).mean())

    def warp_label(self, label: Scan, *, displaced: bool = True) -> Volume:
        """Warp a label of the moving scan onto the fixed scan's grid, by nearest neighbour.

        Args:
            label: A path or a volume.
            displaced: If false, it goes where the headers put it, as before registration.
        """
        fixed, label = self.fixed, load_label(label, self.moving)
        shift = self.displacement_mm if displaced else None
        array = resample(label.at(0), fixed.array.shape, fixed.affine, shift, nearest=True)
        return replace(fixed, array=array, classes=dict(label.classes), synthetic=label.synthetic)

    def volume_changes(self, label: Scan) -> dict[str, VolumeChange]:
        """Return the change of volume of each class in a label of the moving scan."""
        label = load_label(label, self.moving).at(0)
        warped, changes = self.warp_label(label), {}
        names = {value: name for name, value in label.classes.items()}
        moving_ml, warped_ml = (abs(np.linalg.det(v.affine)) / 1000 for v in (label, warped))
        for value in label_values(label.array):
            ratios = self.jacobian[warped.array == value]
            changes[names.get(value, str(value))] = VolumeChange(
                float((label.array == value).sum() * moving_ml),
                float(ratios.size * warped_ml),
                float(1 / np.abs(ratios).mean()) if ratios.any() else None,
            )
        return changes

    def save_transform(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write `matrix` as an ITK transform file, which SimpleITK, ANTs and 3D Slicer read."""
        if (path := Path(path)).suffix not in (".tfm", ".txt"):
            raise OutputError(
                f"{path}: a transform cannot be saved with this extension. End the name in .tfm "
                "or .txt."
            )
        refuse_existing(path, overwrite=overwrite)
        in_lps = LPS_TO_RAS @ self.matrix @ LPS_TO_RAS
        parameters = " ".join(map(repr, np.r_[in_lps[:3, :3].ravel(), in_lps[:3, 3]].tolist()))
        write_text(
            path,
            "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
            f"Parameters: {parameters}\nFixedParameters: 0 0 0\n",
        )
        return path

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
