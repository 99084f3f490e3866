"""A manifest's further columns as numbers and categories. See `docs/reference/manifest.md`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Literal

import numpy as np

from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import Row
from medisent.data.manifests.numbers import as_number
from medisent.data.sparse import known_indices
from medisent.errors import ManifestError, SettingsError, suggest
from medisent.io.names import name_key
from medisent.progress import track
from medisent.settings import Positive, Section, Text, from_config, to_config

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")
#: Columns of every manifest that can serve as attributes too.
BUILT_IN = ("domain", "modality", "phase")
#: Whole numbers are categories, if there are no more than so many different ones.
FEW = 12
MAX_LEVELS = 100


def spelling(text: str) -> str:
    """Return an attribute's value in a form that is equal for all ways of typing it."""
    return name_key(text) if (number := as_number(text)) is None else f"{number:.12g}"


def cell(row: Row, name: str) -> str:
    """Return a row's attribute as it was typed, or an empty text for a missing value."""
    name = from_config(name)
    text = getattr(row, name) if name in BUILT_IN else row.attributes.get(name, "")
    return "" if text.casefold() in MISSING else text


class Attribute(Section):
    """The type and range of one attribute. As a float, a category is the index of its level.

    Attributes:
        kind: `presence` is whether a view shows the labelled class of this name.
        span: The lowest and the highest number in training.
        centre: The mean of the numbers, or of their logarithms if all are above 0.
        spread: Their deviation, likewise.
    """

    name: Text
    kind: Literal["number", "category", "presence"]
    levels: tuple[Text, ...] = ()
    span: tuple[float, float] = (0.0, 1.0)
    centre: float = 0.0
    spread: Positive = 1.0

    @property
    def is_positive(self) -> bool:
        """Whether the attribute is modelled by its logarithm, so that it stays above 0."""
        return self.span[0] > 0

    def parse(self, text: str) -> float:
        """Return the value of a cell, which is NaN for an empty one."""
        if not text:
            return math.nan
        names = [from_config(level) for level in self.levels]
        if names and spelling(text) in (known := list(map(spelling, names))):
            return known.index(spelling(text))
        if names:
            raise ManifestError(f"This run knows no {self.name} {text!r}. {suggest(text, names)}")
        if (number := as_number(text)) is None or (self.is_positive and number <= 0):
            above = " above 0" * self.is_positive
            raise ManifestError(
                f"The {self.name} must be a number{above}, not {text!r}. Correct it."
            )
        return number

    def standardised(self, values: Any) -> Any:
        """Return a tensor of values with a mean of about 0 and a deviation of about 1."""
        if count := len(self.levels):
            return (values - (count - 1) / 2) / math.sqrt((count**2 - 1) / 12)
        return ((values.log() if self.is_positive else values) - self.centre) / self.spread

    def restored(self, values: Any) -> Any:
        """Return a standardised number in its original units."""
        values = values * self.spread + self.centre
        return values.exp() if self.is_positive else values

    def shown(self, value: float) -> str | float | None:
        """Return a parsed value as the manifest would spell it."""
        if math.isnan(value):
            return None
        return from_config(self.levels[round(value)]) if self.levels else float(f"{value:.6g}")


def attribute_names(rows: Sequence[Row], *, varied: bool = False) -> list[str]:
    """Return the columns that some row fills in, or that hold more than one value."""
    names = dict.fromkeys([*(name for row in rows for name in row.attributes), *BUILT_IN])
    return [name for name in names if len({cell(row, name) for row in rows} - {""}) > varied]


