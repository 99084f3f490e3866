"""`volumes.csv`: the size of each class in a folder of masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scipy import ndimage

from medisent.apps.segmentation.doubt import EXPECTED
from medisent.data.manifest import Row
from medisent.errors import ManifestError, OutputError
from medisent.io.atomic import locked
from medisent.io.tables import column_names, inert, read_lines, write_csv
from medisent.io.volume import PICTURE, Volume, voxel_ml
from medisent.metrics.lesions import pieces

FILE = "volumes.csv"
COLUMNS = ("case", "subject", "frame", "class", "volume_ml", "voxels", "pieces", EXPECTED, "model")


def volume_rows(row: Row, mask: Volume, model: str) -> list[dict[str, Any]]:
    """Return a row for each frame and class. A picture has no thickness, and so no volume."""
    rows, expected = [], mask.checks.get(EXPECTED)
    for frame in map(mask.at, range(mask.frames)):
        boxes = ndimage.find_objects(frame.array, max(mask.classes.values()))
        for name, value in mask.classes.items():
            marked = frame.array[boxes[value - 1] or (slice(1),) * 3] == value
            voxels = int(marked.sum())
            volume_ml = "" if mask.header == PICTURE else round(voxels * voxel_ml(mask), 4)
            cells = row.case, row.subject, frame.frame, name, volume_ml, voxels, pieces(marked)[1]
            rows.append(
                dict(zip(COLUMNS, (*cells, expected and round(expected, 3), model), strict=True))
            )
    return rows


def earlier_table(path: Path, *, overwrite: bool) -> tuple[list[list[str]], list[dict[str, Any]]]:
    """Return what other batches and the user left: any lines above the header, and the rows."""
    if not path.exists():
        return [], []
    try:
        lines, start = read_lines(path, required=("case", "class", "volume_ml"))
    except ManifestError as error:
        if overwrite:
            return [], []
        raise OutputError(
            f"{path} exists, but is no table of volumes. Move it away, choose another output "
            "folder, or add --overwrite."
        ) from error
    names = column_names(lines[start]) + [""] * max(map(len, lines))
    names = [
        name if name and name not in names[:n] else f"column_{n + 1}"
        for n, name in enumerate(names)
    ]
    rows = [dict(zip(names, line, strict=False)) for line in lines[start + 1 :] if any(line)]
    for row in rows:  # a spreadsheet may have saved them with decimal commas
        row |= {key: row[key].replace(",", ".") for key in ("volume_ml", EXPECTED) if key in row}
    return lines[:start], rows


def write_volumes(path: Path, cases: Mapping[str, Sequence[dict[str, Any]]]) -> None:
    """Add these cases' rows to the file, or renew them. Other rows and columns stay."""

    def key(row: Mapping[str, Any]) -> tuple[str, ...]:
        cells = (row.get(name) for name in ("case", "frame", "class"))
        return tuple("" if cell is None else str(inert(cell)) for cell in cells)

    new = {key(row): row for rows in cases.values() for row in rows}
    renewed = {case for case, *_ in new}
    with locked(path):
        above, earlier = earlier_table(path, overwrite=True)
        rows = [
            row | new.pop(key(row), {})
            for row in earlier
            if key(row) in new or key(row)[0] not in renewed
        ]
        rows += new.values()
        columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
        lines = [*above, columns, *([row.get(name, "") for name in columns] for row in rows)]
        write_csv(path, lines[0], lines[1:])
