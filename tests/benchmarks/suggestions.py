"""Five subjects from `medisent suggest` against five at random, added to three labelled ones.

    python -m tests.benchmarks.suggestions MANIFEST FOLDER [STEPS]

For each of three seeds, both runs have the same steps, and are scored on the test split.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import medisent
from medisent.apps.segmentation.suggestion import suggest
from medisent.data.manifest import read_manifest

FIRST, ADDED = 3, 5


def main(manifest, folder, steps=1000):
    table, root = pd.read_csv(manifest, dtype=str), Path(manifest).parent
    pool = table.loc[table["split"] == "train", "subject"].unique()

    def with_labels(subjects):
        rows = table[table["split"] == "train"].copy()
        rows.loc[~rows["subject"].isin(subjects), "label"] = ""
        return rows

    def trained(name, subjects, seed, steps):
        overrides = {"training.steps": steps, "training.seed": seed}
        given = "unet", with_labels(subjects), Path(folder, f"{name}{seed}"), None, overrides
        return medisent.load(medisent.train(*given, dataset_dir=root, resume=True))

    for seed in range(3):
        order = list(np.random.default_rng(seed).permutation(pool))
        first = trained("first", order[:FIRST], seed, int(steps) // 2)
        rows = read_manifest(with_labels(order[:FIRST]), root)
        added = {
            "suggested": list(suggest(first, rows, ADDED)[0]["subject"]),
            "random": order[FIRST : FIRST + ADDED],
        }
        for name, subjects in added.items():
            model = trained(name, order[:FIRST] + subjects, seed, int(steps))
            dice = medisent.evaluate(manifest, model).scores["dice"].mean()
            print(f"Seed {seed}, {name}: {dice:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
