"""A run's progress, and its history of losses and validation scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Record:
    """Everything in a checkpoint but the method's and the optimizer's states.

    Attributes:
        seconds: Wall time so far, over all sittings.
        setup_seconds: The part of it before the first step.
        data_seconds: The part spent on loading and augmenting patches.
        step_seconds: The part spent in steps, `data_seconds` included.
        pending: Each term's sum and count since the last row of `history`.
        kept: The network's weights that the run would ship now.
    """

    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    setup_seconds: float = 0.0
    data_seconds: float = 0.0
    step_seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    pending: dict[str, tuple[float, int]] = field(default_factory=dict)
    kept: dict[str, Tensor] = field(default_factory=dict)
    kept_step: int = 0
    kept_scores: dict[str, float] = field(default_factory=dict)

    def add(self, terms: dict[str, float]) -> None:
        """Count one step's losses towards the next row."""
        for name, value in terms.items():
            total, count = self.pending.get(name, (0.0, 0))
            self.pending[name] = total + value, count + 1

    def close_row(self, scores: dict[str, float]) -> None:
        """Add a history row with the mean losses since the last row, and any validation scores."""
        row = {"step": self.step, "seconds": round(self.seconds, 2), "progress": self.progress}
        row |= {name: total / count for name, (total, count) in self.pending.items()}
        self.history.append(row | {f"val_{name}": value for name, value in scores.items()})
        self.pending = {}

    def is_best(self, scores: dict[str, float], is_better: Callable[[float, float], bool]) -> bool:
        """Return whether the first of these scores is at least as good as the kept weights'."""
        if not (scores and self.kept_scores):
            return True
        new, old = (next(iter(each.values())) for each in (scores, self.kept_scores))
        return is_better(new, old) or new == old or math.isnan(old)
