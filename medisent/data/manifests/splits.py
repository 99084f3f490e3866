"""The spellings of train, val and test, and finding the column that holds them."""

from collections.abc import Collection
from pathlib import Path

from medisent.errors import ManifestError
from medisent.io.tables import Table

SPLITS = {
    "": "", "train": "train", "training": "train", "val": "val", "valid": "val",
    "validation": "val", "validate": "val", "test": "test", "testing": "test",
}  # fmt: skip
#: Other names of the `split` column, if its values are splits.
SPLIT_COLUMNS = ("set", "subset", "partition", "splits", "data split", "data_split")


def with_split_column(table: Table, path: Path, *, reserved: Collection[str]) -> Table:
    """Return the table with its splits under `split`, and refuse one where that is a guess.

    Args:
        table: A manifest.
        path: For the message.
        reserved: The columns that have another meaning, whatever they hold.
    """
    if any(cells.get("split") for cells in table.rows.values()):
        return table
    found = [name for name in table.columns if name not in reserved and _holds_splits(table, name)]
    if not found:
        return table
    if len(found) > 1 or found[0] not in SPLIT_COLUMNS:
        raise ManifestError(
            f"{path}: the values of {' and '.join(map(repr, found))} read as train and test, but "
            "only the column `split` keeps rows out of training. Give that name to the column "
            "of splits. If there is none, add `split`, and fill it in for at least one row."
        )
    for cells in table.rows.values():
        cells["split"] = cells.pop(found[0])
    return table._replace(
        columns=[*(n for n in table.columns if n not in ("split", found[0])), "split"]
    )


def _holds_splits(table: Table, column: str) -> bool:
    values = {cells[column].lower() for cells in table.rows.values()} - {""}
    splits = {SPLITS[value] for value in values if value in SPLITS}
    if column in SPLIT_COLUMNS:
        return bool(splits)
    # `test` beside `retest` is a visit, and `valid` alone is a verdict.
    return len(splits) > 1 or (splits == {"test"} and values <= set(SPLITS))
