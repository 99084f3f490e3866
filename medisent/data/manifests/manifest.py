"""The manifest: a table with a row for each image. See `docs/reference/manifest.md`."""

import difflib
import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from medisent.data.manifests.classes import (
    ClassValues,
    Naming,
    classes_text,
    parse_cell,
    parse_regions,
)
from medisent.data.manifests.importers.nnunet import DESCRIPTION, read_dataset
from medisent.data.manifests.numbers import decimal_mark, settled
from medisent.data.manifests.regions import Regions
from medisent.data.manifests.segment_names import from_names, match_names, named_segments
from medisent.data.manifests.splits import SPLITS, with_split_column
from medisent.errors import ManifestError
from medisent.io import archives, formats
from medisent.io.names import PathFinder, name_key, tidy_name, unique_names
from medisent.io.tables import Table, read_table, table_of
from medisent.io.volume import PathLike
from medisent.progress import track

#: A table's path, a data set's folder or a pandas `DataFrame`, or a list of them.
Manifests = PathLike | Sequence[PathLike] | Any

REQUIRED = "subject", "image"
COLUMNS = (
    "subject", "image", "case", "label", "classes", "domain", "modality", "phase", "frame",
    "series", "split", "sparse",
)  # fmt: skip
#: Columns that would be taken for attributes, leaving every row unlabelled or unsplit.
ALIASES = dict.fromkeys(("mask", "seg", "segmentation", "gt", "label_path", "label path"), "label")
YES, NO = ("1", "1.0", "true", "yes", "y", "x"), ("0", "0.0", "false", "no", "n")


@dataclass(frozen=True, eq=False)
class Row:
    """One image of a manifest.

    Attributes:
        place: The file and row number, for messages.
        naming: How the segments that the label names become the values of `classes`.
        regions: The unions of `classes` that are scored and measured too.
        sparse: `yes` if the label is drawn on some slices only, `no` if on all, or empty.
        attributes: The cells of the manifest's further columns, by their names in lower case.
        headings: The names of the manifest's columns as they were typed.
        person: Equal for all rows of one person, across manifests too.
        extra: With `data.channels`, the rows that give the second and later channels.
        slots: With `data.loose_channels`, all the modalities, of which these rows give some.
    """

    place: str
    subject: str
    image: Path
    case: str = ""
    label: Path | None = None
    classes: ClassValues = field(default_factory=dict)
    naming: Naming = field(default_factory=Naming)
    regions: Regions = field(default_factory=dict)
    domain: str = ""
    modality: str = ""
    phase: str = ""
    frame: int | None = None
    series: str | None = None
    split: str = ""
    sparse: str = ""
    attributes: dict[str, str] = field(default_factory=dict)
    headings: Mapping[str, str] = field(default_factory=dict)
    person: tuple[int, str] = (0, "")
    extra: tuple["Row", ...] = ()
    slots: tuple[str, ...] = ()

    @property
    def classes_cell(self) -> str:
        """The `classes` cell that gives this row's label the same meaning in a new manifest."""
        return classes_text(self.classes, self.naming, self.regions)

    @property
    def is_healthy(self) -> bool:
        """Whether the `healthy` column marks the scan as free of lesions."""
        return self.attributes.get("healthy", "").lower() in YES


def read_manifest(
    manifests: Manifests, dataset_dir: PathLike | None = None, *, for_training: bool = False
) -> list[Row]:
    """Return the rows of one or several manifests, or raise with their problems.

    Labels are asked for their segments' names, but `for_training` not those of test rows.
    """
    rows, problems = inspect_manifest(manifests, dataset_dir, for_training=for_training)
    refuse(problems)
    return rows


def refuse(problems: Sequence[str]) -> None:
    """Raise one error that lists the first few problems, if there are any."""
    if problems:
        more = [f"... and {len(problems) - 3} more. `medisent check MANIFEST` lists them all."]
        raise ManifestError("\n".join([*problems[:3], *more[: len(problems) > 3]]))


def inspect_manifest(
    manifests: Manifests, dataset_dir: PathLike | None = None, *, for_training: bool = False
) -> tuple[list[Row], list[str]]:
    """Return the rows that can be read, and every problem that shows without opening an image."""
    rows: list[Row] = []
    problems: list[str] = []
    for index, manifest in enumerate(each_manifest(manifests)):
        path = manifest if isinstance(manifest, Path) else Path("the DataFrame")
        table = _checked(_read(manifest) if manifest is path else table_of(manifest, path), path)
        finder = PathFinder(Path(dataset_dir).expanduser() if dataset_dir else path.parent)
        found = []
        for number, cells in table.rows.items():
            place = f"{path}, row {number}"
            try:
                row = _row(place, cells, finder)
                person = index, name_key(row.subject)
                found.append(replace(row, person=person, headings=table.headings))
            except ManifestError as error:
                problems.append(f"{place}: {error}")
        rows += _settle_classes(found, problems)
    rows = _name_cases(_settle_splits(_match_people(rows), problems), problems)
    used = [row for row in rows if row.label and not (for_training and row.split == "test")]
    matched = _with_segments(used)
    return [matched.get(row, row) for row in rows], problems


