"""A case's files. Only those that medisent wrote, and nobody changed, are replaced or removed."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from medisent.errors import OutputError
from medisent.results.record import Record, WrittenFile


def file_sha256(path: Path) -> str:
    """Return a file's hash, or an empty text if there is no such file."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except FileNotFoundError:
        return ""
    except OSError:  # reading its voxels will say what is wrong
        return "unreadable"


class CaseFiles(NamedTuple):
    """Writes and removes files below `folder`, and keeps their list in `record`."""

    folder: Path
    record: Record

    def has(self, name: str) -> bool:
        """Return whether a file that medisent wrote is still there, changed or not."""
        return name in self.record.files and (self.folder / name).exists()

    def is_persons(self, name: str) -> bool:
        """Return whether a file is there that medisent did not write, or that has changed since."""
        listed = self.record.files.get(name)
        return file_sha256(self.folder / name) not in ("", listed and listed.sha256)

    @contextmanager
    def writing(self, name: str, *, frame: int | None = None, shows: str = "") -> Iterator[Path]:
        """Yield the path to write, and then record the file. Refuse to replace a user's file."""
        if self.is_persons(name):
            raise OutputError(
                f"{self.folder / name} exists already, and medisent did not write it as it is now. "
                "Move that file away, or choose another output folder."
            )
        yield self.folder / name
        self.adopt(name, frame=frame, shows=shows)

    def adopt(self, name: str, *, frame: int | None = None, shows: str = "") -> None:
        """Record a file as written by medisent, with its current content."""
        sha256 = file_sha256(self.folder / name)
        self.record.files[name] = WrittenFile(sha256=sha256, frame=frame, shows=shows)

    def remove(self, name: str) -> None:
        """Remove a file, unless a person has changed it."""
        if name in self.record.files and not self.is_persons(name):
            (path := self.folder / name).unlink(missing_ok=True)
            del self.record.files[name]
            if path.parent != self.folder:
                with suppress(OSError):  # other files are in it
                    path.parent.rmdir()
