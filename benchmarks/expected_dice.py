"""How well a model predicts its errors, on the test rows of each manifest and of all together.

python -m benchmarks.expected_dice RUN MANIFEST...
"""

import sys

import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import medisent
from medisent.data.manifests.manifest import read_manifest
from medisent.data.orientation import Orientation
from medisent.metrics.segmentation import dice

FAILED = 0.8
#: A slice is wrong if its errors of three voxels' width or more are this share of a structure.
WRONG_SHARE = 0.02


def judge(model, row):
    scan = medisent.read_volume(row.image)
    mask, label = model.segment(scan), medisent.read_label(row.label, like=scan).array
    order, scores, wrong = Orientation.of(scan).order, [], set()
    for name in model.classes.keys() & row.classes.keys():
        found, truth = mask.array == model.classes[name], np.isin(label, row.classes[name])
        scores.append(dice(found, truth))
        wide = ndimage.minimum_filter((found != truth).transpose(order), (3, 3, 1)).sum((0, 1))
        wrong |= set(np.flatnonzero(wide > WRONG_SHARE * truth.sum()) + 1)
    marked = set(mask.doubts[0].slices)
    return {
        "dice": np.nanmean(scores),
        "expected": mask.checks["expected_dice"],
        "flagged": any(flag.startswith("Low expected") for flag in mask.flags),
        "slices": scan.array.shape[order[2]],
        "marked": len(marked),
        "wrong": len(wrong),
        "wrong and marked": len(wrong & marked),
    }


def summarise(title, cases):
    failed = cases["dice"] < FAILED
    print(f"{title}: {len(cases)} scans", cases[["dice", "expected"]].mean().round(3).to_dict())
    print(f"  Spearman {cases['dice'].corr(cases['expected'], method='spearman'):.2f}")
    if failed.nunique() > 1:
        print(f"  AUC for a Dice under {FAILED}: {roc_auc_score(failed, -cases['expected']):.2f}")
    for name, chosen in (("failed", failed), ("other", ~failed)):
        print(f"  Flagged: {cases['flagged'][chosen].sum()} of {chosen.sum()} {name}")
    print(" ", cases[["slices", "marked", "wrong", "wrong and marked"]].sum().to_dict())


def main(run, *manifests):
    model, tables = medisent.load(run), []
    for manifest in manifests:
        rows = [row for row in read_manifest(manifest) if row.split == "test"]
        tables.append(pd.DataFrame(judge(model, row) for row in rows))
        summarise(manifest, tables[-1])
        if {row.phase for row in rows} >= {"ED", "ES"}:
            measures = medisent.evaluate(manifest, model).measures
            measures["held"] = measures["reference"].between(measures["low"], measures["high"])
            measures["width"] = measures["high"] - measures["low"]
            print(measures.groupby("measure").agg({"held": ["sum", "count"], "width": "median"}))
    summarise("Together", pd.concat(tables))


if __name__ == "__main__":
    main(*sys.argv[1:])
