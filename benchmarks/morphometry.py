"""Measure the strokes of counterfactual digits with no network, as Morpho-MNIST does.

python -m benchmarks.morphometry MORPHOMNIST_MANIFEST RUN [SPLIT]
"""

import sys

import numpy as np
import pandas as pd
import SimpleITK as sitk
from scipy import ndimage

import medisent
from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import read_manifest

NAMES = ("thickness", "intensity")


def enlarged(digit):
    return ndimage.zoom(digit.squeeze().astype(float), 4, grid_mode=True, mode="grid-constant")


def measure(digit):
    large = enlarged(digit)
    ink = large >= large.max() / 2
    skeleton = sitk.GetArrayFromImage(sitk.BinaryThinning(sitk.GetImageFromArray(ink.astype("u1"))))
    return 2 * ndimage.distance_transform_edt(ink)[skeleton > 0].mean() / 4, np.median(large[ink])


def stretched(digit, before, after):
    """The plain baseline: move the stroke's edge by half the change of thickness, and scale."""
    small, large = digit, enlarged(digit)
    if radius := 2 * (after["thickness"] - before["thickness"]):
        ink = large >= large.max() / 2
        outside, inside = map(ndimage.distance_transform_edt, (~ink, ink))
        depth = np.where(ink, inside - 0.5, 0.5 - outside)
        cover = (depth + max(radius, 1 - depth.max()) + 0.5).clip(0, 1)
        small = 255 * cover.reshape(28, 4, 28, 4).mean((1, 3))
    return small * after["intensity"] / max(measure(small)[1], 1)


def main(manifest, run, split="test"):
    """Each digit takes the next one's value of one attribute."""
    rows = [row for row in read_manifest(manifest) if row.split == split]
    model, reader, found = medisent.load(run), RowReader(), []
    for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
        (scan,) = reader.channels(row)
        real = measure(scan.array)
        for name in NAMES:
            made = model.counterfactual(scan, row.attributes, {name: other.attributes[name]})
            versions = {
                "unchanged": real,
                "morphology": measure(stretched(scan.array, made.before, made.after)),
                "model": measure(made.image.array),
            }
            found += [
                (name, of, version, made.before[of], made.after[of], real[at], values[at])
                for version, values in versions.items()
                for at, of in enumerate(NAMES)
            ]
    table = pd.DataFrame(found, columns=["set", "of", "by", "before", "wanted", "real", "read"])

    def summed(errors):
        moved = errors["read"] - errors["real"]
        return pd.Series(
            {
                "correlation": errors["read"].corr(errors["wanted"]),
                "error": (errors["read"] - errors["wanted"]).abs().mean(),
                "moved": moved.abs().mean(),
                "as real digits: correlation": errors["real"].corr(errors["before"]),
                "error ": (errors["real"] - errors["before"]).abs().mean(),
            }
        )

    print(table.groupby(["set", "of", "by"], sort=False).apply(summed).round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
