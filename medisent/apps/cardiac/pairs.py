"""Pairing 3D scans at ED with 3D scans at ES, within one visit of one subject."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from medisent.apps.cardiac.checks import pair_flags
from medisent.apps.cardiac.coverage import CUT_STACK, cut_flags
from medisent.apps.cardiac.heart import Measured
from medisent.io.volume import Volume

#: The columns of a manifest that tell a subject's visits apart.
VISIT_COLUMNS = "visit", "session", "timepoint", "time_point", "date", "study_date"
PHASES = "ED", "ES"
_PHASE_IN_A_NAME = re.compile(r"(?<![a-z])e[ds](?![a-z])|frame\d+", re.IGNORECASE)


class SingleFrame(NamedTuple):
    """A 3D scan that may be the ED or the ES of a pair.

    Attributes:
        exam: Equal for the frames of one subject, domain, modality and stated visit.
        clues: Where a subject has several visits that no column tells apart, each of these in
            turn is equal for the frames of one visit: the file, its name, the grid and the folder.
    """

    case: str
    phase: str
    exam: Hashable
    clues: tuple[Hashable, ...]

    @classmethod
    def of(
        cls, case: str, person: Hashable, cells: Mapping[str, str], path: str, grid: Volume
    ) -> "SingleFrame":
        """Describe a scan, given its manifest's cells by their columns in lower case."""
        exam = (
            person,
            *(cells.get(key, "").casefold() for key in ("domain", "modality", *VISIT_COLUMNS)),
        )
        place = grid.array.shape, (grid.affine.round(1) + 0.0).tobytes()
        clues = path, _PHASE_IN_A_NAME.sub("", path), place, os.path.dirname(path)
        return cls(case, cells.get("phase", "") * (grid.frames == 1), exam, clues)


def phase_pairs(frames: Sequence[SingleFrame]) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """Return the cases of each ED and its ES, and a flag for each case with no clear partner."""
    exams = defaultdict(list)
    for frame in frames:
        if frame.phase in PHASES:
            exams[frame.exam].append(frame)
    pairs, flags = [], dict[str, str]()
    for left in exams.values():
        for clue in (None, *range(len(left[0].clues))):
            pairs += (found := list(_pairs_by(left, clue)))
            left = [frame for frame in left if not any(frame.case in pair for pair in found)]
        if {frame.phase for frame in left} == set(PHASES):
            flag = (
                f"Ambiguous visit: which of {', '.join(sorted(f.case for f in left))} belong "
                "together is unknown, so there is no ejection fraction or mass. Add a `visit` "
                "column to the manifest, and repeat the command."
            )
            flags |= {frame.case: flag for frame in left}
    return pairs, flags


def _pairs_by(frames: Sequence[SingleFrame], clue: int | None) -> Iterator[tuple[str, str]]:
    groups = defaultdict(list)
    for frame in sorted(frames, key=lambda frame: frame.phase):
        groups[None if clue is None else frame.clues[clue]].append(frame)
    for group in groups.values():
        if tuple(frame.phase for frame in group) == PHASES:
            yield group[0].case, group[1].case


def with_pair_flags(ed: Measured, es: Measured) -> tuple[Measured, Measured]:
    """Add to an ED scan and its ES scan the flags that need both, such as a cut stack."""
    shared, is_judged = pair_flags(ed.curves, es.curves), bool(ed.ends and es.ends)
    shared += cut_flags([ed.ends or {}, es.ends or {}])

    def flagged(heart: Measured) -> Measured:
        alone = [flag for flag in heart.flags if not (is_judged and flag.startswith(CUT_STACK))]
        return heart._replace(flags=(*alone, *shared))

    return flagged(ed), flagged(es)
