"""The flags and checks that a segmentation model adds to each mask."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from medisent.apps.segmentation.doubt import EXPECTED, Calibration
from medisent.data.cache import Case
from medisent.data.settings import DataSettings
from medisent.io.series import Series
from medisent.io.volume import Volume
from medisent.runs import folder as runs

#: Among a mask's checks: the largest volume that post-processing removed from a frame.
REMOVED = "removed_ml"
#: Among a mask's checks, with the value 1, if its expected Dice has no calibration.
UNCALIBRATED = "uncalibrated"


def removal_notice(removed_ml: float) -> str:
    """Return the flag that says how much post-processing removed."""
    return (
        f"Removed pieces: post-processing took {removed_ml:.3g} mL out of the mask. To keep every "
        "piece, set model.largest_component=false and model.organs=[]."
    )


class Review:
    """Flags removed pieces and a low expected Dice. An app for one organ adds further flags.

    Args:
        folder: The run's.
        weights_sha256: Of the weights in use.
    """

    #: `module:Class` of what writes the masks of many scans.
    WRITER: ClassVar[str] = "medisent.apps.segmentation.writer:MaskWriter"
    #: `module:Class` of each `Supplement` to an evaluation.
    SUPPLEMENTS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: Path, weights_sha256: str) -> None:
        self.folder, self.weights_sha256 = folder, weights_sha256
        fitted = runs.read_fitted(folder / runs.CALIBRATION, Calibration, weights_sha256)
        self.calibration = fitted or Calibration()

    @staticmethod
    def prepare(
        folder: Path, network: nn.Module, data: DataSettings, cases: Sequence[Case]
    ) -> None:
        """When training ends, store the statistics of the labelled scans that the flags need."""

    @staticmethod
    def series(given: Series) -> Series:
        """Return the `--series` choice, or a function that chooses among an exam's scans."""
        return given

    def flagged(
        self, model: Any, channels: Sequence[Volume], mask: Volume, removed: Sequence[float]
    ) -> Volume:
        """Return the mask with its flags. `removed` is each frame's share that was removed."""
        flags = [removal_notice(mask.checks[REMOVED])] if REMOVED in mask.checks else []
        flags += [*model.size_flags(mask), *self.calibration.flags(mask.checks[EXPECTED])]
        return replace(mask, flags=(*mask.flags, *flags))
