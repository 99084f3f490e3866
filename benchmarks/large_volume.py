"""Time and peak memory of `medisent segment` with a 3D model, as volumes grow to 512 x 512 x 400.

    python -m benchmarks.large_volume [CLASSES]

The model has the default size, and has learnt a few steps on bright slabs, so it finds something.
"""

import sys
import tempfile
from multiprocessing import Process
from pathlib import Path

from benchmarks.cardiac_speed import process

DEPTHS = (100, 200, 400)


def prepare(folder, classes):
    import numpy as np

    import medisent
    from tests.helpers import write_rows

    def volume(shape):
        x, y, _ = np.ogrid[: shape[0], : shape[1], :1]
        inside = np.hypot(x / shape[0] - 0.5, y / shape[1] - 0.5) < 0.45
        label = np.broadcast_to(inside * (1 + x // 4 % classes), shape).astype(np.uint8)
        noise = np.random.default_rng(0).integers(40, size=shape, dtype=np.int16)
        image = noise + label * np.int16(50) + np.int16(400) * (label > 0)
        return (medisent.Volume(array, np.eye(4)) for array in (image, label))

    image, label = volume((96, 96, 48))
    row = {
        "subject": "a",
        "image": image.save(folder / "a.nii"),
        "label": label.save(folder / "b.nii"),
    }
    settings = {"model.spatial_dims": 3, "data.validation": 0, "training.steps": 30}
    medisent.train("sdnet", write_rows(folder / "m.csv", [row]), folder / "run", None, settings)
    for depth in DEPTHS:
        next(volume((512, 512, depth))).save(folder / f"{depth}.nii")


def main(classes=3):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        child = Process(target=prepare, args=(folder, int(classes)))  # this one must stay small
        child.start()
        child.join()
        for depth in DEPTHS:
            given = folder / f"{depth}.nii", "--model", folder / "run", "-o", folder / "masks"
            seconds, memory = process("medisent", "segment", *given, "--device", "cpu")
            each = seconds / (512 * 512 * depth / 1e6)
            print(f"512 x 512 x {depth}: {seconds:.0f} s, {each:.2f} a megavoxel, {memory:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
