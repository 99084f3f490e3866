"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import SoftFileLock, Timeout

from medisent.errors import OutputError

PARTIAL = ".partial"
LOCK_SECONDS = 60


def refuse_existing(*paths: Path, overwrite: bool) -> None:
    """Raise if any of the paths exists, unless `overwrite` is set."""
    for path in paths:
        if path.exists() and not overwrite:
            raise OutputError(
                f"{path} exists already. Choose another place, or ask to overwrite it "
                "(--overwrite; under monai.bundle run, --overwrite True)."
            )


def make_folder(folder: Path) -> None:
    """Create a folder with its parents, or say why that is impossible."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"{folder}: cannot create this folder ({error.strerror}). Choose another place."
        ) from error


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a hidden file that takes the name `path` once it is whole and on disk."""
    make_folder(path.parent)
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with temporary.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OutputError(
            f"{path}: cannot write it ({error.strerror or error}). "
            "Free some disk space, or choose a folder that you may write to."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from a file that is read, changed and written again."""
    lock = path.with_name(f".{path.name}.lock")
    try:
        with SoftFileLock(lock, timeout=LOCK_SECONDS):
            yield
    except Timeout as error:
        raise OutputError(
            f"Another process is writing {path}. If none is, remove {lock} and run this again."
        ) from error


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write bytes atomically: the file is complete or absent."""
    with atomic_file(path) as stream:
        stream.write(content)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically: the file is complete or absent."""
    write_bytes(path, text.encode("utf-8", "replace"))


def write_json(path: Path, content: Any) -> None:
    """Write JSON atomically: the file is complete or absent."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")
