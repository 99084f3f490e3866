"""What SDNet's split costs in Dice beside `unet`, and how well its decoder draws the test scans.

    python -m benchmarks.sdnet MANIFEST FOLDER MINUTES [--seeds 0 1 2] [--bundles unet sdnet]

Both bundles get the same minutes, and no other setting but an optional `--recipe`. Finished runs
in FOLDER are reused.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import medisent
from medisent.apps.segmentation.sdnet.swaps import swap_scores
from medisent.data.manifests.manifest import read_manifest
from medisent.evaluation.patches import sample_patches
from medisent.inference.inputs import inputs_of_rows


def scores(manifest, run):
    model = medisent.load(run, overrides={"model.flags": False})
    dice = medisent.evaluate(manifest, model).scores.groupby("class")["dice"].mean().mean()
    found = {"steps": json.loads((run / "provenance.json").read_text())["steps"], "dice": dice}
    if hasattr(model.network, "style_encoder"):
        inputs = inputs_of_rows(read_manifest(manifest), model.channels, "test")
        test = sample_patches(inputs, model, "Reading scans")
        no_classifier = test._replace(inputs=[])
        found |= swap_scores(model.network, no_classifier, test)["decoder"]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("folder", type=Path)
    parser.add_argument("minutes", type=float)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--bundles", nargs="+", default=["unet", "sdnet"])
    parser.add_argument("--recipe")
    given, rows = parser.parse_args(), {}
    for seed in given.seeds:
        for bundle in given.bundles:
            run = given.folder / f"{bundle}_{seed}"
            if not (run / "provenance.json").exists():
                overrides = {"training.minutes": given.minutes, "training.seed": seed}
                medisent.train(bundle, given.manifest, run, given.recipe, overrides)
            rows[bundle, seed] = scores(given.manifest, run)
    table = pd.DataFrame(rows).T.astype(float).dropna(axis=1, how="all")
    print(table.round(4).to_string(), table.groupby(level=0).mean().round(4).to_string(), sep="\n")


if __name__ == "__main__":
    main()
