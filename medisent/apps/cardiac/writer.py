"""Segmenting many hearts, with their measures."""

import warnings
from dataclasses import dataclass

import torch

from medisent.apps.cardiac.papillary import CHOICES
from medisent.apps.cardiac.results import ANALYSIS, apply_options
from medisent.apps.segmentation.writer import MaskWriter, Written
from medisent.engine.ranks import ALONE, Ranks
from medisent.errors import MedisentWarning, SettingsError
from medisent.inference.batch import Failures
from medisent.inference.inputs import Input
from medisent.results.exports import ALL_PHASES, NAMED_PHASES
from medisent.results.record import Record

#: Reading, the network and the pages overlap by having so many scans in work at most.
MOST_AT_ONCE = 4


@dataclass
class CardiacWriter(MaskWriter):
    """A mask writer that also writes `measures.csv`, and exports the ED and ES frames."""

    ANALYSIS = ANALYSIS
    PHASES = (NAMED_PHASES, ALL_PHASES)
    papillary: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.threads = torch.get_num_threads()
        if self.papillary not in (None, *CHOICES):
            raise SettingsError(f"--papillary must be blood or muscle, not {self.papillary!r}.")

    @property
    def at_once(self) -> int:
        """How many scans to segment at once, which keeps cores busier than one scan does."""
        return min(len(self.inputs), self.threads, MOST_AT_ONCE)

    def run(self, ranks: Ranks = ALONE) -> Failures:
        """Segment the scans, dividing the CPU threads among those being processed at once."""
        torch.set_num_threads(self.threads // max(self.at_once, 1))
        try:
            return super().run(ranks)
        finally:
            torch.set_num_threads(self.threads)

    def adjust(self, record: Record) -> None:
        """Store in the record whether papillary muscles count as blood or as myocardium."""
        if record.app == ANALYSIS.APP:
            apply_options([record], papillary=self.papillary)

    def write(self, scan: Input) -> Written:
        """Segment one scan, and warn if ED and ES were to be exported but are unknown."""
        record = self.results.records[(written := super().write(scan)).name]
        wants_phases = self.endings and self.phases != ALL_PHASES and record.grid.frames > 1
        if wants_phases and not (record.measured.phases or record.measured.problem):
            warnings.warn(
                f"{record.name}: the left ventricle is missing from a frame or does not beat, so "
                "ED and ES are unknown, and every phase is written. Look at the mask.",
                MedisentWarning,
                stacklevel=2,
            )
        return written
