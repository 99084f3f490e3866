"""The folds of a study: the rows that each run may train on, and the rows that it is tested on."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from medisent.data.manifests.manifest import COLUMNS, Row
from medisent.data.manifests.selection import shuffled_people
from medisent.errors import ManifestError, suggest
from medisent.io.names import relative_path
from medisent.io.tables import write_csv
from medisent.studies.design import StudyFile
from medisent.studies.given_splits import rows_of_splits

FOLDS = 5
#: The domain of rows that name none.
UNNAMED = "unnamed"


class Fold(NamedTuple):
    """One fold's training rows (`sources`) and test rows. `name` is safe as a folder's name."""

    name: str
    sources: list[Row]
    tests: list[Row]

    @property
    def seen(self) -> set[str]:
        """The tested domains that training has scans of."""
        return {row.domain for row in self.tests} & {row.domain for row in self.sources}


def make_folds(rows: Sequence[Row], study: StudyFile, *, masks: bool = True) -> list[Fold]:
    """Return the folds of the study's protocol. Unless `masks` are learnt, rows need no label."""
    if study.splits:
        given = enumerate(rows_of_splits(Path(study.splits), rows), 1)
        return [_fold(f"fold{n}", pair[0], _named(pair[1]), study, masks) for n, pair in given]
    if study.protocol == "kfold":
        return _cross_validation(rows, study, masks)
    if not any(row.domain for row in rows):
        rows = _named(rows)
    rows = _with_domains(rows, study.by.lower())
    if study.protocol == "official":
        tests = [row for row in rows if row.split == "test"]
        # A domain with no labelled training scan is unseen, so it may not pick the checkpoint.
        taught = {row.domain for row in rows if _counts(row, masks) and row.split in ("train", "")}
        sources = [row for row in rows if row.split != "val" or row.domain in taught]
        return [_fold("official", sources, tests, study, masks)]

    present = {row.domain.casefold(): row.domain for row in rows}
    if len(present) < 2:
        raise ManifestError(
            f"The protocol {study.protocol} needs two values of `{study.by}` or more, but the "
            "manifest has one. Add another domain's manifest, or use the protocol `kfold` or "
            "`official`."
        )
    for name in study.domains or ():
        if name.casefold() not in present:
            raise ManifestError(
                f"No row's `{study.by}` is {name!r}. {suggest(name, present.values())} The study's "
                "`domains` can be changed with --set domains=NAME."
            )
    chosen = [present[name.casefold()] for name in study.domains or ()]
    chosen = list(dict.fromkeys(chosen)) or sorted(
        {row.domain for row in rows if _counts(row, masks)}
    )
    folds = []
    for domain, name in zip(chosen, _folder_names(chosen), strict=True):
        of_domain, rest = (
            [row for row in rows if (row.domain == domain) == side] for side in (1, 0)
        )
        sources, tests = (
            (rest, of_domain) if study.protocol == "leave_one_out" else (of_domain, rest)
        )
        if study.test_sources:
            tests = [row for row in sources if row.split == "test"] + tests
        if study.protocol == "one_source" and not (
            study.domains or _teaches(sources, study, masks)
        ):
            continue
        folds.append(_fold(name, sources, tests, study, masks))
    if not folds:
        raise ManifestError("No domain has labelled training rows. Fill in the `label` column.")
    return folds


def _cross_validation(rows: Sequence[Row], study: StudyFile, masks: bool) -> list[Fold]:
    """Return k folds by subject, dealing each domain's subjects out in turn to balance them."""
    groups = dict(zip(rows, _cells(rows, study.by.lower()), strict=True))
    pool = [row for row in rows if _teaches([row], study, masks)]
    group_of = {row.person: groups[row].casefold() for row in pool}
    people = sorted(shuffled_people(pool, "folds"), key=group_of.__getitem__)
    if len(people) < (count := study.folds or FOLDS):
        raise ManifestError(
            f"{count} folds need {count} labelled training subjects, but the manifest has "
            f"{len(people)}. Ask for fewer folds."
        )
    folds = []
    for number in range(count):
        held = set(people[number::count])
        tests = _named([row for row in rows if row.person in held])
        folds.append(_fold(f"fold{number + 1}", rows, tests, study, masks))
    return folds


