"""How well the flag `Cut stack` tells ACDC's whole stacks from those with slices taken off.

    python -m benchmarks.cut_stacks MANIFEST test    # segments each cut scan anew
    python -m benchmarks.cut_stacks MANIFEST fit     # prints `coverage.CUT`

A cut takes two or three slices of the label at ED off one end. The fit uses no test patient.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
from sklearn.linear_model import LogisticRegression

import medisent
from medisent.apps.cardiac.coverage import cut_flags, end_signs
from medisent.data.manifests.manifest import read_manifest

ENDS = "base", "apex"
#: The share of whole stacks that the fit may flag.
FALSE_ALARMS = 0.1


def patients(manifest, *, test):
    """Yield each patient's ED and ES, and the slices of the whole stack and of each cut."""
    rows = defaultdict(dict)
    for row in read_manifest(manifest):
        if (row.split == "test") == test:
            rows[row.subject][row.phase] = row
    for phases in rows.values():
        scans = [medisent.read_volume(phases[phase].image) for phase in ("ED", "ES")]
        drawn = np.flatnonzero(medisent.read_volume(phases["ED"].label).array.any((0, 1)))
        cuts = [("whole", slice(None))]
        for count in (2, 3):
            cuts += [
                ("base", slice(drawn[0] + count, None)),
                ("apex", slice(drawn[-1] + 1 - count)),
            ]
        yield scans, cuts


def part(volume, slices):
    return replace(volume, array=volume.array[:, :, slices])


def fit(manifest, model):
    signs = defaultdict(list)
    for scans, cuts in patients(manifest, test=False):
        for mask in map(model.segment, scans):
            for kind, slices in cuts:
                signs[kind].append(end_signs(part(mask, slices)))
    scores, weights = {}, {}
    for end in ENDS:
        whole, cut = ([found[end] for found in signs[kind]] for kind in ("whole", end))
        is_cut = [False] * len(whole) + [True] * len(cut)
        weights[end] = LogisticRegression(C=30).fit([*whole, *cut], is_cut).coef_[0].round(1)
    for kind, found in signs.items():
        scores[kind] = np.array(
            [[of_stack[end] @ weights[end] for end in ENDS] for of_stack in found]
        )

    def flagged(kind, limits):
        return (scores[kind] > limits).any(1).mean()

    candidates = np.quantile(scores["whole"], np.linspace(0.9, 1, 21), 0).round(1).T
    allowed = [pair for pair in product(*candidates) if flagged("whole", pair) <= FALSE_ALARMS]
    limits = max(allowed, key=lambda pair: sum(flagged(end, pair) for end in ENDS))
    for end, limit in zip(ENDS, limits, strict=True):
        print(f'"{end}": ({weights[end].tolist()}, {limit}),')
    print({kind: f"{flagged(kind, limits):.1%}" for kind in scores})


def test(manifest, model):
    single, both = defaultdict(list), defaultdict(list)

    def is_flagged(flags):
        return any(flag.startswith("Cut stack") for flag in flags)

    for scans, cuts in patients(manifest, test=True):
        for kind, slices in cuts:
            masks = [model.segment(part(scan, slices)) for scan in scans]
            single[kind] += [is_flagged(mask.flags) for mask in masks]
            both[kind].append(is_flagged(cut_flags(list(map(end_signs, masks)))))
    for kind in single:
        print(f"{kind}: {sum(single[kind])} of {len(single[kind])} single frames, ", end="")
        print(f"{sum(both[kind])} of {len(both[kind])} by ED and ES together")


if __name__ == "__main__":
    {"fit": fit, "test": test}[sys.argv[2]](sys.argv[1], medisent.load("cardiac_cine"))
