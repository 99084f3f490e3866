"""Progress of long work: a bar on a terminal, and an occasional log line anywhere else."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self, TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

LOG_EVERY_S = 20.0


def _is_foremost() -> bool:
    """Return whether this is the main thread of rank 0, which alone may draw a progress bar."""
    return (
        os.environ.get("RANK", "0") == "0" and threading.current_thread() is threading.main_thread()
    )


class Progress:
    """Shows the share of a job that is done and the time left."""

    def __init__(self, title: str, *, done: float = 0.0) -> None:
        self.title, self.first = title, done
        self.began = self.logged = time.monotonic()
        self.bar = tqdm(
            total=1.0,
            initial=done,
            bar_format="{desc}{percentage:3.0f}%|{bar:24}|{postfix}",
            desc=f"{title} ",
            delay=1.0,
            leave=False,
            dynamic_ncols=True,
            disable=not (sys.stderr and sys.stderr.isatty() and _is_foremost()),
        )

    def update(self, done: float, note: str = "") -> None:
        """Record that the share `done`, from 0 to 1, is finished."""
        now, done = time.monotonic(), min(done, 1.0)
        left = round((now - self.began) * (1 - done) / max(done - self.first, 1e-6))
        status = f"{left // 60}:{left % 60:02d} left" + (f", {note}" if note else "")
        if not self.bar.disable:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(done - self.bar.n)
        elif now - self.logged >= LOG_EVERY_S:
            self.logged = now
            logger.info("%s: %.0f%%, %s", self.title, 100 * done, status)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.bar.close()


def track(items: Collection[Item], title: str) -> Iterator[Item]:
    """Yield the items while showing progress."""
    with Progress(title) as progress:
        for count, item in enumerate(items, 1):
            yield item
            progress.update(count / len(items), f"{count} of {len(items)}")


def map_in_threads(
    work: Callable[[Item], Result], items: Collection[Item], title: str, *, threads: int = 2
) -> list[Result]:
    """Apply `work` to each item, in order, while showing progress. The first error ends it."""
    pool = ThreadPoolExecutor(threads)
    try:
        return [job.result() for job in track([pool.submit(work, item) for item in items], title)]
    finally:
        pool.shutdown(cancel_futures=True)
