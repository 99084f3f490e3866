"""Harmonise phantoms to vendor A, and compare with the same subject as vendor A images it.

python -m benchmarks.harmonisation FOLDER [MINUTES]
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import medisent
from medisent.apps.harmonisation.evaluation import match_histogram, tissue_quantiles
from medisent.data.grid import normalise
from medisent.data.phantoms.heart import cine_phantom, write_phantoms
from medisent.io.resample import resample
from medisent.metrics.similarity import slice_ssim

SUBJECTS, TARGET = 8, "A"


def compare(model, vendors, seeds):
    """Scans of subjects that training never saw, each on a scale of 0 to 1."""

    def scaled(volume):
        return replace(volume, array=normalise(volume.array, model.settings.data))

    known = [scaled(cine_phantom(seed, TARGET, 0)[0]).array for seed in range(SUBJECTS - 1)]
    wanted, found = np.mean(list(map(tissue_quantiles, known)), 0), []
    site = f"vendor {TARGET}"
    for seed in seeds:
        truth = scaled(cine_phantom(seed, TARGET, 0)[0])
        for vendor in vendors:
            plain = scaled(scan := cine_phantom(seed, vendor, 0)[0])
            versions = {
                "original": plain,
                "histogram matching": replace(plain, array=match_histogram(plain.array, wanted)),
                "harmonised": scaled(model.harmonise(scan, site, origin=f"vendor {vendor}")),
                "harmonised, origin unknown": scaled(model.harmonise(scan, site)),
            }
            for name, version in versions.items():
                placed = resample(version, truth.array.shape, truth.affine)
                psnr = -10 * np.log10(np.square(placed - truth.array).mean())
                found.append((name, vendor, psnr, slice_ssim(placed, truth.array, 1).mean()))
    return pd.DataFrame(found, columns=["scans", "vendor", "psnr", "ssim"])


def main(folder, minutes="5"):
    if not (run := Path(folder, "run")).exists():
        manifest = write_phantoms(Path(folder, "data"), subjects=SUBJECTS, held_out="")
        medisent.train("harmonisation", manifest, run, None, {"training.minutes": minutes})
    table = compare(medisent.load(run), "BCD", range(1000, 1010))
    print(table.pivot_table(["psnr", "ssim"], "scans", "vendor", margins=True).round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
