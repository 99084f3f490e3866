"""A private, temporary folder for resampled scans, which must never lie in a run's own folder."""

import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

PREFIX = "medisent-scans-"
#: Its maker holds the lock while it lives, and writes the mark once it has the lock.
LOCK, MARK = "lock", "locked"


class Scratch:
    """A temporary folder, deleted by `remove`, on garbage collection or when the process ends."""

    def __init__(self) -> None:
        _remove_orphans()
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX))
        lock = FileLock(self.path / LOCK, thread_local=False)
        lock.acquire()
        (self.path / MARK).touch()
        self.remove = weakref.finalize(self, _remove, self.path, lock)


def _remove(folder: Path, lock: FileLock) -> None:
    lock.release()  # first, since Windows removes no open file
    shutil.rmtree(folder, ignore_errors=True)


def _remove_orphans() -> None:
    """Remove the scratch folders of killed processes. Other users' folders are skipped."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):  # a lock that is taken raises a TimeoutError
            if (folder / MARK).exists():
                with FileLock(folder / LOCK).acquire(blocking=False):
                    shutil.rmtree(folder)
