"""This checkout's speed and memory beside another's, each as whole processes, in turns.

    python -m benchmarks.against_checkout OTHER cine DICOM_FOLDER
    python -m benchmarks.against_checkout OTHER large [CLASSES [SLICES]]
    python -m benchmarks.against_checkout OTHER train MANIFEST BUNDLE

OTHER is a checkout such as `git worktree add ../other db3ebfb` makes. `large` segments 512 x 512
slices with a default 3D `sdnet`, which OTHER has trained for a few steps. `train` has 1,000 steps,
and counts the time from the first to the last, without reading the scans.
"""

import csv
import shutil
import statistics
import sys
import tempfile
from contextlib import chdir
from multiprocessing import Process
from pathlib import Path

from benchmarks.cardiac_speed import process

HERE = Path(__file__).resolve().parents[1]


def write_stripes(folder, classes, slices):
    """Every class lies all over the body, which is the most work that a mask can be."""
    import numpy as np

    import medisent
    from tests.helpers import write_rows

    def volumes(shape):
        x, y, _ = np.ogrid[: shape[0], : shape[1], :1]
        inside = np.hypot(x / shape[0] - 0.5, y / shape[1] - 0.5) < 0.45
        label = np.broadcast_to(inside * (1 + x // 4 % classes), shape).astype(np.uint8)
        noise = np.random.default_rng(0).integers(40, size=shape, dtype=np.int16)
        image = noise + label * np.int16(50) + np.int16(400) * (label > 0)
        return (medisent.Volume(array, np.eye(4)) for array in (image, label))

    image, label = volumes((96, 96, 48))
    row = {"image": image.save(folder / "a.nii"), "label": label.save(folder / "b.nii")}
    write_rows(folder / "m.csv", [{"subject": "a"} | row])
    next(volumes((512, 512, slices))).save(folder / "large.nii")


def run(checkout, output, *words):
    """`python -m` takes the package from the working directory."""
    shutil.rmtree(output, ignore_errors=True)
    with chdir(checkout):
        seconds, memory = process("medisent", *words, "-o", output, "--device", "cpu")
    if (history := Path(output, "history.csv")).exists():
        rows = list(csv.DictReader(history.read_text().splitlines()))
        print(f"  {checkout}: {seconds:.1f} s as a whole process")
        seconds = float(rows[-1]["seconds"]) - float(rows[0]["seconds"])
    return seconds, memory


def command(other, folder, task, *given):
    """Return the task's command, and how often to repeat it."""
    if task == "cine":
        return ["segment", Path(given[0]).absolute()], 9
    if task == "train":
        return [
            "train",
            given[1],
            Path(given[0]).absolute(),
            "--set=training.steps=1000",
            "--set=training.validations=1",
        ], 2
    sizes = [*map(int, given), *(12, 300)[len(given) :]]
    child = Process(target=write_stripes, args=(folder, *sizes))  # this process must stay small
    child.start()
    child.join()
    settings = "model.spatial_dims=3", "data.validation=0", "training.steps=30"
    run(
        other, folder / "run", "train", "sdnet", folder / "m.csv", *(f"--set={s}" for s in settings)
    )
    return ["segment", folder / "large.nii", "--model", folder / "run"], 1


def main(other, task, *given):
    with tempfile.TemporaryDirectory() as name:
        words, repeats = command(other, Path(name), task, *given)
        turns = [[run(at, f"{name}/out", *words) for at in (other, HERE)] for _ in range(repeats)]
    theirs, ours = (
        [*map(statistics.median, zip(*side, strict=True))] for side in zip(*turns, strict=True)
    )
    print(f"{task}: {ours[0]:.1f} s in {ours[1]:.2f} GB, against {theirs[0]:.1f} s in ", end="")
    print(f"{theirs[1]:.2f} GB: {theirs[0] / ours[0]:.2f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
