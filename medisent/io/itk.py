"""SimpleITK's images, and NRRD and MetaImage files through them."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from medisent import limits
from medisent.errors import ImageError
from medisent.io import archives
from medisent.io.geometry import LPS_TO_RAS, is_usable

READERS = {"nrrd": ("NrrdImageIO", ".nrrd", ".nhdr"), "mha": ("MetaImageIO", ".mha", ".mhd")}
MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "microns": 0.001}


class ItkFile(NamedTuple):
    """A file's voxels `(x, y, z[, t])`, and its voxel-to-RAS affine.

    Attributes:
        has_channels: Whether the fourth axis holds the components of a vector, and not frames.
    """

    array: np.ndarray
    affine: np.ndarray
    has_channels: bool


def read_itk(path: Path, kind: str) -> ItkFile:
    """Read an NRRD or MHA file."""
    with _reading(path, kind) as reader:
        limits.check_voxels((*reader.GetSize(), reader.GetNumberOfComponents()), path)
        image = reader.Execute()
    with archives.open_file(path) as stream:
        header = stream.read(1 << 16).split(b"\n\n")[0].decode("latin-1")
    kinds = "".join(re.findall(r"^kinds:.*", header, re.MULTILINE))
    array, affine = from_image(image, path, coloured="-color" in kinds)
    if not re.search(
        r"^(space directions|spacings|ElementSpacing|ElementSize)\b", header, re.MULTILINE
    ):
        raise ImageError(
            f"{path}: the header gives no voxel spacing. Convert the scan again from its source."
        )
    if unit := re.search(r'^space units: *"(\w+)"', header, re.MULTILINE):  # ITK ignores it
        affine[:3] *= MM_PER_UNIT.get(unit[1], 1.0)
    if not is_usable(affine):
        raise ImageError(f"{path}: the header gives no usable geometry. Export it again.")
    is_vector = image.GetNumberOfComponentsPerPixel() > 1 and (kind == "mha" or "vector" in kinds)
    return ItkFile(array[..., 0] if array.shape[3:] == (1,) else array, affine, is_vector)


def nrrd_fields(path: Path) -> dict[str, str]:
    """Return the key-value pairs of an NRRD file's header."""
    with _reading(path, "nrrd") as reader:
        return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[sitk.ImageFileReader]:
    io, *suffixes = READERS[kind]
    reader = sitk.ImageFileReader()
    reader.SetImageIO(io)
    try:
        with _under_suffix(path, suffixes) as name:
            reader.SetFileName(str(name))
            reader.ReadImageInformation()
            yield reader
    except RuntimeError as error:
        raise ImageError(
            f"{path}: the file is truncated or damaged, or its separate data file is missing. "
            "Copy or export it again."
        ) from error


def from_image(
    image: sitk.Image, source: object, *, coloured: bool | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels `(x, y, z[, t])` and the voxel-to-RAS affine of an image.

    Components become the fourth axis only if a file says that they are no colours.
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
    """Yield the file's path, or the path of a temporary copy.

    ITK insists on a file on disk with the usual suffix, so any other file gets a copy.
    """
    content = archives.seekable(path)
    if isinstance(content, Path) and path.suffix in suffixes:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        stand_in = Path(folder, f"image{suffixes[0]}")
        if isinstance(content, Path):
            shutil.copyfile(path, stand_in)
        elif path.suffix.lower() == suffixes[1]:
            raise ImageError(f"{path}: its voxels are in a file of their own. Unpack the zip.")
        else:
            stand_in.write_bytes(content.getbuffer())
        yield stand_in
