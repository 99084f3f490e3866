"""Running a model over many scans. A failed scan is recorded, and does not end the batch."""

import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from medisent.data.loading import RowReader
from medisent.engine.memory import release_memory
from medisent.engine.ranks import ALONE, Ranks
from medisent.errors import MedisentError
from medisent.inference.inputs import Input, files_of, refuse_replacing, thinned
from medisent.io.atomic import make_folder, refuse_existing
from medisent.progress import map_in_threads, track

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
#: Why each failed case gave no output.
Failures = dict[str, str]
OUT_OF_MEMORY = "ran out of memory. Crop the scan, or lower model.window."


@dataclass
class Writer(ABC):
    """Writes a model's outputs for many scans into a folder. A subclass implements one scan's."""

    #: Of the progress bar.
    TITLE: ClassVar[str]
    #: The most scans that its report shows.
    SHOWN: ClassVar[int] = 8
    #: Whether `conclude` runs, to record the failures, also if no scan gave an output.
    RECORDS_FAILURES: ClassVar[bool] = False

    model: Any
    inputs: Sequence[Input]
    folder: Path
    overwrite: bool = field(kw_only=True)

    def __post_init__(self) -> None:
        self.folder, self.reader = self.folder.expanduser(), RowReader(self.model.series)
        self.sources = files_of(self.inputs)
        self.shown = {scan.row.case for scan in thinned(self.inputs, self.SHOWN)}

    @property
    def at_once(self) -> int:
        """How many scans are processed at the same time."""
        return 1

    def outputs(self) -> list[Path]:
        """Return the output files, which must not exist yet unless `overwrite` is set."""
        return []

    def check(self) -> None:
        """Refuse a batch that would replace an input, or an output without `overwrite`."""
        refuse_replacing(outputs := self.outputs(), self.sources)
        refuse_existing(*outputs, overwrite=self.overwrite)

    @abstractmethod
    def write(self, scan: Input) -> Any:
        """Write one scan's files, and return the result that `conclude` gets for the scan."""

    @abstractmethod
    def conclude(self, results: dict[str, Any], failures: Failures) -> Failures | None:
        """Write the files that cover all cases, on the first rank. Return any further failures."""

    def run(self, ranks: Ranks = ALONE) -> Failures:
        """Write everything, and return the scans that failed."""
        with ranks.agreeing():
            self.check()
            make_folder(self.folder)
        results, failures = for_each(self.inputs, self.write, self.TITLE, ranks, self.at_once)
        if results or self.RECORDS_FAILURES:
            further = ranks.first(lambda: self.conclude(results, failures))
        refuse_if_all_failed(failures, len(self.inputs))
        return failures | (further or {})


def for_each(
    inputs: Sequence[Input],
    work: Callable[[Input], Result],
    title: str,
    ranks: Ranks,
    at_once: int = 1,
) -> tuple[dict[str, Result], Failures]:
    """Divide the scans among the ranks, and give all ranks each case's result or failure."""
    results: dict[str, Result] = {}
    failures: Failures = {}
    cases = [scan.row.case for scan in inputs]
    if any(of_rank != cases for of_rank in ranks.gather(cases)):
        raise MedisentError("The ranks found different scans. Give every node the same input.")

    def attempt(scan: Input) -> None:
        failures.pop(scan.row.case, None)
        with noting_failure(scan.row.case, failures):
            results[scan.row.case] = work(scan)
        if inputs[1:] and gc.get_freeze_count():  # as in a command, where collecting is then quick
            release_memory()

    waiting = inputs[ranks.rank :: ranks.size]
    if at_once > 1:
        map_in_threads(attempt, waiting, title, threads=at_once)
        # Memory may have run out because of another scan, so these get a turn alone.
        waiting = [scan for scan in waiting if failures.get(scan.row.case) == OUT_OF_MEMORY]
    for scan in track(waiting, title):
        attempt(scan)
    for their_results, their_failures in ranks.gather((results, failures)):
        results, failures = results | their_results, failures | their_failures
    failures = {case: failures[case] for case in cases if case in failures}
    return {case: results[case] for case in cases if case in results}, failures


@contextmanager
def noting_failure(case: str, failures: Failures) -> Iterator[None]:
    """Record a fault of one case, instead of ending the batch."""
    try:
        yield
    except (MedisentError, OSError) as error:
        failures[case] = str(error)
    except (MemoryError, RuntimeError) as error:
        from medisent.networks.inference import is_out_of_memory  # masks are scored without torch

        if not is_out_of_memory(error):
            raise
        failures[case] = OUT_OF_MEMORY


def listing(failures: Failures) -> str:
    """Return a line for each failure."""
    return "\n".join(f"  {case}: {cause}" for case, cause in failures.items())


def refuse_if_all_failed(failures: Failures, total: int) -> None:
    """Raise an error that lists the failures, if every scan of a batch failed."""
    if len(failures) == total == 1:
        raise MedisentError(": ".join(next(iter(failures.items()))))
    if len(failures) == total:
        raise MedisentError(f"None of the {total} scans gave an output:\n{listing(failures)}")


def exit_code(failures: Failures, what: str = "scans") -> int:
    """Log the failures, and return 1 if there are any."""
    if failures:
        logger.error("Failed for %d of the %s:\n%s", len(failures), what, listing(failures))
    return int(bool(failures))
