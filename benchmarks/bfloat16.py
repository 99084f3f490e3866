"""What bfloat16 changes: the Dice after training in it, and the masks at inference.

    python -m benchmarks.bfloat16 MANIFEST BUNDLE STEPS SEED...
    python -m benchmarks.bfloat16 MANIFEST RUN

The first form trains in each precision, and compares the last run's masks as the second does.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import medisent
from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import read_manifest
from medisent.metrics.segmentation import dice

PRECISIONS = "float32", "bfloat16"


def agreement(manifest, run):
    models = [medisent.load(run, overrides={"model.precision": name}) for name in PRECISIONS]
    scores, reader = [], RowReader()
    for scan in models[0].inputs(read_manifest(manifest), "test", None):
        exact, quick = (model.segment(scan.read(reader)).array for model in models)
        scores += [dice(exact == value, quick == value) for value in models[0].classes.values()]
    print(
        f"Dice between the precisions: mean {np.nanmean(scores):.4f}, least {np.nanmin(scores):.4f}"
    )


def main(manifest, bundle, steps=None, *seeds):
    if steps is None:
        return agreement(manifest, bundle)
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            for precision in PRECISIONS:
                settings = {
                    "training.steps": steps,
                    "training.seed": seed,
                    "training.validations": 1,
                }
                settings |= {"training.precision": precision, "data.cache_dir": f"{folder}/cache"}
                run = medisent.train(
                    bundle, manifest, Path(folder, seed + precision), None, settings
                )
                score = medisent.evaluate(manifest, run).scores.dice.mean()
                print(f"Seed {seed}, trained in {precision}: test Dice {score:.4f}", flush=True)
        return agreement(manifest, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
