"""Telling a file's format from its content, since suffixes are often wrong or missing."""

import gzip
import os
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Literal

from medisent import limits
from medisent.errors import ImageError
from medisent.io import archives

#: `pair` is the header of an Analyze or NIfTI pair. `seg` and `rtstruct` are DICOM's labels.
Format = Literal["nifti", "pair", "nrrd", "mha", "picture", "dicom", "seg", "rtstruct"]

GZIP_MAGIC = b"\x1f\x8b"
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PICTURE_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", *TIFF_MAGIC)
#: The SOP classes of segmentations and of structure sets, which stand near the start of a file.
DICOM_LABELS: dict[Format, bytes] = {"seg": rb"66\.[47]", "rtstruct": rb"481\.3"}
VOLUME_SUFFIX = re.compile(r"\.(nii\.gz|nii|nrrd|nhdr|mha|mhd|hdr|hdr\.gz)$", re.IGNORECASE)
PICTURE_SUFFIX = re.compile(r"\.(png|jpe?g|tiff?|bmp|gif)$", re.IGNORECASE)
DICOM_SUFFIX = re.compile(r"\.(dcm|dicom|ima)$", re.IGNORECASE)
PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)
ZIP_SUFFIX = re.compile(r"\.zip$", re.IGNORECASE)
READABLE = "NIfTI, Analyze, NRRD, MHA, DICOM, PNG, JPEG or TIFF"


def sniff(path: Path) -> Format | None:
    """Return the format of a file, or None if it is no image that medisent reads."""
    try:
        with archives.open_file(path) as stream:
            head = stream.read(1024)
            if head.startswith(GZIP_MAGIC) and head[128:132] != b"DICM":
                stream.seek(0)
                return _nifti_kind(gzip.GzipFile(fileobj=stream).read(348))
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile):
        return None
    except OSError as error:
        remedy = "Ask for the right to read it" if error.errno == 13 else "Copy it again"
        raise ImageError(f"{path}: cannot open it ({error.strerror}). {remedy}.") from error
    if head[128:132] == b"DICM" or _is_bare_dicom(head):
        return _dicom_kind(head)
    if head.startswith(PICTURE_MAGIC) or (head[:2] == b"BM" and head[6:10] == bytes(4)):
        return "picture"
    if head.startswith(b"NRRD000"):
        return "nrrd"
    return "mha" if re.search(rb"^NDims\s*=", head, re.MULTILINE) else _nifti_kind(head)


def _dicom_kind(head: bytes) -> Format:
    if sop_class := re.search(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(\d+(\.\d+)*)", head):
        for kind, pattern in DICOM_LABELS.items():
            if re.fullmatch(pattern, sop_class[1]):
                return kind
    return "dicom"


def _nifti_kind(head: bytes) -> Format | None:
    if head[344:347] == b"n+1" or head[4:7] == b"n+2":
        return "nifti"
    is_analyze = len(head) >= 348 and head[:4] in (struct.pack("<i", 348), struct.pack(">i", 348))
    return "pair" if is_analyze or head[4:7] == b"ni2" else None


def _is_bare_dicom(head: bytes) -> bool:
    """Return whether a file is DICOM without a preamble.

    Old exports have no preamble, and start straight away with an element of group 2 or 8.
    """
    if len(head) < 8:
        return False
    group, element, length = struct.unpack("<HHI", head[:8])
    explicit = head[4:6] in (b"UL", b"CS", b"OB", b"UI", b"DA", b"SH")
    return group in (2, 8) and element <= 0x20 and (explicit or length <= 256)


def stem(path: Path) -> str:
    """Return the name of a file without its image suffix, or the name of a folder.

    Example:
        >>> stem(Path("scan v1.2.NII.GZ"))
        'scan v1.2'
    """
    name = as_meant(Path(os.path.abspath(path))).name
    for suffix in (VOLUME_SUFFIX, DICOM_SUFFIX, PICTURE_SUFFIX, PAIR_SUFFIX, ZIP_SUFFIX):
        name = suffix.sub("", name)
    return name or "scan"


def as_meant(path: Path) -> Path:
    """Return the folder of a `DICOMDIR`, which is only an index, and any other path as it is."""
    return path.parent if path.name.upper() == "DICOMDIR" and path.is_file() else path


def other_half(path: Path, suffix: str) -> Path | None:
    """Return the `hdr` or the `img` file of a header-and-image pair, given one of the two."""
    base = PAIR_SUFFIX.sub("", path.name)
    endings = (suffix, suffix.upper(), f"{suffix}.gz")
    return next(filter(archives.exists, (path.with_name(f"{base}.{end}") for end in endings)), None)


def list_files(folder: Path) -> list[Path]:
    """Return every file in and below a folder, in order, without hidden files and folders.

    The folder may be a zip. Zips below it are listed as files.
    """
    if not folder.is_dir():
        return archives.files_below(folder)

    def refuse(error: OSError) -> None:
        raise ImageError(
            f"{error.filename}: cannot list this folder ({error.strerror}). Check its permissions."
        )

    files: list[Path] = []
    visited: set[str] = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # links may run in circles
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(n for n in folders if not n.startswith((".", "__MACOSX")))
        files += (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        if len(files) > limits.MAX_FILES:
            raise ImageError(
                f"{folder}: too many files, over the limit of {limits.MAX_FILES:,}. "
                "Give its sub-folders one at a time."
            )
    return [file for file in files if file.is_file() or not file.exists()]
