"""NIfTI files: nibabel parses the header, and the geometry is worked out here."""

import gzip
import io
import json
import math
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import nibabel as nib
import numpy as np
from nibabel.nifti1 import Nifti1Extension, Nifti1Header
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from medisent import limits
from medisent.errors import ImageError, MedisentWarning
from medisent.io.archives import open_file
from medisent.io.atomic import write_bytes
from medisent.io.formats import GZIP_MAGIC
from medisent.io.geometry import LPS_TO_RAS, is_sheared, is_usable, spacing_of

MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres and microns; anything else counts as mm
MS_PER_UNIT = {8: 1000.0, 16: 1.0, 24: 0.001}
GZIP_BITS = 31
MAX_EXTENSION_BYTES = 1 << 24
NOTE_PREFIX = b'{"medisent":'
SYNTHETIC = b"SYNTHETIC: made by medisent, not an acquired scan"
DAMAGE = (
    EOFError, OSError, zlib.error, zipfile.BadZipFile, HeaderDataError, WrapStructError,
    OverflowError,
)  # fmt: skip
#: All that a mask takes from its source's header. The free-text fields may name a patient.
GEOMETRY_FIELDS = (
    "pixdim", "xyzt_units", "dim_info", "toffset", "qform_code", "sform_code",
    "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z",
    "srow_x", "srow_y", "srow_z",
)  # fmt: skip


class Nifti(NamedTuple):
    """A NIfTI file's voxels in file order, its voxel-to-RAS affine in mm, and its header."""

    array: np.ndarray
    affine: np.ndarray
    header: Nifti1Header

    @property
    def frame_ms(self) -> float | None:
        """The time between frames. Exactly 1 is many programs' placeholder, and is not used."""
        step, unit = float(self.header["pixdim"][4]), int(self.header["xyzt_units"]) & 56
        is_known = self.array.ndim == 4 and unit in MS_PER_UNIT and step > 0 and step != 1
        return step * MS_PER_UNIT[unit] if is_known else None

    @property
    def has_channels(self) -> bool:
        """Whether the fourth axis holds the components of a vector, as ITK writes them."""
        return self.array.ndim == 4 and self.header.get_intent()[0] == "vector"


def read_nifti(path: Path, voxels: Path | None = None) -> Nifti:
    """Read a NIfTI-1 or NIfTI-2 file, gzipped or not; or a header whose `voxels` lie apart."""
    try:
        with _open(path) as stream:
            header = _read_header(stream)
            shape = _shape(header, path)
            affine = header_affine(header, path)
        with _open(voxels or path) as stream:
            stream.seek(max(header.get_data_offset(), 0 if voxels else header.single_vox_offset))
            array = _read_voxels(stream, header, shape, path)
    except ImageError:
        raise
    except (*DAMAGE, KeyError, ValueError) as error:
        raise ImageError(
            f"{path}: the file is truncated or damaged. Copy or export it again."
        ) from error
    if not (header["sform_code"] or header["qform_code"]):
        warnings.warn(
            f"{path}: neither the qform nor the sform is set, so left and right are unknown. "
            "Convert the scan again from its source if the side matters.",
            MedisentWarning,
            stacklevel=2,
        )
    return Nifti(array, affine, header)


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with open_file(path) as stream:
        zipped = stream.read(2) == GZIP_MAGIC
        stream.seek(0)
        yield cast("IO[bytes]", gzip.GzipFile(fileobj=stream)) if zipped else stream


def _read_header(stream: IO[bytes]) -> Nifti1Header:
    kind = nib.Nifti2Header if stream.read(8)[4:7] in (b"n+2", b"ni2") else Nifti1Header
    stream.seek(0)
    # Unchecked, because nibabel's repairs include making up a voxel size of 1 mm.
    header = kind(stream.read(kind.sizeof_hdr), check=False)
    if not header["magic"].item().startswith(b"n"):  # Analyze 7.5 uses these bytes otherwise
        for field in (*GEOMETRY_FIELDS[1:], "intent_code"):
            header[field] = 0
    return header


def _shape(header: Nifti1Header, path: Path) -> tuple[int, ...]:
    shape = (*header.get_data_shape(), 1, 1, 1)[: max(4, header["dim"][0])]
    limits.check_voxels(shape, path)
    extra = [int(n) for n in shape[3:] if n > 1]
    if len(extra) > 1 or header.get_data_dtype().kind not in "uif":
        raise ImageError(
            f"{path}: holds colour, complex or vector voxels. "
            "Export a grey-scale (magnitude) image with three or four axes."
        )
    return (*map(int, shape[:3]), *extra)


def _read_voxels(
    stream: IO[bytes], header: Nifti1Header, shape: tuple[int, ...], path: Path
) -> np.ndarray:
    dtype = header.get_data_dtype()
    size = math.prod(shape) * dtype.itemsize
    data = bytearray()  # grows with what is really there, whatever the header claims
    while len(data) < size:
        if not (chunk := stream.read(min(size - len(data), 1 << 24))):
            raise EOFError(path)
        data += chunk
    stream.read(1)  # reaching the end makes gzip verify its checksum
    array = np.frombuffer(data, dtype).reshape(shape, order="F")
    array = array.astype(dtype.newbyteorder("="), copy=False)
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        array = array.astype(np.result_type(array.dtype, np.float32)) * slope + intercept
    return array


