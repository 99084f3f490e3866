"""Dice against training time, for `unet` and for the real nnU-Net, on one folder and one split.

    python -m benchmarks.nnunet MANIFEST FOLDER --configuration 2d --minutes 1 5 20 60

It installs `nnunetv2` into FOLDER/venv, and exports the manifest's split in nnU-Net's layout. Both
programs then train on that folder, with the same cores and precision, and their masks of the test
scans are scored alike. Each finished budget is added to FOLDER/results.csv, so a repeat carries on.
FOLDER/curve.png draws them. With `--device cuda`, both use the GPU, each in its own mixed
precision; give that comparison a FOLDER of its own.

nnU-Net is built for hours on a GPU. Its learning-rate schedule is shortened to each budget, and
its planning and preprocessing are not counted; medisent's are.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import torch

import medisent
from benchmarks.nnunet_curves import NAMES, draw
from medisent.data.manifests.importers.write import write_manifest
from medisent.engine.devices import uses_bfloat16
from medisent.studies.study import export

#: Installed without their dependencies, since those include torchvision.
NNUNET = "nnunetv2==2.8.1", "dynamic-network-architectures"
DEPENDENCIES = (
    "acvl-utils>=0.2.6,<0.3", "batchgenerators", "batchgeneratorsv2", "blosc2", "einops",
    "graphviz", "imagecodecs", "requests", "seaborn", "tqdm", "yacs",
)  # fmt: skip


def install(venv):
    """Return the `bin` of an environment that has nnU-Net, on top of this one's packages."""
    if not (venv / "bin/nnUNetv2_train").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        (packages,) = venv.glob("lib/*/site-packages")
        (packages / "project.pth").write_text(sysconfig.get_path("purelib"))
        pip = [venv / "bin/pip", "install", "-q"]
        subprocess.run([*pip, f"torch=={torch.__version__}", *DEPENDENCIES], check=True)
        subprocess.run([*pip, "--no-deps", *NNUNET], check=True)
    return venv / "bin"


def exported(manifest, folder):
    """Return the data set's folder, and its manifest with the validation subjects marked."""
    if not (folder / "nnunet").exists():
        (design := folder / "split.yaml").write_text("protocol: official\nmethods: [unet]\n")
        export(design, manifest, folder, {}, None, overwrite=False)
    (dataset,) = (folder / "nnunet").iterdir()
    write_manifest("nnunet", dataset, rows := folder / "scans.csv", columns={}, overwrite=True)
    table = pd.read_csv(rows, dtype=str)
    (split,) = json.loads((dataset / "splits_final.json").read_text())
    for name, cases in split.items():
        table.loc[table["case"].isin(cases), "split"] = name
    table.to_csv(rows, index=False)
    return dataset, rows


def medisent_masks(dataset, rows, place, minutes, device):
    """Train `unet` with no settings, segment the test scans, and return the number of steps."""
    budget = {"training.minutes": minutes}
    run = medisent.train("unet", rows, place / "run", None, budget, device=device)
    command = ["segment", dataset / "imagesTs", "-o", place / "masks", "--model", run]
    subprocess.run([sys.executable, "-m", "medisent", *command, "--device", device], check=True)
    return json.loads((run / "provenance.json").read_text())["steps"]


def nnunet_masks(programs, dataset, place, minutes, configuration, device):
    """Do the same with nnU-Net, whose prediction averages mirrored views by default."""
    raw = dataset.parent
    prepared = raw.with_name("preprocessed")
    paths = {"nnUNet_raw": raw, "nnUNet_preprocessed": prepared, "nnUNet_results": place / "run"}
    environment = os.environ | {name: str(path) for name, path in paths.items()}

    def run(*command, workers=0):
        variables = environment | {"nnUNet_n_proc_DA": str(workers), "nnUNet_compile": "false"}
        subprocess.run([programs / command[0], *map(str, command[1:])], env=variables, check=True)

    if not (splits := prepared / dataset.name / "splits_final.json").exists():
        processes = "-np", 1, "-npfp", 1
        run("nnUNetv2_plan_and_preprocess", "-d", 501, "-c", configuration, *processes, workers=1)
        shutil.copy(dataset / splits.name, splits)
    trainer = Path(__file__).with_name("nnunet_training.py")
    threads = torch.get_num_threads()
    precision = "bfloat16" if uses_bfloat16("auto", torch.device("cpu")) else "float32"
    files = dataset / "imagesTs", place
    arguments = configuration, minutes, device, threads, precision, *files
    run("python", "-P", trainer, *arguments, workers=0 if device == "cpu" else threads)
    return int((place / "steps.txt").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--configuration", default="2d", choices=["2d", "3d_fullres"])
    parser.add_argument("--minutes", nargs="+", type=float, default=[1, 5, 20, 60])
    parser.add_argument("--programs", nargs="+", choices=list(NAMES), default=list(NAMES))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--venv", type=Path, help="An environment to share between data sets.")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    programs = install((given.venv or given.folder / "venv").absolute())
    dataset, rows = exported(given.manifest, given.folder)
    results = given.folder / "results.csv"
    if not results.exists():
        results.write_text("program,minutes,cores,steps,dice\n")
    for minutes, name in itertools.product(given.minutes, given.programs):
        if len(pd.read_csv(results).query("program == @name and minutes == @minutes")):
            continue
        shutil.rmtree(place := given.folder / f"{name}_{minutes:g}", ignore_errors=True)
        if name == "medisent":
            steps = medisent_masks(dataset, rows, place, minutes, given.device)
        else:
            options = given.configuration, given.device
            steps = nnunet_masks(programs, dataset, place, minutes, *options)
        evaluation = medisent.evaluate(given.manifest, masks=place / "masks")
        if evaluation.failures:
            sys.exit(f"Some masks of {place} could not be scored: {evaluation.failures}")
        dice = evaluation.scores.groupby("class")["dice"].mean().mean()
        with results.open("a") as table:
            print(name, minutes, torch.get_num_threads(), steps, f"{dice:.6f}", sep=",", file=table)
    draw(given.folder / "curve.png", [given.folder])
    print(pd.read_csv(results).to_string(index=False))


if __name__ == "__main__":
    main()
