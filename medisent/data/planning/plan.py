"""Planning a run: its training and validation rows, and the settings that their scans imply."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from medisent import limits
from medisent.data.loading import RowReader
from medisent.data.manifests.attributes import cell, spelling
from medisent.data.manifests.classes import class_names, numbered_classes
from medisent.data.manifests.manifest import Row, missing_files, refuse
from medisent.data.manifests.regions import regions_within
from medisent.data.manifests.selection import limit_labels, split_rows, stack_channels
from medisent.data.planning.choices import Choices
from medisent.data.planning.choices.anatomy import choose_anatomy
from medisent.data.planning.choices.geometry import choose_geometry
from medisent.data.planning.choices.intensity import choose_intensities, choose_scaling
from medisent.data.planning.choices.symmetry import choose_symmetry
from medisent.data.planning.class_values import choose_values
from medisent.data.planning.odd_units import odd_units
from medisent.data.planning.survey import Facts, identical_images, leak_message, survey_row
from medisent.data.settings import DataSettings
from medisent.data.sparse import sparse_notice
from medisent.errors import ManifestError, MedisentWarning, SettingsError, suggest
from medisent.io.names import name_key
from medisent.io.volume import Volume
from medisent.progress import map_in_threads
from medisent.settings import per_axis

Rule = Callable[[Sequence[Row], Sequence[Facts]], Choices]


class Plan(NamedTuple):
    """The rows of a run, and its `data` section with nothing left open.

    Attributes:
        choices: What the training scans suggest, also for `model` and for what the user gave.
        digest: Changes with any voxel, label or split that the run uses, but not with paths.
        unread: The unlabelled rows that shaped the plan, but that the method does not read.
        preprocess: Takes a scan's channels onto the network's grid, if a config has said how.
        preprocessing_key: Tells one `preprocess` from another, for the cache.
    """

    training: list[Row]
    validation: list[Row]
    facts: dict[str, Facts]
    data: DataSettings
    choices: Choices
    digest: str
    unread: Sequence[Row] = ()
    preprocess: Callable[[list[Volume]], Any] | None = None
    preprocessing_key: str = ""

    def resized(self, choices: Choices) -> "Plan":
        """Return the plan with these choices of the network's size, and of the patch's if any."""
        patch = choices.get("data.patch_size")
        data = self.data.model_copy(update={"patch_size": patch.value}) if patch else self.data
        return self._replace(data=data, choices=self.choices | choices)


def make_plan(
    rows: Sequence[Row],
    data: DataSettings,
    *,
    spatial_dims: int | None,
    seed: int,
    stem_stride: int | None = 2,
    further: Rule = lambda rows, facts: {},
    supervised: bool = True,
) -> Plan:
    """Check the rows that a run will use. The files of test rows are never opened.

    Those of the model's settings that are None are chosen too. An app's `further` rule is given
    the labelled rows with their facts, and overrides the general choices.
    """
    if not supervised:
        rows = [replace(row, label=None, classes={}) for row in rows if row.split != "val"]
    refuse(missing_files(rows))
    rows = [row for row in rows if row.split != "test"]
    if supervised and not any(row.label and row.split != "val" for row in rows):
        raise ManifestError(
            "The manifest has no labelled row to train on. Fill in the `label` column, for rows "
            "whose split is `train` or empty."
        )
    rows, facts = _surveyed(rows, data, suv=supervised and (data.suv or data.is_open("suv")))
    surveyed = list(facts.values())
    if not supervised:
        data, choices = _choose(surveyed, data.model_copy(update={"classes": None}), spatial_dims)
        return Plan(list(rows), [], facts, data, choices, _digest([rows], facts, data))

    twins = identical_images(rows, surveyed)
    named = set(map(name_key, data.labelled)) if isinstance(data.labelled, list) else ()
    keep = [row for pair in twins for row in pair] + [r for r in rows if r.person[1] in named]
    holding = {row: _wanted(facts[row.case].structures, data) for row in rows}
    training, validation = split_rows(
        rows, validation=data.validation, seed=seed, keep=keep, classes=holding
    )
    leaked = set[str]()
    for row, other in twins:
        if validation and (row.split == "val") != (other.split == "val"):
            leaked.add((row if row.split == "val" else other).case)
            message = f"{leak_message(row, other)} Until then the validation scan is left out."
            warnings.warn(message, MedisentWarning, stacklevel=2)
    training = limit_labels(training, data.labelled, seed=seed)
    if sparse := sum(bool(row.label and facts[row.case].skipped) for row in training + validation):
        warnings.warn(sparse_notice(sparse), MedisentWarning, stacklevel=2)

    # A row that names no classes marks every numbered class, even those absent from its own label.
    unnamed = [row for row in training + validation if row.label and not row.classes]
    numbered = numbered_classes({value for row in unnamed for value in facts[row.case].values})
    training, validation = (
        [replace(row, classes=row.classes or numbered) for row in part]
        for part in (training, validation)
    )
    everyone = training, validation
    training, validation = _in_common_units(training, validation, facts, data)
    labelled = [row for row in training if row.label]
    classes = _classes(labelled, facts, data.classes)
    marked = {name for row in rows for name in holding[row]}
    for name in sorted(marked - set(classes)):
        message = f"The class {name!r} is in no label that trains, so the model will not have it."
        warnings.warn(message, MedisentWarning, stacklevel=2)
    known = {row.case: with_known_labels(row, facts[row.case], classes) for row in training}
    numbering = {}
    if data.class_values or data.is_open("class_values"):
        having = [row for row in training + validation if row.label]
        numbering["data.class_values"] = choose_values(having, classes, data.class_values)
        values = numbering["data.class_values"].value
        classes = data.classes or sorted(classes, key=values.__getitem__)
        data = data.model_copy(update={"class_values": {name: values[name] for name in classes}})
    given = data.model_copy(
        update={"classes": classes, "regions": _regions(labelled, classes, data)}
    )
    data, choices = _choose(list(known.values()), given, spatial_dims, stem_stride)
    choices = numbering | choices
    of_labelled = [known[row.case] for row in labelled]
    choices |= choose_anatomy(of_labelled) | further(labelled, of_labelled)
    choices |= (scaling := choose_scaling(list(known.values()), data))
    settled = given.settled("data", scaling)
    data = data.model_copy(update={"suv": settled.suv, "masked": settled.masked})
    _refuse_unconverted(training + validation, facts, data)
    digest = _digest(everyone, facts, data)
    validation = [row for row in validation if row.case not in leaked]
    return Plan(training, validation, facts, data, choices, digest)


def plan_without_masks(
    rows: Sequence[Row], data: DataSettings, dims: int, seed: int, *, attributes: Sequence[str] = ()
) -> Plan:
    """Return the plan of a run that learns no masks, but may read these attributes."""
    refuse(missing_files(rows := [row for row in rows if row.split != "test"]))
    rows, facts = _surveyed(rows, data)
    training, validation = split_rows(rows, validation=data.validation, seed=seed, masks=False)
    if not training:
        raise ManifestError(
            "The manifest has no row to train on. Set the `split` of some rows to train, or "
            "leave it empty."
        )
    known = [with_known_labels(row, facts[row.case], ()) for row in training]
    data, choices = _choose(known, data.model_copy(update={"classes": None}), dims)
    digest = _digest([training, validation], facts, data, ["modality", "phase", *attributes])
    return Plan(training, validation, facts, data, choices, digest)


def _surveyed(
    rows: Sequence[Row], data: DataSettings, *, suv: bool = False
) -> tuple[list[Row], dict[str, Facts]]:
    stacked, incomplete = stack_channels(rows, data.channels, loose=data.loose_channels)
    for _, message in incomplete:
        warnings.warn(f"{message} The subject is left out.", MedisentWarning, stacklevel=3)
    reader = RowReader()
    surveyed = map_in_threads(
        lambda row: survey_row(row, reader, suv=suv), stacked, "Checking scans"
    )
    return stacked, {row.case: found for row, found in zip(stacked, surveyed, strict=True)}


def _wanted(names: Iterable[str], data: DataSettings) -> set[str]:
    return {name for name in names if name in (data.classes or [name])}


def _in_common_units(
    training: list[Row], validation: list[Row], facts: dict[str, Facts], data: DataSettings
) -> tuple[list[Row], list[Row]]:
    """Leave out the scans whose units differ from the majority's, if a fixed window is used."""
    if not (odd := odd_units(training + validation, facts)):
        return training, validation
    if not any(row.label and row not in odd for row in training):
        refuse(list(odd.values()))
    rest = [facts[row.case] for row in training if row not in odd]
    scaled = data.settled("data", choose_intensities(rest, data))
    if scaled.normalisation != "window" and not scaled.channel_windows:
        return training, validation
    for message in odd.values():
        warnings.warn(
            f"{message} Until the scan is corrected, it is left out of training.",
            MedisentWarning,
            stacklevel=3,
        )
    return [row for row in training if row not in odd], [r for r in validation if r not in odd]


