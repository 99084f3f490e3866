"""cardiac_cine by class, phase and diagnosis; under turns and gains; and how well it flags.

    python -m benchmarks.cardiac_quality ACDC SUNNYBROOK EMIDEC LGG

Each is a manifest, whose test rows are used.
"""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import medisent
from medisent.data.manifests.manifest import read_manifest
from medisent.metrics.segmentation import dice

#: A case is good from this mean Dice on, and has failed below the other.
GOOD, FAILED = 0.88, 0.85


def turned(array, order):
    return ndimage.rotate(array, 30, order=order)


#: Changes of the voxels alone. A header that changed with them would undo the first three.
CHANGES = {
    "none": lambda array, order: array,
    "quarter turn": lambda array, order: np.rot90(array),
    "half turn": lambda array, order: np.rot90(array, 2),
    "mirrored": lambda array, order: array[::-1],
    "turned by 30 degrees": turned,
    "intensities times 37, plus 100": lambda array, order: array * 37.0 + 100 if order else array,
}


def scans(manifest):
    for row in read_manifest(manifest):
        if row.split == "test":
            yield row, medisent.read_volume(row.image)


def kinds(flags):
    return dict(Counter(flag.split(":")[0] for of_scan in flags for flag in of_scan if flag))


def accuracy(model, manifest):
    result = medisent.evaluate(manifest, model)
    groups = {row.case: row.attributes.get("group") for row in read_manifest(manifest)}
    scores = result.scores.assign(group=result.scores["case"].map(groups))
    print(result.summary.round(3).to_string(), result.agreement.round(1).to_string(), sep="\n")
    for key in ("phase", "group"):
        table = scores.pivot_table("dice", key, "class")
        if len(table):
            print(table.assign(mean=table.mean(axis=1)).round(3))
    flags = result.flags
    print(flags.sort_values("dice").head(8).round(3).to_string(max_colwidth=70))
    good = flags[flags["dice"] >= GOOD]
    for name, chosen in (("all", flags), ("good", good)):
        found = kinds(chosen["flags"].str.split(" | ", regex=False))
        print(f"Flagged, of {name} {len(chosen)}: {(chosen['flag_count'] > 0).sum()}", found)
    return flags


def ranking(flags):
    failed = flags["dice"] < FAILED
    print(
        f"{failed.sum()} of {len(flags)} failed; flagged:",
        (failed & flags["flag_count"].gt(0)).sum(),
    )
    signs = {"flag_count": 1, "style_distance": 1, "restyled_dice": -1, "expected_dice": -1}
    for name, sign in signs.items():
        risk = sign * flags[name]
        rho = risk.corr(-flags["dice"], method="spearman")
        print(
            f"  {name}: area under the ROC curve {roc_auc_score(failed, risk):.2f}, rho {rho:.2f}"
        )


def offsets(model, manifest):
    """Where the labelled cavity lies beside the predicted one, in voxels, and how large it is."""
    shifts, ratios = [], []
    for row, scan in scans(manifest):
        label = np.isin(medisent.read_label(row.label, like=scan).array, row.classes["lv"])
        found = model.segment(scan).array == model.classes["lv"]
        ratios.append(found.sum() / label.sum())
        for z in np.flatnonzero(label.any((0, 1)) & found.any((0, 1))):
            shifts.append(np.subtract(*(ndimage.center_of_mass(m[..., z]) for m in (label, found))))
    print(f"Median offset {np.median(shifts, 0).round(2)}; size {np.median(ratios):.2f} times")


def steadiness(model, manifest):
    rows = []
    for row, scan in scans(manifest):
        label, scores = medisent.read_label(row.label, like=scan).array, {}
        for name, change in CHANGES.items():
            mask = model.segment(replace(scan, array=change(scan.array.astype(float), 3))).array
            truth = change(label, 0)
            pairs = ((mask == v, truth == row.classes[n][0]) for n, v in model.classes.items())
            scores[name] = np.mean([dice(*pair) for pair in pairs])
        rows.append(scores)
    print(pd.DataFrame(rows).mean().round(4).to_string())


def main(acdc, sunnybrook, *others):
    model = medisent.load("cardiac_cine")
    accuracy(model, acdc)
    ranking(accuracy(model, sunnybrook))
    unchecked = medisent.load("cardiac_cine", overrides={"model.flags": False})
    for manifest in (acdc, sunnybrook):
        offsets(unchecked, manifest)
    steadiness(unchecked, acdc)
    for manifest in others:
        flags = [model.segment(scan).flags for _, scan in scans(manifest)]
        print(f"{manifest}: {sum(map(bool, flags))} of {len(flags)} are flagged", kinds(flags))


if __name__ == "__main__":
    main(*sys.argv[1:])
