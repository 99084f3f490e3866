"""Fusing T1 with a shifted PET, and going from T1 to CT, by three folds of all sarcoma subjects.

    python -m benchmarks.sarcoma fusion|modality MANIFEST FOLDER MINUTES [FOLD...]

For `fusion`, each PET is shifted by 6 to 12 mm in a random direction. For `modality`, one third
gives labelled T1, another unlabelled CT, and the last is tested on CT. Scores that are in the
folder already are not measured again.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial.transform import Rotation

import medisent
from medisent.data.manifests.manifest import read_manifest
from medisent.studies.folds import write_rows

FOLDS, SHIFT_MM = 3, (6, 12)
ONE_MODALITY = {"data.source": None, "data.target": None, "model.pseudo_labels": 0}
#: Each run's bundle, its settings, the thirds and modalities it trains on, and what it is given.
FUSION = {
    "dafnet": ("dafnet", {}, "0 t1,0 pet,1 t1,1 pet", ["t1 pet", "t1"]),
    "stacked": ("unet", {}, "0 t1,0 pet,1 t1,1 pet", ["t1 pet"]),
    "t1": ("unet", {"data.channels": "t1"}, "0 t1,1 t1", ["t1"]),
}
MODALITY = {
    "munit": ("munit", {}, "0 t1,1 ct", ["ct"]),
    "self-trained": ("unet", {}, "0 t1,1 ct", ["ct"]),
    "t1": ("unet", ONE_MODALITY, "0 t1", ["t1", "ct", "windowed"]),
    "ct": ("unet", ONE_MODALITY | {"data.gin": 0, "data.stains": 0}, "0 ct", ["ct"]),
}


def changed_rows(manifest, folder):
    """Shift each PET, and add each CT within the window that a run of two modalities gives it."""
    for seed, row in enumerate(read_manifest(manifest)):
        scan, path = medisent.read_volume(row.image), folder / f"{row.case}.nii.gz"
        if row.modality == "pet":
            random = np.random.default_rng(seed)
            shift = Rotation.random(rng=random).apply([random.uniform(*SHIFT_MM), 0, 0])
            array = ndimage.shift(
                1.0 * scan.array, shift / scan.spacing_mm, order=1, mode="nearest"
            )
        else:
            array = scan.array.clip(-160, 240)
            yield row
        if row.modality != "t1":
            if not path.exists():
                replace(scan, array=array).save(path, overwrite=True)
            yield replace(row, image=path, modality=row.modality.replace("ct", "windowed"))


def scored(run, rows, given):
    manifest = run.with_suffix(".tested.csv")
    write_rows(manifest, [replace(row, split="test") for row in rows if row.modality in given])
    return medisent.evaluate(manifest, run).scores[["subject", "dice"]]


def main(task, manifest, folder, minutes, *folds):
    runs, recipe = {"fusion": (FUSION, "sarcoma_fusion"), "modality": (MODALITY, "t1_to_ct")}[task]
    rows, folder = list(changed_rows(manifest, Path(folder, "data"))), Path(folder, task)
    subjects = sorted({row.subject for row in rows})
    for fold in map(int, folds or range(FOLDS)):
        third = {subject: (n + fold) % FOLDS for n, subject in enumerate(subjects)}
        tested = [row for row in rows if third[row.subject] == 2]
        for name, (bundle, settings, parts, inputs) in runs.items():
            if (table := (run := folder / f"{name}_{fold}").with_suffix(".dice.csv")).exists():
                continue
            used = [r for r in rows if f"{third[r.subject]} {r.modality}" in parts.split(",")]
            write_rows(path := run.with_suffix(".csv"), [replace(r, split="train") for r in used])
            settings = settings | {"training.minutes": minutes}
            medisent.train(bundle, path, run, recipe, settings, resume=True)
            found = (scored(run, tested, each.split()).assign(given=each) for each in inputs)
            pd.concat(found).assign(run=name).to_csv(table, index=False)
    dice = pd.concat(map(pd.read_csv, folder.glob("*.dice.csv")))
    dice = dice.pivot_table("dice", "subject", ["run", "given"])
    gaps = dice.rsub(dice[next(iter(runs)), next(iter(runs.values()))[3][0]], axis=0)
    columns = {"n": dice.count(), "dice": dice.mean(), "behind": gaps.mean(), "error": gaps.sem()}
    print(pd.DataFrame(columns).round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
