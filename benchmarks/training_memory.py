"""Peak memory of training on ten distinct copies of each row of a manifest. Linux only.

Usage: python benchmarks/training_memory.py MANIFEST [STEPS]
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from medisent import Volume, read_volume
from medisent.data.manifests.manifest import read_manifest
from medisent.io.tables import write_csv


def main(manifest, steps=200):
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        for row in read_manifest(manifest):
            image = read_volume(row.image)
            classes = " ".join(f"{k}={'+'.join(map(str, v))}" for k, v in row.classes.items())
            for copy in range(10):  # equal images would share a place in the cache
                changed = image.array.astype(np.int16)
                changed[0, 0, 0] = len(rows)
                path = Volume(changed, image.affine).save(folder / f"{row.case}_{copy}.nii")
                label = row.label and row.label.resolve()
                rows.append((f"{row.subject}_{copy}", path, label, classes, row.split))
        write_csv(folder / "m.csv", ("subject", "image", "label", "classes", "split"), rows)
        train = [sys.executable, "-m", "medisent", "train", "sdnet", "m.csv", "-o", "run"]
        settings = ["--set", f"training.steps={steps}", "--set", "training.validations=1"]
        subprocess.run(train + settings, cwd=folder, check=True)
        share = json.loads((folder / "run/provenance.json").read_text())["data_share_of_step"]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"{len(rows)} rows: peak memory {peak:.2f} GB; data take {share:.1%} of a step")


if __name__ == "__main__":
    main(*sys.argv[1:])
