"""Score registration on real pairs with known transforms, beside elastix and ANTs.

    python -m benchmarks.registration DATA OUT [--methods medisent elastix ants RUN] ...

DATA holds the folders `ms`, `lgg`, `sarcoma` and `openkbp`, each with a `manifest.csv`. Each
method's scores are kept in OUT, and the tables cover all that is there. Set OMP_NUM_THREADS and
ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS to 1: times are CPU seconds of the registration alone.

The error is the mean distance from the true transform, in the body and where both scans have it.
A result fails if it is over 5 mm off, or over 1 mm worse than the headers, flagged or not.
"""

import argparse
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import SimpleITK as sitk

import medisent
from benchmarks.registration_pairs import pairs, scored_region, warped_limbs
from medisent import Volume
from medisent.io.resample import resample

FAILED_MM, WORSE_MM = 5, 1
PEERS = "elastix", "ants"


@contextmanager
def peer(name, python):
    """Yield a function from a pair to the peer's field, its seconds, and no flags."""
    with tempfile.TemporaryDirectory() as folder:
        command = [python, Path(__file__).with_name("registration_peers.py"), name, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

        def register(pair):
            for role, scan in (("moving", pair.moving), ("fixed", pair.fixed)):
                plain = Volume(scan.array.astype(np.float32), scan.affine)
                plain.save(Path(folder, f"{role}.nii"), overwrite=True)
            print(file=process.stdin, flush=True)
            seconds = float(next(n for n in process.stdout if n.startswith("seconds")).split()[1])
            if np.isnan(seconds):
                return None, seconds, ()
            field = sitk.GetArrayFromImage(sitk.ReadImage(Path(folder, "field.nii")))
            return field.transpose(2, 1, 0, 3) * [-1, -1, 1], seconds, ()

        with subprocess.Popen(command, **pipes) as process:
            yield register


@contextmanager
def ours(name):
    """As `peer`, with no model or with the run in the folder `name`."""
    align = medisent.register if name == "medisent" else medisent.load(name).register

    def register(pair):
        began = time.process_time()
        found = align(pair.moving, pair.fixed)
        return found.displacement_mm, time.process_time() - began, found.flags

    yield register


def score(pair, field, seconds, flags):
    row = {"group": pair.group, "name": pair.name, "seconds": seconds, "flagged": bool(flags)}
    if pair.truth is None:
        return row
    region = scored_region(pair)
    row["before_mm"], row["error_mm"] = np.linalg.norm(pair.truth[region], axis=-1).mean(), np.inf
    if field is not None:
        row["error_mm"] = np.linalg.norm((field - pair.truth)[region], axis=-1).mean()
        if pair.tumour is not None:
            grid = pair.fixed.array.shape, pair.fixed.affine
            tumour = Volume(pair.tumour.array > 0, pair.tumour.affine)
            row["tumour_ratio"] = resample(tumour, *grid, field).sum() / tumour.array.sum()
    return row


def summary(scores):
    related = scores.dropna(subset="error_mm")
    worse = related.error_mm > related.before_mm + WORSE_MM
    failed = worse | (related.error_mm > FAILED_MM)
    return {
        "pairs": len(scores),
        "before_mm": related.before_mm.median(),
        "median_mm": related.error_mm.median(),
        "mean_mm": related.error_mm.mean(),
        "worst_mm": related.error_mm.max(),
        "failed": failed.sum(),
        "failed_unflagged": (failed & ~related.flagged).sum(),
        "worse_unflagged": (worse & ~related.flagged).sum(),
        "good_flagged": (~failed & related.flagged).sum(),
        "flagged": scores.flagged.sum(),
        "tumour_off_percent": 100
        * (scores.get("tumour_ratio", pd.Series([np.nan])) - 1).abs().max(),
        "seconds": scores.seconds.mean(),
    }


def print_tables(folder):
    methods = {path.stem: pd.read_csv(path, index_col=[0, 1]) for path in folder.glob("*.csv")}
    tables = {
        name: {group: summary(rows) for group, rows in scores.groupby("group", sort=False)}
        | {"all": summary(scores)}
        for name, scores in methods.items()
    }
    for name, scores in methods.items():
        if name != "medisent" and "medisent" in methods:
            tables[name]["medisent on these"] = summary(methods["medisent"].loc[scores.index])
        print(f"\n{name}\n{pd.DataFrame(tables[name]).T.round(2).to_string()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--use", choices=["tune", "report"], default="report")
    parser.add_argument("--methods", nargs="*", default=["medisent"], help="or a run's folder")
    parser.add_argument("--python", help="of an environment with itk-elastix and antspyx")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth pair")
    parser.add_argument("--only", default="", help="take only pairs with this in group or name")
    parser.add_argument(
        "--limbs", nargs=2, metavar=("MOVING", "FIXED"), help="take warped sarcoma scans instead"
    )
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    source = given.data, given.use
    found = warped_limbs(*source, *given.limbs) if given.limbs else pairs(*source)
    chosen = [pair for pair in found if given.only in f"{pair.group} {pair.name}"]
    for name in given.methods:
        rows = []
        with peer(name, given.python) if name in PEERS else ours(name) as register:
            for pair in chosen[:: given.every]:
                if pair.truth is not None or name not in PEERS:  # a peer has no flag to raise
                    rows.append(score(pair, *register(pair)))
                    pd.DataFrame(rows).to_csv(given.out / f"{Path(name).name}.csv", index=False)
    print_tables(given.out)


if __name__ == "__main__":
    main()
