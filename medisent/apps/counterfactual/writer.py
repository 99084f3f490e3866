"""Rendering many scans under one intervention, into a folder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from medisent.apps.counterfactual.model import Counterfactual, CounterfactualModel
from medisent.data.loading import RowReader
from medisent.data.manifests.attributes import cell, parse_values, with_volumes
from medisent.data.manifests.classes import to_indices
from medisent.data.manifests.manifest import Row
from medisent.errors import SettingsError
from medisent.inference.inputs import Input
from medisent.inference.rendering import SyntheticScanWriter
from medisent.io.volume import Volume


def counterfactual_of(
    model: CounterfactualModel,
    scan: Input,
    volume: Volume,
    do: Mapping[str, Any],
    given: Mapping[str, Any],
) -> Counterfactual:
    """Return one scan's counterfactual, with attributes from its row, its label, or `given`."""
    row = with_volumes([scan.row], list(model.attributes))[0]
    known = {key.strip().lower(): value for key, value in given.items()}
    known |= {name: text for name in model.attributes if (text := cell(row, name))}
    return model.counterfactual(volume, known, do, label=label_of(model, row))


def label_of(model: CounterfactualModel, row: Row) -> Volume | None:
    """Return a row's label, if the run has use for it, with the row's own names for its classes."""
    if not (row.label and (model.options.centred == "label" or model.options.deformed)):
        return None
    label, names = RowReader().label(row), list(model.options.deformed)
    if not names:
        return replace(label, frame=None)
    deformed = to_indices(label.array, row.classes, names)
    array = np.where(deformed > 0, deformed, (len(names) + 1) * (label.array > 0))
    classes = {name: value for value, name in enumerate(names, 1)}
    return replace(label, array=array.astype(np.uint8), classes=classes, frame=None)


@dataclass
class CounterfactualWriter(SyntheticScanWriter):
    """Also writes a manifest of the old and new attributes. `do` and `given` are `NAME=VALUE`."""

    TITLE, TABLE, ENDING = "Rendering counterfactuals", "counterfactuals.csv", "counterfactual"
    model: CounterfactualModel
    do: Any = None
    given: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.do, self.given = parse_values("do", self.do), parse_values("given", self.given)
        model = self.model
        if not model.parsed(self.do):
            raise SettingsError(
                f"Say what to set, as in --do {next(iter(model.attributes))}=VALUE."
            )
        model.parsed(self.given)
        changes = ", ".join(f"{name} = {value}" for name, value in self.do.items())
        self.heading = f"Counterfactuals: {changes}"

    def render(self, scan: Input, volume: Volume) -> tuple[Volume, dict[str, Any]]:
        """Return the counterfactual, with its attributes and its flags."""
        made = counterfactual_of(self.model, scan, volume, self.do, self.given)
        before = {f"original {name}": value for name, value in made.before.items()}
        return made.image, made.after | before | {"flags": " ".join(made.flags)}
