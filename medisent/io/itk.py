"""SimpleITK's images, and NRRD and MetaImage files through them."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from medisent import limits
from medisent.errors import ImageError
from medisent.io.geometry import LPS_TO_RAS

READERS = {"nrrd": ("NrrdImageIO", ".nrrd", ".nhdr"), "mha": ("MetaImageIO", ".mha", ".mhd")}
MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "microns": 0.001}


def read_itk(path: Path, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels `(x, y, z[, t])` and the voxel-to-RAS affine of an NRRD or MHA file."""
    io, *suffixes = READERS[kind]
    reader = sitk.ImageFileReader()
    reader.SetImageIO(io)
    try:
        with _under_suffix(path, suffixes) as name:
            reader.SetFileName(str(name))
            reader.ReadImageInformation()
            limits.check_voxels((*reader.GetSize(), reader.GetNumberOfComponents()), path)
            image = reader.Execute()
    except RuntimeError as error:
        raise ImageError(
            f"{path}: the file is truncated or damaged, or its separate data file is missing. "
            "Copy or export it again."
        ) from error

    with path.open("rb") as stream:
        header = stream.read(1 << 16).split(b"\n\n")[0].decode("latin-1")
    array, affine = from_image(image, path, coloured="-color" in header)
    if not re.search(
        r"^(space directions|spacings|ElementSpacing|ElementSize)\b", header, re.MULTILINE
    ):
        raise ImageError(
            f"{path}: the header gives no voxel spacing. Convert the scan again from its source."
        )
    if unit := re.search(r'^space units: *"(\w+)"', header, re.MULTILINE):  # ITK ignores it
        affine[:3] *= MM_PER_UNIT.get(unit[1], 1.0)
    return array, affine


def from_image(
    image: sitk.Image, source: object, *, coloured: bool | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels `(x, y, z[, t])` and the voxel-to-RAS affine of an image.

    Components are frames, as in a 3D Slicer sequence, only if a file says that they are no colours.
    """
    axes, spatial = image.GetDimension(), min(image.GetDimension(), 3)
    array = sitk.GetArrayFromImage(image)
    coloured = array.ndim > axes if coloured is None else coloured
    array = array.transpose(*reversed(range(axes)), *range(axes, array.ndim))
    array = np.expand_dims(array, 2) if axes == 2 else array
    if axes < 2 or array.ndim > 4 or array.dtype.kind == "c" or coloured:
        raise ImageError(
            f"{source}: holds colour, complex or vector voxels. "
            "Export a grey-scale (magnitude) image with three or four axes."
        )
    affine = np.eye(4)
    steps = np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing()
    affine[:spatial, :spatial] = steps[:spatial, :spatial]
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    return array, LPS_TO_RAS @ affine


def to_image(array: np.ndarray, affine: np.ndarray) -> sitk.Image:
    """Return the image of voxels `(x, y, z[, t])` and their voxel-to-RAS affine."""
    array = array.astype(np.float32) if array.dtype == np.float16 else array
    image, axes = sitk.GetImageFromArray(array.T, isVector=False), array.ndim
    placed, steps = LPS_TO_RAS @ affine, np.eye(axes)
    steps[:3, :3] = placed[:3, :3]
    spacing = np.linalg.norm(steps, axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((steps / spacing).ravel().tolist())
    image.SetOrigin([*placed[:3, 3].tolist(), 0.0][:axes])
    return image


@contextmanager
def _under_suffix(path: Path, suffixes: list[str]) -> Iterator[Path]:
    """ITK insists on the usual suffix, so a file with any other is read through a link."""
    if path.suffix in suffixes:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"image{suffixes[0]}")
        link.symlink_to(path.resolve())
        yield link
