"""Train on nnU-Net's folders, segment `imagesTs`, and ask nnU-Net's evaluator for the Dice.

    python -m benchmarks.nnunet_round_trip FOLDER [VENV]

One synthetic data set has two channels, and the other has regions. Both have an ignore label.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import medisent
from benchmarks.nnunet import install
from tests.helpers import TRAINED
from tests.nnunet_folders import write_dataset

SETS = {"Dataset001_channels": {"channels": ("T1", "T2")}, "Dataset002_regions": {"regions": True}}


def main(folder, venv=None):
    folder = Path(folder).absolute()
    programs = install(Path(venv or folder / "venv").absolute())
    (plans := folder / "plans.json").parent.mkdir(parents=True, exist_ok=True)
    plans.write_text(json.dumps({"image_reader_writer": "SimpleITKIO"}))
    for name, kind in SETS.items():
        dataset, masks = write_dataset(folder / name, tests=4, **kind), folder / f"{name}_masks"
        overrides = TRAINED | {"training.steps": 100}
        run = medisent.train("unet", dataset, folder / f"{name}_run", None, overrides)
        segment = "segment", dataset / "imagesTs", "-o", masks, "--model", run
        subprocess.run([sys.executable, "-m", "medisent", *segment], check=True)
        options = "-djfile", dataset / "dataset.json", "-pfile", plans, "-np", "1"
        evaluator = programs / "nnUNetv2_evaluate_folder"
        subprocess.run([evaluator, dataset / "labelsTs", masks, *options], check=True)
        summary = json.loads((masks / "summary.json").read_text())
        theirs = [
            scores["Dice"] for scores in (*summary["mean"].values(), summary["foreground_mean"])
        ]
        ours = medisent.evaluate(dataset, run).summary["dice"].to_numpy()
        print(name, "nnU-Net:", np.round(theirs, 6), "medisent:", ours.round(6))
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


if __name__ == "__main__":
    main(*sys.argv[1:])