def with_volumes(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    """Fill in each `<class>_ml` of the names from the label, where a row does not give it."""
    reader, wanted = RowReader(), [name for name in names if name.endswith("_ml")]

    def measured(row: Row) -> Row:
        lacking = [name for name in wanted if name[:-3] in row.classes and not cell(row, name)]
        if not (row.label and lacking):
            return row
        label = reader.label(row)
        classes = [name[:-3] for name in lacking]
        if known_indices(row, label, reader.channels(row), row.classes, classes)[1]:
            return row  # a label with skipped slices has no known volume
        voxel_ml = abs(np.linalg.det(label.affine[:3, :3])) / 1000
        sizes = {n: np.isin(label.array, row.classes[n[:-3]]).sum() * voxel_ml for n in lacking}
        return replace(row, attributes=row.attributes | {n: f"{v:.6g}" for n, v in sizes.items()})

    return [measured(row) for row in track(rows, "Measuring labels")] if wanted else list(rows)


def describe(name: str, rows: Sequence[Row]) -> Attribute:
    """Infer from the training rows whether an attribute is a number or a category."""
    cells = [(row, text) for row in rows if (text := cell(row, name))]
    classes = {class_name for row in rows if row.label for class_name in row.classes}
    if not cells and name in classes:
        return Attribute(name=name, kind="presence", levels=("absent", "present"))
    if not cells:
        known = [*attribute_names(rows), *(f"{class_name}_ml" for class_name in classes)]
        raise ManifestError(
            f"No training row has the attribute {name!r}. "
            + (suggest(name, known) if known else "Add a column of that name to the manifest.")
        )
    levels = {spelling(text): text for _, text in reversed(cells)}
    if len(levels) < 2:
        raise ManifestError(f"Every training row has the same {name}, so leave that attribute out.")
    numbers = np.array([number for key in levels if (number := as_number(key)) is not None])
    is_measure = len(numbers) > FEW or (numbers % 1).any()
    if len(levels) > FEW and all(re.fullmatch(r"[+-]?[\d.,]+ ?\D{1,5}", key) for key in levels):
        raise ManifestError(
            f"{cells[0][0].place}: the {name} {cells[0][1]!r} has a unit. Give the numbers alone."
        )
    if is_measure and min(len(levels) / 2, FEW) < len(numbers) < len(levels):
        row, text = next(entry for entry in cells if as_number(entry[1]) is None)
        raise ManifestError(
            f"{row.place}: the {name} {text!r} is no number, though the other rows' are. Correct "
            "it, or leave the cell empty."
        )
    if len(numbers) == len(levels) and is_measure:
        values = np.array([as_number(text) for _, text in cells], float)
        scaled = np.log(values) if values.min() > 0 else values
        about = {"span": (values.min(), values.max()), "centre": scaled.mean()}
        about |= {"name": to_config(name), "kind": "number", "spread": scaled.std()}
        return Attribute.model_validate(about)
    if len(levels) > MAX_LEVELS:
        raise ManifestError(
            f"The attribute {name!r} has {len(levels)} categories, over the limit of {MAX_LEVELS}. "
            "Join some, or leave it out."
        )
    ordered = sorted(levels, key=lambda key: (as_number(key) or 0, key))
    names = (key if as_number(key) is not None else to_config(levels[key]) for key in ordered)
    return Attribute(name=to_config(name), kind="category", levels=tuple(names))


def moment(row: Row, name: str) -> float:
    """Return when a row was scanned, by a column of numbers or of ISO dates; NaN if unknown."""
    if (number := as_number(text := cell(row, name))) is not None or not text:
        return math.nan if number is None else number
    try:
        return datetime.fromisoformat(text).toordinal()
    except ValueError:
        raise ManifestError(
            f"{row.place}: the {name} {text!r} gives no order in time. Give a number, or a date "
            "such as 2024-03-31."
        ) from None


def parse_values(option: str, given: Any) -> dict[str, str]:
    """Read an option's `NAME=VALUE` pairs, which may be a mapping, a list, or joined by commas.

    Example:
        >>> parse_values("do", ["Age=2,5, group=DCM"])
        {'age': '2,5', 'group': 'DCM'}
    """
    if isinstance(given, Mapping):
        given = [f"{name}={value}" for name, value in given.items()]
    texts, found = given if isinstance(given, list | tuple) else [given] * (given is not None), {}
    for text in (
        part for given_text in texts for part in re.split(r",(?=[^,=]+=)", str(given_text))
    ):
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and value) or name.lower() in found:
            raise SettingsError(f"--{option} {text}: give each name once, as NAME=VALUE.")
        found[name.lower()] = value
    return found
