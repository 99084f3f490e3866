"""How often a run's profile refuses or flags the test scans of its own data set.

    python -m benchmarks.false_alarms MANIFEST[:CHANNELS]...

Each manifest trains a `unet` for two steps, since a profile does not depend on the weights. Such a
network's masks mean nothing, so the checks of a mask are given each scan's own label. A manifest
with no test rows has each of its subjects tested by a run on the others.
"""

import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import medisent
from medisent.apps.segmentation.model import Segmenter
from medisent.data.loading import RowReader
from medisent.data.manifests.classes import to_indices
from medisent.data.manifests.manifest import Row, read_manifest
from medisent.studies.folds import write_rows


def splits(rows: list[Row]) -> Iterator[list[Row]]:
    """Yield the rows as they are, or else with each subject marked for testing in turn."""
    if any(row.split == "test" for row in rows):
        yield rows
        return
    for person in dict.fromkeys(row.person for row in rows):
        yield [replace(row, split="test" if row.person == person else "train") for row in rows]


def alarms(model: Segmenter, rows: list[Row]) -> Iterator[list[str]]:
    """Yield the kinds of flag of each test scan, or `Refused`."""
    reader, names = RowReader(), list(model.classes)
    for scan in model.inputs(rows, "test", None):
        if scan.problem:  # the subject lacks a channel
            continue
        try:
            flags = model.check_scan(scan.read(reader))
        except medisent.MedisentError:
            flags = ["Refused"]
        label = reader.label(scan.row)
        indices = to_indices(label.array, scan.row.classes, names).clip(min=0)
        mask = replace(label, array=indices, classes={n: v for v, n in enumerate(names, 1)})
        undrawn = [name for name in names if name not in scan.row.classes]
        flags += [f for f in model.size_flags(mask) if not any(name in f for name in undrawn)]
        yield [flag.partition(":")[0] for flag in flags]


def main(arguments: list[str]) -> None:
    """Print a line for each manifest, and the total."""
    warnings.simplefilter("ignore", medisent.MedisentWarning)
    totals = Counter[str]()
    for argument in arguments:
        manifest, _, channels = argument.partition(":")
        settings = {"training.steps": 2, "training.validations": 1, "data.channels": channels}
        found = []
        for rows in splits(read_manifest(manifest)):
            with tempfile.TemporaryDirectory() as scratch:
                write_rows(table := Path(scratch, "scans.csv"), rows)
                run = medisent.train("unet", table, Path(scratch, "run"), overrides=settings)
                found += alarms(medisent.load(run).needs(Segmenter), rows)
        kinds = Counter(kind for flags in found for kind in set(flags))
        counts = {
            "scans": len(found),
            "refused": kinds["Refused"],
            "flagged": sum(map(bool, found)),
        }
        totals.update(counts)
        print(Path(manifest).parent.name, channels, counts, dict(kinds), flush=True)
    print("All", dict(totals))


if __name__ == "__main__":
    main(sys.argv[1:])
