"""SDNet on the spinal sites: federated, pooled, and at each site alone.

    python -m benchmarks.federated MANIFEST FOLDER

Each site is one person, so two whole sites are kept back to test on. The pooled run takes as many
steps as all sites together, and a site alone as many as it does in the federation.
"""

import sys
from dataclasses import replace
from pathlib import Path

import medisent
from medisent.data.manifests.manifest import read_manifest
from medisent.federation.launch import federate
from medisent.studies.folds import write_rows

TESTED, ROUNDS, STEPS = ("Juntendo", "UCL"), 20, 20


def main(manifest, folder):
    rows = read_manifest(manifest)
    rows = [replace(row, split="test" if row.domain in TESTED else "train") for row in rows]
    write_rows(manifest := folder / "manifest.csv", rows)

    def show(name, run):
        means = medisent.evaluate(manifest, run).scores.groupby("domain")["dice"].mean()
        print(f"{name}: {means.mean():.3f}", means.round(3).to_dict(), flush=True)

    def train(name, scans, steps):
        show(
            name, medisent.train("sdnet", scans, folder / name, "spinal", {"training.steps": steps})
        )

    for share in ("all", "anatomy"):
        plan = {"federation.rounds": ROUNDS, "federation.steps": STEPS, "federation.share": share}
        runs = federate("sdnet", manifest, folder / share, "spinal", plan)
        show(f"federated, sharing {share}", runs[0])
    train("pooled", manifest, len(runs) * ROUNDS * STEPS)
    for run in runs:
        train(run.parent.name, run.parent / "manifest.csv", ROUNDS * STEPS)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
