"""Segment each site's spinal cord with a U-Net of one other site, before and after harmonising.

    python -m benchmarks.harmonised_spinal SPINAL_MANIFEST FOLDER

Each site is the target in turn. The harmoniser has seen every scan, but no label.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import medisent
from medisent.apps.harmonisation.evaluation import match_histogram, tissue_quantiles
from medisent.data.grid import normalise
from medisent.data.manifests.manifest import read_manifest
from medisent.metrics.segmentation import dice
from medisent.studies.folds import write_rows

HARMONISER = {"training.minutes": 3, "data.validation": 0}
JUDGE = {"training.steps": 300}


def trained(run, bundle, rows, *settings):
    if not run.exists():
        write_rows(manifest := run.with_suffix(".csv"), rows)
        medisent.train(bundle, manifest, run, *settings)
    return medisent.load(run)


def main(manifest, folder):
    rows, found = read_manifest(manifest), []
    model = trained(Path(folder, "harmoniser"), "harmonisation", rows, None, HARMONISER)

    def scaled(row):
        scan = medisent.read_volume(row.image)
        return replace(scan, array=normalise(scan.array, model.settings.data))

    for site in sorted({row.domain for row in rows}):
        at_home = [row for row in rows if row.domain == site]
        judge = trained(Path(folder, site), "unet", at_home, "spinal", JUDGE)
        wanted = np.mean([tissue_quantiles(scaled(row).array) for row in at_home], 0)
        for row in (row for row in rows if row.domain != site):
            scan = scaled(row)
            label = medisent.read_label(row.label, like=scan).array
            versions = {
                "original": scan,
                "histogram matching": replace(scan, array=match_histogram(scan.array, wanted)),
                "harmonised": model.harmonise(row.image, site, origin=row.domain),
            }
            for name, version in versions.items():
                mask = judge.segment(version).array
                overlap = np.mean([dice(mask == value, label == value) for value in (1, 2)])
                found.append((name, site, row.domain, overlap))
    table = pd.DataFrame(found, columns=["scans", "target", "origin", "dice"])
    pairs = table.groupby(["scans", "target", "origin"], as_index=False).mean()
    print(pairs.pivot_table("dice", "scans", "target", margins=True).round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
