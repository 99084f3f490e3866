"""The `dataset` and the `evaluator` of `inference.json` and `evaluate.json`.

MONAI's `check_properties` builds every id of a config that has no scans and no weights. So the
weights are loaded, and what is missing is refused, only when the evaluator runs.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.data import Dataset
from monai.inferers import Inferer as MonaiInferer
from monai.transforms import MapTransform

from medisent.bundle.running import running_config, typed_value
from medisent.catalogue.bundles import Layer, find_bundle
from medisent.catalogue.settings import check_settings
from medisent.data.manifests.manifest import read_manifest
from medisent.data.settings import DataSettings
from medisent.engine.ranks import join
from medisent.errors import MedisentError, SettingsError, as_one_message, is_monai_command
from medisent.evaluation.request import EvaluationRequest, evaluate_model
from medisent.evaluation.unseen import unseen
from medisent.inference.batch import Failures, exit_code, listing
from medisent.inference.inputs import (
    Input,
    find_inputs,
    inputs_of_pairs,
    inputs_of_rows,
    of_modality,
)
from medisent.inference.loading import assemble, load
from medisent.inference.model import Model
from medisent.inference.transforms import ToMaskd, ToNetworkGridd
from medisent.networks.inference import Inferer
from medisent.settings import check_section

# MONAI Label and MONAI Deploy ask for these base classes, which `medisent.load` does not import.
MonaiInferer.register(Inferer)
MapTransform.register(ToNetworkGridd)
MapTransform.register(ToMaskd)


@as_one_message
def scans(
    name: str,
    model: dict[str, Any],
    data: dict[str, Any],
    manifest: Any,
    dataset_dir: Any,
    split: Any,
    series: Any,
    modality: Any,
    output_dir: Any,
) -> list[dict[str, Any]]:
    """Return an item for each scan of the manifest's split, or else of the folder."""
    found, settings = [], check_section(DataSettings, "data", data)
    channels, split = settings.channels, None if split is None else str(split)
    if manifest is not None and series is not None:
        raise SettingsError(
            "--series chooses a scan in a DICOM folder. In a manifest, use the `series` column."
        )
    if manifest is None and split is not None:
        raise SettingsError("--split chooses among a manifest's rows. Give --manifest too.")
    if manifest is not None:
        rows = read_manifest(manifest, dataset_dir)
        found = inputs_of_rows(rows, channels, split, loose=settings.loose_channels)
    elif dataset_dir is not None:
        series = ",".join(map(str, series)) if isinstance(series, tuple) else series
        skip = output_dir and Path(output_dir)
        series = check_settings(find_bundle(name), {"model": model}).model.series(series) or "all"
        found = find_inputs([Path(dataset_dir)], channels, series=series, output_dir=skip)
    found = found and of_modality(found, modality)
    return [{"image": scan.row.image, "input": scan, "split": split} for scan in found]


@as_one_message
def pairs(
    data: dict[str, Any], manifest: Any, dataset_dir: Any, split: Any
) -> list[dict[str, Any]]:
    """Return an item for each moving and fixed scan of the manifest's split."""
    settings = check_section(DataSettings, "data", data)
    if manifest is None and dataset_dir is not None:
        raise SettingsError("A folder does not say which scans are pairs. Give --manifest.")
    if manifest is None or not (settings.source and settings.target):
        return []
    rows, split = read_manifest(manifest, dataset_dir), None if split is None else str(split)
    found = inputs_of_pairs(rows, settings.source, settings.target, split)
    return [{"image": pair.row.image, "input": pair, "split": split} for pair in found]


class Evaluator(ABC):
    """Runs a model over the scans of a dataset. A scan that fails does not stop the others."""

    def __init__(
        self,
        *,
        bundle_root: Any,
        sections: Layer,
        dataset: Dataset,
        output_dir: Any,
        overwrite: Any,
        options: dict[str, Any],
        **parts: Any,
    ) -> None:
        if unknown := parts.keys() - {"network", "inferer", "postprocessing", "device"}:
            raise SettingsError(f"evaluator::{min(unknown)} would have no effect. Leave it out.")
        self.running, self.items = running_config(), dataset.data
        self.folder, self.sections = Path(bundle_root).expanduser(), sections
        self.parts = parts | {"preprocessing": dataset.transform}
        self.output_dir, self.overwrite, self.options = output_dir, overwrite, options

    @abstractmethod
    def work(
        self, model: Model, inputs: Sequence[Input], output_dir: Path, overwrite: bool
    ) -> Failures:
        """Write the outputs, and return the scans that gave none."""

    @as_one_message
    def run(self) -> None:
        """Process the scans. If some gave no output, the command exits with code 1."""
        self.running.check()  # a config may have an `initialize` of its own
        if not self.items or self.output_dir is None:
            missing = "output_dir" if self.items else "manifest or --dataset_dir"
            raise SettingsError(f"--{missing} is missing. Add it to the command.")
        output_dir = Path(self.output_dir).expanduser()
        model = assemble(self.folder, self.running.parser.get(), self.sections, **self.parts)
        inputs = [item.get("input") for item in self.items]
        if None in inputs:  # other programs put their own items into `dataset::data`
            inputs = find_inputs([Path(item["image"]) for item in self.items], model.channels)
        failures = self.work(
            model, inputs, output_dir, typed_value(bool, "overwrite", self.overwrite)
        )
        if exit_code(failures):
            if is_monai_command():
                raise SystemExit(1)
            raise MedisentError(f"Some scans gave no output:\n{listing(failures)}")


class Writer(Evaluator):
    """The `evaluator` of inference.json, which passes its options to the model's writer."""

    def work(
        self, model: Model, inputs: Sequence[Input], output_dir: Path, overwrite: bool
    ) -> Failures:
        """Write the bundle's outputs for each scan."""
        writer, options = model.writer_class(), dict(self.options)
        parameters = inspect.signature(writer).parameters
        if "synthetic" in parameters:  # a bundle writes all that it makes
            options.setdefault("synthetic", True)
        for name, parameter in parameters.items():
            if name in options and isinstance(parameter.default, bool):
                options[name] = typed_value(bool, name, options[name])
        return writer(model, inputs, output_dir, overwrite=overwrite, **options).run(join())


class Scorer(Evaluator):
    """The `evaluator` of evaluate.json."""

    def work(
        self, model: Model, inputs: Sequence[Input], output_dir: Path, overwrite: bool
    ) -> Failures:
        """Score each labelled scan."""
        tolerance_mm = typed_value(float, "tolerance_mm", self.options["tolerance_mm"])
        judge, manifest, root = map(self.options.get, ("judge", "manifest", "dataset_dir"))
        inputs, notices = unseen(inputs, model.cohorts, self.items[0].get("split"))
        request = EvaluationRequest(
            inputs,
            rows=read_manifest(manifest, root) if manifest else (),
            output_dir=output_dir,
            overwrite=overwrite,
            tolerance_mm=tolerance_mm,
            judge=load(judge, str(model.device), trust=True) if judge else None,
            notices=model.notices + notices,
            ranks=join(),
        )
        return evaluate_model(model, request).failures
