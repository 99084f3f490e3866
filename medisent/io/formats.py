"""Telling a file's format from its content, since suffixes are often wrong or missing."""

import gzip
import os
import re
import struct
import zlib
from pathlib import Path
from typing import Literal

from medisent import limits
from medisent.errors import ImageError

Format = Literal["nifti", "nrrd", "mha", "dicom"]

GZIP_MAGIC = b"\x1f\x8b"
VOLUME_SUFFIX = re.compile(r"\.(nii\.gz|nii|nrrd|nhdr|mha|mhd)$", re.IGNORECASE)
DICOM_SUFFIX = re.compile(r"\.(dcm|dicom|ima)$", re.IGNORECASE)


def sniff(path: Path) -> Format | None:
    """Return the format of a file, or None if it is no image that medisent reads."""
    try:
        with path.open("rb") as stream:
            head = stream.read(1024)
            if head.startswith(GZIP_MAGIC) and head[128:132] != b"DICM":
                stream.seek(0)
                return "nifti" if _is_nifti(gzip.GzipFile(fileobj=stream).read(348)) else None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return None
    except OSError as error:
        raise ImageError(
            f"{path}: cannot open it ({error.strerror}). Check the path and its permissions."
        ) from error
    if head[128:132] == b"DICM" or _is_bare_dicom(head):
        return "dicom"
    if _is_nifti(head):
        return "nifti"
    if head.startswith(b"NRRD000"):
        return "nrrd"
    return "mha" if re.search(rb"^NDims\s*=", head, re.MULTILINE) else None


def _is_nifti(head: bytes) -> bool:
    return head[344:347] == b"n+1" or head[4:7] == b"n+2"


def _is_bare_dicom(head: bytes) -> bool:
    """Old exports have no preamble, and start straight away with an element of group 2 or 8."""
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
    name = Path(os.path.abspath(path)).name
    return DICOM_SUFFIX.sub("", VOLUME_SUFFIX.sub("", name)) or "scan"


def list_files(folder: Path) -> list[Path]:
    """Return every file in and below a folder, in order, without hidden files and folders."""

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