def header_affine(header: Nifti1Header, source: object) -> np.ndarray:
    """Return the voxel-to-RAS affine of a NIfTI header, in mm."""
    header = header.copy()
    pixdim = np.abs(header["pixdim"][1:4]).astype(float)
    if header["dim"][0] < 3 and not pixdim[2] > 0:
        pixdim[2] = 1.0
    header["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *pixdim]
    sform = header.get_sform() if header["sform_code"] else None
    qform = header.get_qform() if header["qform_code"] else None
    sform, qform = (f if f is not None and is_usable(f) else None for f in (sform, qform))
    if sform is None:
        affine = np.diag([*pixdim, 1.0]) if qform is None else qform
    elif qform is not None and np.linalg.det(sform) * np.linalg.det(qform) < 0:
        raise ImageError(
            f"{source}: the qform and the sform mirror each other, so left and right are in "
            "doubt. Find out which is right, and copy it over the other or unset the other."
        )
    elif np.allclose(spacing_of(sform), 1, atol=1e-4) and (pixdim > 0).all():
        affine = sform @ np.diag([*pixdim, 1.0])  # as in ACDC: directions only, sizes in pixdim
    else:
        affine = sform
    if not is_usable(affine):
        raise ImageError(
            f"{source}: the header gives no voxel spacing (pixdim is {pixdim.tolist()}). "
            "Convert the scan again from its source."
        )
    return np.diag([*[MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)] * 3, 1.0]) @ affine


def read_extensions(path: Path) -> list[bytes]:
    """Return the content of each extension of a NIfTI header; none for any other file."""
    contents = []
    with suppress(*DAMAGE, ValueError), _open(path) as stream:
        header = _read_header(stream)
        if header["magic"].item().startswith(b"n") and stream.read(4).strip(b"\0"):
            is_pair = header["magic"].item().startswith(b"ni")
            room = MAX_EXTENSION_BYTES if is_pair else header.get_data_offset() - stream.tell()
            block = io.BytesIO(stream.read(min(max(room, 0), MAX_EXTENSION_BYTES)))
            while len(start := block.read(8)) == 8:  # each starts with its size and its code
                size, _ = struct.unpack(f"{header.endianness}2i", start)
                if size < 8:
                    break
                contents.append(block.read(size - 8))
    return contents


def read_note(path: Path) -> dict[str, Any]:
    """Return the note that `write_nifti` left in a file's header, if there is one."""
    for content in read_extensions(path)[:1]:
        if content.startswith(NOTE_PREFIX):
            with suppress(ValueError, TypeError):
                return dict(json.JSONDecoder().raw_decode(content.decode("latin-1"))[0]["medisent"])
    return {}


def write_nifti(
    path: Path,
    array: np.ndarray,
    affine: np.ndarray,
    *,
    like: Nifti1Header | None = None,
    note: dict[str, Any] | None = None,
    synthetic: bool = False,
    frame_ms: float | None = None,
) -> None:
    """Write a NIfTI file.

    Args:
        path: Ends in `.nii` or `.nii.gz`.
        array: `(x, y, z[, t])`.
        affine: Voxel to RAS, in mm.
        like: The source's header. Its forms, codes and units are kept exactly, so that any viewer
            lays the two files over each other, provided that it still stands for `affine`.
        note: Stored as JSON in a comment extension.
        synthetic: Whether to say so in the description, which viewers show.
        frame_ms: The time between frames, where `like` does not give the header.
    """
    kind = nib.Nifti2Image if isinstance(like, nib.Nifti2Header) else nib.Nifti1Image
    if like is not None and np.allclose(header_affine(like, path), affine):
        stored = like.get_data_shape()
        if np.squeeze(array).shape == tuple(n for n in stored if n > 1):
            array = array.reshape(stored)
        image = kind(array, None, dtype=array.dtype)
        for field in GEOMETRY_FIELDS:
            image.header[field] = like[field]
        further = image.header["pixdim"][4 : array.ndim + 1]  # axes that the source may lack
        further[further == 0] = 1
    else:
        image = _placed(kind, array, affine)
        if frame_ms and array.ndim == 4:
            image.header.set_xyzt_units("mm", "msec")
            image.header["pixdim"][4] = frame_ms
    if synthetic:
        image.header["descrip"] = SYNTHETIC
    if note:
        text = json.dumps({"medisent": note}, separators=(",", ":"))
        image.header.extensions.append(Nifti1Extension("comment", text.encode("ascii")))
    _write(path, image)


def write_displacement(path: Path, displacement_mm: np.ndarray, affine: np.ndarray) -> None:
    """Write an RAS field `(x, y, z, 3)` as ITK and ANTs store one: LPS vectors of doubles."""
    vectors = (displacement_mm * LPS_TO_RAS.diagonal()[:3])[:, :, :, None]
    image = _placed(nib.Nifti1Image, vectors, affine)
    image.header.set_intent("vector")
    _write(path, image)


def _placed(kind: Any, array: np.ndarray, affine: np.ndarray) -> Any:
    image = kind(array, affine, dtype=array.dtype)
    image.header.set_xyzt_units("mm")
    image.set_sform(affine, code="scanner")
    if not is_sheared(affine):  # a qform cannot be
        image.set_qform(affine, code="scanner")
    return image


def _write(path: Path, image: Any) -> None:
    stream = io.BytesIO()
    image.to_file_map(image.make_file_map({"image": stream}))
    content: bytes | memoryview = stream.getbuffer()
    if path.name.lower().endswith(".gz"):
        # Looking only for runs is several times faster, and scans have few other repeats.
        packer = zlib.compressobj(wbits=GZIP_BITS, strategy=zlib.Z_RLE)
        content = packer.compress(content) + packer.flush()
    write_bytes(path, content)