def _refuse_unconverted(rows: Sequence[Row], facts: dict[str, Facts], data: DataSettings) -> None:
    """Refuse a PET whose window is in SUV, but whose headers do not give its SUV."""
    refuse(
        [
            f"{row.place}: {units.fault} To train on the values as they are, set data.suv=false."
            for row in rows
            for index, units in enumerate(facts[row.case].units)
            if units is not None and units.fault
            if data.suv and data.of_channel(index).normalisation == "window"
        ]
    )


def _digest(
    parts: Sequence[Sequence[Row]],
    facts: dict[str, Facts],
    data: DataSettings,
    attributes: Sequence[str] = (),
) -> str:
    """Return a hash of the training data.

    Stored runs resume only if this stays the same.
    """

    def identity(row: Row) -> list[object]:
        scan = facts[row.case]
        spacing = [f"{step:.3f}" for step in scan.spacing_mm]
        label, side = row.label and scan.label_digest, [row.modality] * bool(data.target)
        side += [spelling(cell(row, name)) for name in attributes] + ["healthy"] * row.is_healthy
        return [scan.image_digest, spacing, label, row.classes, row.domain, *side]

    used = json.dumps([list(map(identity, rows)) for rows in parts])
    return hashlib.sha256(used.encode()).hexdigest()


