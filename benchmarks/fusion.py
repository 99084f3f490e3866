"""DAFNet beside U-Nets on the LGG scans, after each T1 scan is moved away from its FLAIR.

python -m benchmarks.fusion LGG_MANIFEST FOLDER MINUTES [SEED...]

Runs that are in the folder already are not trained again.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import ndimage

import medisent
from medisent.data.manifests.manifest import read_manifest
from medisent.fields import cubic_field
from medisent.studies.folds import write_rows

#: The deviations of the shift and of a smooth warp's control points in pixels; the largest turn.
SHIFT, WARP, DEGREES = 4.0, 2.0, 8.0
RUNS = {
    "unet_flair": ("unet", "flair"),
    "unet_stacked": ("unet", "flair,t1"),
    "dafnet": ("dafnet", "flair,t1"),
}


def misalignment(shape, seed):
    """An in-plane displacement (2, x, y, z), in pixels."""
    random = np.random.default_rng(seed)
    angle = np.radians(random.uniform(-DEGREES, DEGREES))
    x, y = (index - (n - 1) / 2 for index, n in zip(np.indices(shape), shape[:2], strict=False))
    turned = x * np.cos(angle) - y * np.sin(angle) - x, x * np.sin(angle) + y * np.cos(angle) - y
    knots = torch.from_numpy(random.normal(0, WARP, (1, 2, 4, 4, 2))).float()
    return turned + random.normal(0, SHIFT, (2, 1, 1, 1)) + cubic_field(knots, shape)[0].numpy()


def write_misaligned(manifest, folder):
    rows, sizes = [], []
    for seed, row in enumerate(read_manifest(manifest)):
        if row.modality == "t1":
            image, label = map(medisent.read_volume, (row.image, row.label))
            field = misalignment(image.array.shape, seed)
            places = np.indices(image.array.shape).astype(float)
            places[:2] += field
            sizes.append(np.hypot(*field)[image.array > 20].mean())
            image, label = (
                replace(
                    volume, array=ndimage.map_coordinates(volume.array, places, order=order)
                ).save(folder / f"{row.case}{ending}.nii.gz", overwrite=True)
                for volume, order, ending in ((image, 1, ""), (label, 0, "_gt"))
            )
            row = replace(row, image=image, label=label)
        rows.append(row)
    print(f"T1 is off by {np.mean(sizes):.1f} pixels on average.")
    both = {row.subject for row in rows if row.modality == "t1"}
    write_rows(folder / "all.csv", rows)
    for name, kept in {"both": ("flair", "t1"), "flair": ("flair",), "t1": ("t1",)}.items():
        tested = [row for row in rows if row.subject in both and row.modality in kept]
        write_rows(folder / f"{name}.csv", tested)


def main(manifest, folder, minutes, *seeds):
    data, found = Path(folder, "data"), []
    if not (data / "t1.csv").exists():
        write_misaligned(manifest, data)
    for seed in seeds or ["0"]:
        for name, (bundle, channels) in RUNS.items():
            if not (run := Path(folder, f"{name}_{seed}")).exists():
                given = {
                    "data.channels": channels,
                    "training.seed": seed,
                    "training.minutes": minutes,
                }
                medisent.train(bundle, data / "all.csv", run, "lgg_fusion", given)
            for largest in (True, False):
                model = medisent.load(run, overrides={"model.largest_component": largest})
                for given in ("both", "flair", "t1") if bundle == "dafnet" else ("both",):
                    scores = medisent.evaluate(data / f"{given}.csv", model).scores
                    found.append(scores.assign(run=name, given=given, seed=seed, largest=largest))
    for largest, table in pd.concat(found).groupby("largest"):
        print("The largest piece of each mask:" if largest else "Whole masks:")
        compare(table)


def compare(table):
    print(table.pivot_table("dice", ["run", "given"], "seed", margins=True).round(3))
    both = table[table["given"] == "both"].pivot_table("dice", "subject", "run")
    for name in ("unet_flair", "unet_stacked"):
        gain = both["dafnet"] - both[name]
        print(
            f"dafnet - {name}: {gain.mean():+.3f}, standard error {gain.sem():.3f}, n {len(gain)}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
