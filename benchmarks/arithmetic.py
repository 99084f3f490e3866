"""Do mixed scans help with a diagnosis that only one training patient has?

python -m benchmarks.arithmetic ACDC_MANIFEST FOLDER [SEED...]

Runs that are in the folder already are not trained again.
"""

import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd

import medisent
from medisent.data.manifests.classes import classes_text
from medisent.data.manifests.manifest import read_manifest
from medisent.studies.folds import write_rows

RARE, EACH, MINUTES = "HCM", 6, 4


def patients(rows, group, count):
    members = [row for row in rows if row.split == "train" and row.attributes["group"] == group]
    chosen = sorted({row.subject for row in members})[:count]
    return [row for row in members if row.subject in chosen]


def mixes(run, healthy, rare, folder):
    """Each healthy heart gets the rare patient's left ventricle and wall, phase by phase."""
    model, donors = medisent.load(run), {row.phase: row for row in rare}
    for row in healthy:
        donor, name = donors[row.phase], f"mixed_{row.case}"
        given = {"labels": (row.label, donor.label), "label_classes": classes_text(row.classes)}
        image, label = medisent.mix(model, row.image, donor.image, "myo,lv", **given)
        yield replace(
            row,
            subject=f"mixed_{row.subject}",
            case=name,
            image=image.save(folder / f"{name}.nii.gz", overwrite=True),
            label=label.save(folder / f"{name}_gt.nii.gz", overwrite=True),
            classes={key: (value,) for key, value in model.classes.items()},
        )


def main(manifest, folder, *seeds):
    rows, folder, found = read_manifest(manifest), Path(folder), []
    groups = {row.subject: row.attributes["group"] for row in rows}
    rare, healthy = patients(rows, RARE, 1), patients(rows, "NOR", EACH)
    common = [r for g in sorted(set(groups.values()) - {RARE}) for r in patients(rows, g, EACH)]
    for seed in seeds or ["0"]:
        first = folder / f"nothing_{seed}"
        for name in ("nothing", "copies", "mixes"):
            if not (run := folder / f"{name}_{seed}").exists():
                added = []
                if name == "copies":
                    added = [
                        replace(r, subject=f"copy{n}", case=f"copy{n}_{r.case}")
                        for n in range(EACH)
                        for r in rare
                    ]
                elif name == "mixes":
                    added = list(mixes(first, healthy, rare, folder / f"scans_{seed}"))
                write_rows(listed := folder / f"{name}_{seed}.csv", common + rare + added)
                given = {"training.minutes": MINUTES, "training.seed": seed}
                medisent.train("sdnet", listed, run, "acdc", given | {"data.validation": 0})
            scores = medisent.evaluate(manifest, run, split="test").scores
            found.append(scores.assign(added=name, rare=scores["subject"].map(groups) == RARE))
    table = pd.concat(found)
    print(table.pivot_table("dice", ["rare", "added"], "class", margins=True).round(3))
    each = table[table["rare"]].pivot_table("dice", "subject", "added")
    for name in ("nothing", "copies"):
        gain = each["mixes"] - each[name]
        print(f"mixes - {name}: {gain.mean():+.3f}, standard error {gain.sem():.3f}, n {len(gain)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