def _classes(rows: Sequence[Row], facts: dict[str, Facts], wanted: list[str] | None) -> list[str]:
    named = list(dict.fromkeys(name for row in rows for name in class_names(row.classes)))
    for name in wanted or ():
        if name not in named:
            raise SettingsError(
                f"data.classes names {name!r}, which no training row labels. {suggest(name, named)}"
            )
    classes = wanted or named
    seen = {
        name
        for row in rows
        for name, values in row.classes.items()
        if set(values) & set(facts[row.case].values)
    }
    if not seen & set(classes):
        raise ManifestError(
            "Every training label is empty, so there is nothing to learn. Check the `label` and "
            "`classes` columns, and that `data.channels` leaves labelled rows."
        )
    if len(classes) > limits.MAX_CLASSES:
        raise ManifestError(
            f"The manifest has {len(classes)} classes, over the limit of {limits.MAX_CLASSES}. "
            "Choose some with data.classes."
        )
    for name in classes:
        if name not in seen:
            message = f"No training label holds the class {name!r}, so it cannot be learnt."
            warnings.warn(message, MedisentWarning, stacklevel=2)
    return classes


def _regions(rows: Sequence[Row], classes: list[str], data: DataSettings) -> dict[str, list[str]]:
    """Return the given regions, or else the manifest's regions whose classes are all trained."""
    for name, parts in data.regions.items():
        if name in classes:
            raise SettingsError(f"data.regions.{name} has the name of a class. Rename the region.")
        if lacking := [part for part in parts if part not in classes]:
            raise SettingsError(
                f"data.regions.{name} names {lacking[0]!r}, which is no class of this run. "
                f"{suggest(lacking[0], classes)}"
            )
    named = {name: parts for row in rows for name, parts in row.regions.items()}
    usable = {name: list(parts) for name, parts in regions_within(named, classes).items()}
    return data.regions or {name: parts for name, parts in usable.items() if name not in classes}


def _choose(
    facts: Sequence[Facts], data: DataSettings, dims: int | None, stem_stride: int | None = 2
) -> tuple[DataSettings, Choices]:
    """Return the `data` section with its open settings chosen, and the choices with reasons."""
    choices = choose_geometry(facts, data, dims, stem_stride)
    dims = dims or choices["model.spatial_dims"].value
    choices |= choose_symmetry(facts, dims) | choose_intensities(facts, data)
    data = data.settled("data", choices)
    sizes = {key: per_axis(getattr(data, key), dims) for key in ("spacing_mm", "patch_size")}
    return data.model_copy(update=sizes), choices


def in_3d(plan: Plan, facts: Sequence[Facts], given: DataSettings, stem_stride: int | None) -> Plan:
    """Return a 2D plan with its geometry chosen again for 3D. `given` is the user's `data`."""
    data, choices = _choose(facts, given, 3, stem_stride)
    changed = {key: getattr(data, key) for key in ("spacing_mm", "patch_size", "mirror")}
    return plan._replace(data=plan.data.model_copy(update=changed), choices=plan.choices | choices)


def with_known_labels(row: Row, facts: Facts, classes: Sequence[str]) -> Facts:
    """Return a scan's facts without the labels and classes that the run may not use."""
    known = {
        name: facts.structures[name] for name in classes if row.label and name in facts.structures
    }
    for name, structure in known.items():
        neighbours = {
            other: share for other, share in structure.neighbours.items() if other in known
        }
        known[name] = structure._replace(neighbours=neighbours)
    return facts._replace(structures=known)
