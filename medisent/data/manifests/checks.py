"""Every problem of a manifest at once, and a summary of what it holds."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from medisent.data.loading import RowReader
from medisent.data.manifests.classes import class_names, numbered_classes
from medisent.data.manifests.manifest import Manifests, Row, inspect_manifest, missing_files
from medisent.data.planning.odd_units import odd_units
from medisent.data.planning.survey import Facts, identical_images, leak_message, survey_row
from medisent.errors import MedisentError
from medisent.io.volume import PathLike
from medisent.progress import map_in_threads


class ManifestCheck(NamedTuple):
    """A manifest's errors (`problems`), its warnings (`notes`), and a summary of each domain."""

    problems: list[str]
    notes: list[str]
    domains: dict[str, dict[str, str]]


def check_manifest(manifests: Manifests, dataset_dir: PathLike | None = None) -> ManifestCheck:
    """Read every file of every row, test rows too."""
    rows, problems = inspect_manifest(manifests, dataset_dir)
    reader = RowReader()

    def survey(row: Row) -> Facts | list[str]:
        try:
            return missing_files([row]) or survey_row(row, reader, suv=True)
        except MedisentError as error:
            return [str(error)]

    results = dict(zip(rows, map_in_threads(survey, rows, "Checking scans"), strict=True))
    problems += [line for lines in results.values() if isinstance(lines, list) for line in lines]
    good = {row: facts for row, facts in results.items() if isinstance(facts, Facts)}
    notes = [
        f"{row.place}: {row.label} is empty."
        for row, f in good.items()
        if row.label and not f.values
    ]
    for row, facts in good.items():
        if row.naming.note:
            notes.append(f"{row.place}: {row.naming.note}")
        if facts.skipped:
            notes.append(
                f"{row.place}: {row.label} is drawn on every few slices only. The {facts.skipped} "
                "slices that it skips count as unlabelled, in training and in scoring."
            )
        notes += [f"{row.place}: {u.fault}" for u in facts.units if u is not None and u.fault]
    problems += odd_units(list(good), {row.case: facts for row, facts in good.items()}).values()
    for row, other in identical_images(list(good), list(good.values())):
        if (row.split or "train") != (other.split or "train"):
            problems.append(leak_message(row, other))
        else:
            notes.append(f"{row.place}: the image is identical to that of {other.place}.")
    by_domain: dict[str, dict[Row, Facts]] = defaultdict(dict)
    for row, facts in good.items():
        by_domain[row.domain][row] = facts
    return ManifestCheck(
        sorted(problems, key=_by_row),
        notes,
        {name: _describe(scans) for name, scans in by_domain.items()},
    )


def _by_row(problem: str) -> tuple[str, int]:
    file, _, rest = problem.partition(", row ")
    return file, int(rest.partition(":")[0])


def _describe(rows: dict[Row, Facts]) -> dict[str, str]:
    def ranges(values: list[tuple[float, ...]]) -> str:
        ends = zip(np.min(values, axis=0), np.max(values, axis=0), strict=True)
        return " x ".join("-".join(dict.fromkeys(f"{end:.4g}" for end in pair)) for pair in ends)

    splits = Counter({row.person: row.split or "unmarked" for row in rows}.values())
    classes: Counter[str] = Counter()
    for row, facts in rows.items():
        row_classes = row.classes or numbered_classes(facts.values)
        if row.label:
            classes.update(
                {
                    n: int(bool(set(row_classes[n]) & set(facts.values)))
                    for n in class_names(row_classes)
                }
            )
    frames = ranges([(facts.frames,) for facts in rows.values()])
    regions = {name: "+".join(parts) for row in rows for name, parts in row.regions.items()}
    return {
        "subjects": ", ".join(f"{count} {split}" for split, count in splits.items()),
        "images": f"{len(rows)}, of which {sum(bool(row.label) for row in rows)} labelled",
        "size": ranges([facts.shape for facts in rows.values()])
        + f", {frames} frames" * (frames != "1"),
        "spacing": ranges([facts.spacing_mm for facts in rows.values()]) + " mm",
        "classes": ", ".join(f"{name} (in {count})" for name, count in classes.items()) or "none",
    } | (
        {"regions": ", ".join(f"{n} = {parts}" for n, parts in regions.items())} if regions else {}
    )
