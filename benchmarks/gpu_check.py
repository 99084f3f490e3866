"""All that should be tried first on a CUDA GPU, in about ten minutes.

    python -m benchmarks.gpu_check [DEVICE [SECONDS]]

It runs the `gpu` tests and `benchmarks.gpu_speed`. Then it trains `sdnet` for SECONDS, by default
20, with each of the plan's sizes for a GPU that fits the memory, in 2D and in 3D.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import medisent
from medisent.data.planning.choices.growth import SIZES
from medisent.engine.devices import memory_gb
from tests.helpers import write_rows


def train(folder, size, dims, device, seconds):
    """A noisy ball is larger than the patch, so that the patch has its full size."""
    shape = [size.sides[dims] + 8] * dims + [4] * (3 - dims)
    offsets = np.indices(shape)[:dims] / shape[0] - 0.5
    label = (np.linalg.norm(offsets, axis=0) < 0.25).astype(np.uint8)
    image = label + np.random.default_rng(0).random(shape, np.float32)
    row = {"subject": "a"} | {
        name: medisent.Volume(array, np.eye(4)).save(folder / f"{name}.nii")
        for name, array in (("image", image), ("label", label))
    }
    settings = {
        "data.patch_size": [size.sides[dims]] * dims,
        "data.validation": 0,
        "model.widths": size.widths,
        "model.stem_stride": 1,
        "model.deep_supervision": True,
        "training.batch_size": size.batches[dims],
        "training.minutes": seconds / 60,
    }
    manifest = write_rows(folder / "m.csv", [row])
    run = medisent.train("sdnet", manifest, folder / "run", None, settings, device=device)
    return json.loads((run / "provenance.json").read_text())["steps"]


def main(device="cuda", seconds=20):
    for words in (["pytest", "-qm", "gpu"], ["benchmarks.gpu_speed", device, str(seconds)]):
        subprocess.run([sys.executable, "-m", *words], check=False)
    for size in (each for each in SIZES if each.memory_gb <= memory_gb(torch.device(device))):
        for dims in (2, 3):
            torch.cuda.reset_peak_memory_stats()
            with tempfile.TemporaryDirectory() as folder:
                steps = train(Path(folder), size, dims, device, float(seconds))
            peak = torch.cuda.max_memory_allocated() / 1e9
            print(f"The plan for {size.memory_gb} GB, in {dims}D: {steps} steps, in {peak:.1f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
