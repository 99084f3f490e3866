"""One round of segmenting, correcting and fine-tuning, scored on a manifest's test subjects.

Usage: python -m benchmarks.correction_loop MANIFEST FOLDER [STEPS [SEED]]

Three training subjects are labelled at first. The data set's own labels stand in for a person's
corrections of the two cases at the top of the index. The control is fine-tuned for as many steps,
on the first three alone. Fine-tuning gets half of the steps.
"""

import re
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path

import pandas as pd

import medisent
from medisent.cli.main import main as command_line


def command(*words):
    with suppress(SystemExit):
        command_line(list(map(str, words)))


def main(manifest, steps=2000, seed=0):
    scans = pd.read_csv(manifest, dtype=str).query("split == 'train'")
    for column in ("image", "label"):
        scans[column] = [manifest.parent / name for name in scans[column]]
    is_first = scans.subject.isin(scans.subject.drop_duplicates().sample(3, random_state=seed))
    scans[is_first].to_csv("first.csv", index=False)
    scans[~is_first].drop(columns=["label", "classes"]).to_csv("cohort.csv", index=False)
    command("train", "unet", "first.csv", "-o", "run", "--set", f"training.steps={steps}")
    command("segment", "cohort.csv", "-o", "results", "--model", "run")
    labels = {
        image.name.partition(".")[0]: label
        for image, label in zip(scans.image, scans.label, strict=True)
    }
    for case in re.findall(r'\.html">(.*?)</a>', Path("results/index.html").read_text())[:2]:
        shutil.copyfile(labels[case], f"results/{case}.nii.gz")
    command("measure", "results")
    command("manifest", "results", "results", "-o", "corrected.csv")
    for name, manifests in (("tuned", ["first.csv", "corrected.csv"]), ("control", ["first.csv"])):
        command("train", "run", *manifests, "-o", name, "--set", f"training.steps={steps // 2}")
    for name in ("run", "control", "tuned"):
        scores = medisent.evaluate(manifest, name).scores
        print(
            f"{name}: Dice {scores.dice.mean():.3f} over {scores.subject.nunique()} test subjects"
        )


if __name__ == "__main__":
    given, folder = Path(sys.argv[1]).absolute(), Path(sys.argv[2])
    folder.mkdir(parents=True)
    with chdir(folder):
        main(given, *map(int, sys.argv[3:]))
