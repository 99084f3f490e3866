"""What the pages add to a cohort's time, and what one more scan costs in a large results folder.

Usage: python -m benchmarks.results_folder RUN MANIFEST FOLDER [CASES]

Times are this process's, on the CPU, without starting Python. The manifest's test rows are the
cohort. The large folder holds copies of the cohort's cases under other names.
"""

import io
import os
import sys
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path
from statistics import median

from medisent.cli.main import main as command_line
from medisent.data.manifests.manifest import read_manifest
from medisent.results.case import state_of
from medisent.results.folder import ResultsFolder
from medisent.results.record import case_id


def seconds(*words):
    began = time.process_time()
    with suppress(SystemExit), redirect_stderr(io.StringIO()):
        command_line(list(map(str, words)))
    return time.process_time() - began


def multiply(folder, count):
    """Link each case's files under new names, as if they came from other scans."""
    results = ResultsFolder(folder)
    originals = list(results.records.values())
    for number in range(len(originals), count):
        record = (original := originals[number % len(originals)]).model_copy(deep=True)
        record.name, record.case_id = f"copy{number}", case_id(number)
        record.scan, record.files = [record.case_id], {}
        for name, file in original.files.items():
            record.files[copy := name.replace(original.name, record.name)] = file
            os.link(folder / name, folder / copy)
        record.measured.state = state_of(results, record)
        results.save(record)
    seconds("measure", folder)


def main(run, manifest, folder, count=2000):
    segment, times = (
        ("segment", manifest, "--model", run, "-o"),
        {"--report": [], "--no-report": []},
    )
    seconds(*segment, folder / "warm")
    for turn in range(3):
        for option, found in times.items():
            found.append(seconds(*segment, folder / f"{option[2:]}{turn}", option))
    with_pages, without = map(median, times.values())
    print(
        f"With pages {with_pages:.1f} s, without {without:.1f} s: {with_pages / without - 1:+.0%}"
    )
    multiply(large := folder / "warm", count)
    scan = next(row.image for row in read_manifest(manifest) if row.split != "test")
    alone, added = (
        seconds("segment", scan, "--model", run, "-o", f) for f in (folder / "one", large)
    )
    print(f"One scan: {alone:.1f} s into an empty folder, {added:.1f} s into one of {count} cases")
    print(f"index.html: {(large / 'index.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:3], Path(sys.argv[3]), *map(int, sys.argv[4:]))