def _with_segments(rows: list[Row]) -> dict[Row, Row]:
    """Return labelled rows with their files' segments matched to their classes."""
    paths = list({row.label: None for row in rows if row.label})
    segments = dict(
        zip(paths, map(named_segments, track(paths, "Reading labels' names")), strict=True)
    )
    alike: dict[tuple[str, bool], list[Row]] = defaultdict(list)
    for row in rows:
        alike[row.classes_cell + classes_text(row.classes), row.naming.is_numbered].append(row)
    matched = {}
    for group in alike.values():
        files, classes = (
            {row.label: segments[row.label] for row in group if row.label},
            group[0].classes,
        )
        if classes:
            found = {
                p: (classes, n) for p, n in match_names(files, classes, group[0].naming).items()
            }
        else:
            found = from_names(files)
        for row in group:
            if row.label in found:
                matched[row] = replace(row, classes=found[row.label][0], naming=found[row.label][1])
    return matched


def is_manifest(path: Path) -> bool:
    """Return whether a command's input is a manifest, as opposed to a scan or a folder."""
    return path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx", ".json") and not path.is_dir()


def each_manifest(manifests: Manifests) -> list[Any]:
    """Return one manifest or several as a list of paths and data frames."""
    given: list[Any] = [manifests]
    if isinstance(manifests, Iterable) and not (isinstance(manifests, str) or _is_frame(manifests)):
        given = list(manifests)
    if not given:
        raise ManifestError("No manifest was given. Name at least one.")
    if not all(isinstance(item, str | os.PathLike) or _is_frame(item) for item in given):
        raise ManifestError("A manifest is a path or a DataFrame. Give one, or a list of them.")
    return [item if _is_frame(item) else _file_of(Path(item).expanduser()) for item in given]


def _file_of(path: Path) -> Path:
    """Return the `dataset.json` of a data set's folder, and any other path as it is."""
    return path / DESCRIPTION if (path / DESCRIPTION).is_file() else path


def manifest_sha256(manifests: Manifests) -> str:
    """Return a hash of the tables themselves."""
    contents = (
        item.to_csv().encode() if _is_frame(item) else item.read_bytes()
        for item in each_manifest(manifests)
    )
    return hashlib.sha256(b"".join(contents)).hexdigest()


def _is_frame(manifest: Any) -> bool:
    return hasattr(manifest, "to_csv") and hasattr(manifest, "columns")


def _read(path: Path) -> Table:
    if path.is_dir():
        raise ManifestError(
            f"{path} is a folder with no dataset.json of nnU-Net or the Decathlon. Make a manifest "
            "of it with `medisent manifest`."
        )
    if path.suffix.lower() == ".json":
        return read_dataset(path)
    return read_table(path, required=REQUIRED)


def _checked(table: Table, path: Path) -> Table:
    if missing := [name for name in REQUIRED if name not in table.columns]:
        raise ManifestError(f"{path}: no column is called {missing[0]!r}. Add or rename one.")
    table = with_split_column(table, path, reserved=COLUMNS)
    absent = [name for name in COLUMNS if name not in table.columns]
    for name in table.columns:
        meant = difflib.get_close_matches(ALIASES.get(name, name), absent, n=1, cutoff=0.8)
        if name not in COLUMNS and meant:
            raise ManifestError(
                f"{path}: the column {name!r} is not one that medisent reads. Did you mean "
                f"{meant[0]!r}? Rename it, or add an empty {meant[0]!r} column to keep it as is."
            )
    if not table.rows:
        raise ManifestError(f"{path} has a header but no rows. Add a row for each image.")
    for name in set(table.columns) - set(COLUMNS):
        mark = decimal_mark(cells[name] for cells in table.rows.values())
        for cells in table.rows.values():
            cells[name] = settled(cells[name], mark)
    return table


