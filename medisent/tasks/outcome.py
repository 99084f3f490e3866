"""Carrying on past a bad scan, and saying at the end which ones gave nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from medisent.errors import MedisentError

logger = logging.getLogger(__name__)

#: Why each failed case gave no output.
Failures = dict[str, str]


@contextmanager
def noting_failure(case: str, failures: Failures) -> Iterator[None]:
    """Record a fault of one case, instead of ending the batch."""
    try:
        yield
    except (MedisentError, OSError) as error:
        failures[case] = str(error)
    except MemoryError:
        failures[case] = "ran out of memory. Crop the scan, or lower model.window."


def listing(failures: Failures) -> str:
    """Return a line for each failure."""
    return "\n".join(f"  {case}: {cause}" for case, cause in failures.items())


def refuse_if_all_failed(failures: Failures, total: int) -> None:
    """With no output at all, the input as a whole was bad."""
    if len(failures) == total == 1:
        raise MedisentError(": ".join(next(iter(failures.items()))))
    if len(failures) == total:
        raise MedisentError(f"None of the {total} scans gave an output:\n{listing(failures)}")


def exit_code(failures: Failures, what: str = "scans") -> int:
    """Log the failures, and return 1 if there are any."""
    if failures:
        logger.error("Failed for %d of the %s:\n%s", len(failures), what, listing(failures))
    return int(bool(failures))
