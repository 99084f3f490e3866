"""Walking a data set's folder, and writing its manifest."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from medisent.data.manifests.classes import parse_cell
from medisent.data.manifests.importers import cardiac, folders, general
from medisent.data.manifests.importers.descriptor import Cells, Descriptor, find_descriptor
from medisent.data.manifests.importers.tree import Tree
from medisent.data.manifests.manifest import COLUMNS
from medisent.errors import ManifestError
from medisent.io.atomic import refuse_existing
from medisent.io.tables import write_csv

LAYOUTS = {
    "acdc": cardiac.acdc,
    "mnms": cardiac.mnms,
    "mnms2": cardiac.mnms2,
    "named": general.named,
    "described": general.described,
    "folders": folders.folders,
}


class Written(NamedTuple):
    """The rows of a new manifest, and its data set's descriptor."""

    rows: list[Cells]
    about: Descriptor


def write_manifest(
    dataset: str, folder: Path, output: Path, *, columns: Cells, overwrite: bool = False
) -> Written:
    """Write the manifest of a folder. `columns` override the descriptor's; no image is opened."""
    about = find_descriptor(dataset)
    refuse_existing(output, overwrite=overwrite)
    parse_cell(columns.get("classes", ""))
    about = about.model_copy(update={"columns": about.columns | columns})
    rows = []
    for cells in LAYOUTS[about.layout](Tree(folder), about):
        row = about.columns | cells
        for pattern, variant in about.variants.items():
            row |= variant if re.search(pattern, row["subject"], re.IGNORECASE) else {}
        paths = {key: _relative(row[key], output.parent) for key in ("image", "label") if row[key]}
        rows.append(row | columns | paths | ({} if row["label"] else {"classes": ""}))
    if not rows:
        raise ManifestError(f"{folder} holds no scan of {dataset}. It needs {about.expects}.")
    filled = dict.fromkeys(key for row in rows for key, text in row.items() if text)
    header = [*(key for key in COLUMNS if key in filled), *(k for k in filled if k not in COLUMNS)]
    write_csv(output, header, ([row.get(key, "") for key in header] for row in rows))
    return Written(rows, about)


def _relative(path: str, start: Path) -> str:
    """Return a file's path as the manifest stores it.

    Paths below the manifest are relative, so that both can move together; others absolute.
    """
    whole, start = Path(os.path.abspath(path)), Path(os.path.abspath(start))
    return (whole.relative_to(start) if whole.is_relative_to(start) else whole).as_posix()