def _named(rows: Sequence[Row]) -> list[Row]:
    return [replace(row, domain=row.domain or UNNAMED) for row in rows]


def _cells(rows: Sequence[Row], by: str) -> list[str]:
    columns = ["domain", "modality", *rows[0].attributes]
    if by not in columns:
        raise ManifestError(
            f"The manifest has no column {by!r} to split by. {suggest(by, columns)}"
        )
    return [getattr(row, by) if by in COLUMNS else row.attributes.get(by, "") for row in rows]


def _with_domains(rows: Sequence[Row], by: str) -> list[Row]:
    spellings: dict[str, str] = {}
    named = []
    for row, domain in zip(rows, _cells(rows, by), strict=True):
        if domain in ("", "all"):
            raise ManifestError(
                f"{row.place}: its `{by}` is {domain or 'empty'}, so it belongs to no fold. "
                "Name the vendor or site of each row."
            )
        named.append(replace(row, domain=spellings.setdefault(domain.casefold(), domain)))
    return named


def _folder_names(domains: Sequence[str]) -> list[str]:
    names = [re.sub(r"[^\w-]+", "_", domain)[:60] for domain in domains]
    if len({name.casefold() for name in names}) < len(names):
        return [f"{number}_{name}" for number, name in enumerate(names, 1)]
    return names


def _counts(row: Row, masks: bool) -> bool:
    return bool(row.label) or not masks


def _teaches(rows: Sequence[Row], study: StudyFile, masks: bool) -> bool:
    return any(_counts(row, masks) and (row.split or "train") in study.train_on for row in rows)


def _fold(
    name: str, sources: Sequence[Row], tests: Sequence[Row], study: StudyFile, masks: bool
) -> Fold:
    # Someone scanned in two domains is tested, and so is not trained on.
    tested = {row.person for row in tests if _counts(row, masks)}
    sources = [
        replace(row, split="train") if row.split in study.train_on else row
        for row in sources
        if row.person not in tested and (row.split or "train") in (*study.train_on, "val")
    ]
    if not tested:
        raise ManifestError(
            f"The fold {name!r} has no labelled scan to test on. Fill in the `label` column; the "
            "protocol `official` tests the rows whose `split` is test."
        )
    if not _teaches(sources, study, masks):
        raise ManifestError(
            f"The fold {name!r} leaves no labelled scan to train on. Check the `split` and "
            f"`{study.by}` columns: tested subjects and test rows are never trained on."
        )
    return Fold(name, sources, [row for row in tests if row.person in tested])


def subject_names(rows: Sequence[Row]) -> dict[tuple[int, str], str]:
    """Return a distinct name for each person, even where two manifests share an id."""
    people = {row.person: row.subject for row in rows}
    counts = Counter(subject.casefold() for subject in people.values())
    return {
        person: subject if counts[subject.casefold()] == 1 else f"{subject} ({person[0] + 1})"
        for person, subject in people.items()
    }


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """Write rows as a manifest with relative paths."""
    names = subject_names(rows)
    attributes = list({name: None for row in rows for name in row.attributes})

    def cells(row: Row) -> list[object]:
        columns = {
            "subject": names[row.person],
            "image": relative_path(row.image, path.parent),
            "label": row.label and relative_path(row.label, path.parent),
            "classes": row.classes_cell,
        }
        further = [row.attributes.get(name, "") for name in attributes]
        return [columns.get(name, getattr(row, name)) for name in COLUMNS] + further

    write_csv(path, [*COLUMNS, *attributes], map(cells, rows))
