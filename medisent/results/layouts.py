"""Which columns a results folder's tables have."""

from typing import NamedTuple

CASE_ID, EXPECTED_DICE, REMOVED_ML = "case_id", "expected_dice", "removed_ml"
#: Whether the expected Dice was calibrated on validation scans.
CALIBRATED = "calibrated"


class Layout(NamedTuple):
    """The file name and columns of one table of a results folder.

    Attributes:
        columns: medisent's own, in their order in a new file. `subject` is the user's to change.
        keys: The columns that tell a case's rows apart.
    """

    file: str
    columns: tuple[str, ...]
    keys: tuple[str, ...] = ()


VOLUMES = Layout(
    "volumes.csv",
    (
        "case", "subject", "frame", "class", "volume_ml", "voxels", "pieces", EXPECTED_DICE,
        "model", "corrected", "flags", "mean_intensity", "sd_intensity", REMOVED_ML, CALIBRATED,
        CASE_ID,
    ),
    keys=("frame", "class"),
)  # fmt: skip
