"""What editors and spreadsheets do to the files of a results folder."""

import csv

import numpy as np
import SimpleITK as sitk


def edit_mask(path, change, saved_as=None):
    """Change a mask through ITK, which keeps nothing of medisent's NIfTI header.

    `change` alters an array `(x, y, z[, t])` in place.
    """
    image = sitk.ReadImage(path)
    array = sitk.GetArrayFromImage(image)
    change(array.T)
    edited = sitk.GetImageFromArray(array.astype(np.uint16), isVector=False)
    for part in ("Origin", "Spacing", "Direction"):
        getattr(edited, f"Set{part}")(getattr(image, f"Get{part}")())
    for key in image.GetMetaDataKeys():
        if key.startswith("Segment"):
            edited.SetMetaData(key, image.GetMetaData(key))
    sitk.WriteImage(edited, saved_as or path)
    return array.T


def erase(path, slices=0, frames=slice(None), saved_as=None):
    def change(array):
        array[(slice(None), slice(None), slices, frames)[: array.ndim]] = 0

    return edit_mask(path, change, saved_as)


def rewrite_table(path, change=lambda rows: rows, *, like_excel=False):
    """Save a table again, with `change` applied to its rows.

    `like_excel` does what a German Excel does: whatever looks like a number becomes one, with a
    decimal comma, and the file gets semicolons and a byte-order mark.
    """
    with path.open(encoding="utf-8-sig", newline="") as stream:
        text = stream.read()
    rows = change(
        list(csv.DictReader(text.splitlines(), delimiter=";" if "case;" in text else ","))
    )

    def as_excel_shows(cell):
        try:
            return f"{float(cell):.10g}".replace(".", ",")
        except ValueError:
            return cell

    with path.open("w", encoding="utf-8-sig" if like_excel else "utf-8", newline="") as stream:
        columns = list({name: 0 for row in rows for name in row})
        writer = csv.DictWriter(stream, columns, delimiter=";" if like_excel else ",")
        writer.writeheader()
        for row in rows:
            writer.writerow({k: as_excel_shows(v) for k, v in row.items()} if like_excel else row)