def _row(place: str, cells: dict[str, str], finder: PathFinder) -> Row:
    cell = defaultdict(str, cells)
    for name in ("subject", "classes", "domain", "modality", "phase", "split"):
        cell[name] = tidy_name(cell[name])
    for name in ("subject", "image"):
        if not cell[name]:
            raise ManifestError(f"the {name} is empty. Fill it in, or remove the row.")
    if cell["split"].lower() not in SPLITS:
        raise ManifestError(f"unknown split {cell['split']!r}. Use train, val, test or nothing.")
    frame = re.fullmatch(r"(\d{1,9})(?:[.,]0*)?", cell["frame"])
    if cell["frame"] and not frame:
        raise ManifestError(f"the frame {cell['frame']!r} is no index. Give a whole number from 0.")
    if (sparse := cell["sparse"].strip().lower()) not in ("", *YES, *NO):
        raise ManifestError(f"`sparse` is {cell['sparse']!r}. Write yes, no or nothing.")
    classes, naming = parse_cell(cell["classes"])
    return Row(
        place=place,
        subject=cell["subject"],
        image=finder.find(cell["image"]),
        case=cell["case"],
        label=finder.find(cell["label"]) if cell["label"] else None,
        classes=classes,
        naming=naming,
        regions=parse_regions(cell["classes"]),
        domain=cell["domain"],
        modality=cell["modality"].lower(),
        phase=cell["phase"].upper(),
        frame=int(frame[1]) if frame else None,
        series=cell["series"] or None,
        split=SPLITS[cell["split"].lower()],
        sparse=sparse and ("yes" if sparse in YES else "no"),
        attributes={name: text for name, text in cells.items() if name not in COLUMNS},
    )


def _settle_classes(rows: list[Row], problems: list[str]) -> list[Row]:
    """Fill an empty `classes` from other rows of the domain and modality, or of the manifest."""
    named: dict[tuple[str, ...], list[tuple[ClassValues, Naming, Regions]]] = defaultdict(list)

    def groups(row: Row) -> list[tuple[str, ...]]:
        return [(row.domain.casefold(), row.modality), (row.domain.casefold(),), ()]

    for row in rows:
        for group in groups(row):
            # Two are enough to know that they differ.
            given = row.classes, row.naming, row.regions
            if row.classes and given not in named[group] and len(named[group]) < 2:
                named[group].append(given)

    def completed(row: Row) -> Row:
        if row.classes or not row.label or not named[()]:
            return row
        choices = next(named[group] for group in groups(row) if named[group])
        if len(choices) > 1:
            problems.append(
                f"{row.place}: `classes` is empty, and other rows have both "
                f"{' and '.join(repr(classes_text(*choice)) for choice in choices)}. Fill it in."
            )
        return replace(row, classes=choices[0][0], naming=choices[0][1], regions=choices[0][2])

    return list(map(completed, rows))


def _match_people(rows: list[Row]) -> list[Row]:
    """Identify people: by id within a manifest, and by id and domain across manifests."""
    same: dict[tuple[int, str], tuple[int, str]] = {}

    def root(person: tuple[int, str]) -> tuple[int, str]:
        while same.setdefault(person, person) != person:
            person = same[person]
        return person

    first: dict[tuple[str, str], tuple[int, str]] = {}
    for row in rows:
        earlier = first.setdefault((row.person[1], row.domain.casefold()), row.person)
        same[root(row.person)] = root(earlier)
    domains = {row.domain.casefold(): row.domain for row in reversed(rows)}
    subjects = {root(row.person): row.subject for row in reversed(rows)}
    return [
        replace(
            row,
            person=root(row.person),
            subject=subjects[root(row.person)],
            domain=domains[row.domain.casefold()],
        )
        for row in rows
    ]


def _settle_splits(rows: list[Row], problems: list[str]) -> list[Row]:
    """Give a row with no split its subject's split, and note subjects who are in two splits."""
    first: dict[tuple[int, str], Row] = {}
    for row in rows:
        if row.split and (other := first.setdefault(row.person, row)).split != row.split:
            problems.append(
                f"{row.place}: subject {row.subject!r} is in both {row.split!r} and "
                f"{other.split!r} ({other.place}), which would inflate the scores. "
                "Keep all scans of a subject in one split."
            )
    return [replace(row, split=row.split or first.get(row.person, row).split) for row in rows]


def _name_cases(rows: list[Row], problems: list[str]) -> list[Row]:
    taken = Counter(row.case.casefold() for row in rows if row.case)
    for row in rows:
        if re.search(r'[\\/:*?"<>|\x00-\x1f]|^\.|.{201}', row.case):
            problems.append(
                f"{row.place}: the case {row.case!r} cannot name a file. Use letters, digits, "
                "spaces, '-' and '_', 200 at most."
            )
        elif taken[row.case.casefold()] > 1:
            problems.append(f"{row.place}: another row has the case {row.case!r}. Rename one.")
    unnamed = [row for row in rows if not row.case]
    names = iter(unique_names([(_default_case(row), row.image) for row in unnamed], taken=taken))
    return [row if row.case else replace(row, case=next(names)) for row in rows]


def _default_case(row: Row) -> str:
    return formats.stem(row.image) + ("" if row.frame is None else f"_frame{row.frame:02d}")


def missing_files(rows: Iterable[Row]) -> list[str]:
    """Return a problem for each image or label that does not exist."""
    return [
        f"{row.place}: {path}: no such file or folder. Correct the path; a relative one starts "
        "at the manifest's folder, or at dataset_dir if that is given."
        for row in rows
        for path in (row.image, row.label)
        if path is not None and not archives.exists(path)
    ]
