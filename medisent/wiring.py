"""What the bundles' configs call. Stored runs name these functions, so they must keep working.

MONAI's `check_properties` builds every id of a config that has no manifest and no weights. So an
id that needs data is None or empty until it has some, and what is missing is refused by `run`.
"""

import functools
import inspect
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import pandas as pd
from monai.data import Dataset
from monai.inferers import Inferer as MonaiInferer
from pydantic import TypeAdapter, ValidationError
from torch import nn

from medisent.apps.cardiac.choosing import choose_cine
from medisent.bundle import guard, runs
from medisent.bundle.catalogue import Layer, find_bundle, find_run, read_recipe
from medisent.bundle.edits import edited_ids
from medisent.bundle.graphs import scriptable
from medisent.bundle.preparation import Request
from medisent.bundle.session import Session
from medisent.bundle.settings import Settings, as_stored, check_section, check_settings, merge
from medisent.bundle.versions import make_current, next_version
from medisent.data.datalist import datalist_rows
from medisent.data.manifest import read_manifest
from medisent.data.sampler import Sampler
from medisent.data.scratch import Scratch
from medisent.data.settings import DataSettings
from medisent.engine.devices import choose_device
from medisent.engine.ranks import join
from medisent.engine.trainer import EPOCH_STEPS, Trainer
from medisent.engine.validator import Validator
from medisent.errors import MedisentError, SettingsError
from medisent.evaluation.request import EvaluationRequest, evaluate_model
from medisent.evaluation.unseen import unseen
from medisent.networks.inference import Inferer
from medisent.resources import BUNDLES
from medisent.tasks.batch import Failures, exit_code, listing
from medisent.tasks.inputs import Input, find_inputs, inputs_of_pairs, inputs_of_rows, of_modality
from medisent.tasks.loading import assemble, load, settings_for_inference
from medisent.tasks.model import Model

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MonaiInferer.register(Inferer)


def _check_arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise SettingsError(f"The config's {function.__name__} {error}. Leave it out.") from None


def _refusing(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under `python -m monai.bundle`, end with one message in place of its tracebacks."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            _check_arguments(function, *args, **kwargs)
            return function(*args, **kwargs)
        except MedisentError as error:
            if not guard.is_monai_command():
                raise
            sys.stderr.write(f"Error: {error}\n")
            raise SystemExit(2) from None

    return guarded


def _typed(kind: type[Result], name: str, value: Any) -> Result:
    """MONAI's command line leaves `false` as text, which would count as true."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise SettingsError(f"--{name} must be a {kind.__name__}, not {value!r}.") from None


def _required(name: str, value: Any) -> Any:
    if value is None:
        raise SettingsError(f"--{name} is missing. Add it to the command.")
    return value


def _settings(bundle: str, **sections: Any) -> Settings:
    found = find_bundle(bundle)
    return check_settings(found, as_stored(found, sections))


@_refusing
def check_config() -> None:
    """Refuse unknown keys and bad settings."""
    guard.check_workflow()


@_refusing
def network(bundle: str, model: dict[str, Any], data: dict[str, Any]) -> nn.Module:
    """Return the network, untrained, and in evaluation mode for those who load its weights."""
    settings = _settings(bundle, model=model, data=data)
    return scriptable(settings.build().network.eval(), settings)


@_refusing
def inferer(bundle: str, model: dict[str, Any]) -> Inferer:
    """Return the sliding-window inferer."""
    data = find_bundle(bundle).values["data"]
    return _settings(bundle, model=model, data=data).model.inferer()


@_refusing
def training_session(
    bundle: str,
    sections: Layer,
    manifest: Any,
    output_dir: Any,
    resume: Any,
    overwrite: Any,
    recipe: Any,
    dataset_dir: Any,
    device: Any,
    training_data: Any = (),
    validation_data: Any = (),
    bundle_root: Any = ".",
) -> Session | None:
    """Check the settings and the data, if there are data and a folder for the run."""
    guard.check_ids()  # a config may have an `initialize` of its own
    base, overrides = guard.split_sections(sections)
    if epochs := guard.epochs_asked():
        steps = int(overrides.setdefault("training", {}).get("steps") or epochs * EPOCH_STEPS)
        overrides["training"]["steps"] = min(steps, epochs * EPOCH_STEPS)
    root, in_place = Path(bundle_root).expanduser(), False
    if training_data and output_dir is None and _is_users_bundle(root):
        output_dir, in_place = next_version(root), True
        if (root / runs.WEIGHTS).exists():
            overrides.setdefault("training", {}).setdefault("start_from", str(root))
    if training_data or validation_data:
        if manifest is not None:
            raise SettingsError(
                "Both --manifest and train::dataset::data or validate::dataset::data are given. "
                "Give the manifest alone, or the lists."
            )
        manifest = _datalist(merge(base, overrides), training_data, validation_data)
    if manifest is None or output_dir is None:
        return None
    session = Session(
        bundle,
        manifest,
        output_dir,
        base=base,
        recipe=recipe,
        overrides=overrides,
        dataset_dir=dataset_dir,
        device=device,
        resume=_typed(bool, "resume", resume),
        overwrite=_typed(bool, "overwrite", overwrite),
        trust=True,  # MONAI runs the config as code anyway
    )
    if in_place:
        session.when_finished = make_current
    return session


def _is_users_bundle(root: Path) -> bool:
    return (root / "configs/train.json").exists() and root.resolve().parent != BUNDLES.resolve()


def _datalist(values: Layer, training: Any, validation: Any) -> pd.DataFrame:
    """Label values mean what they do in the masks of the bundle, or of the run it starts from."""
    data = check_section(DataSettings, "data", values["data"])
    classes, channels, numbers = data.classes, data.channels, data.class_values
    if donor := values["training"].get("start_from"):
        trained = runs.trained_settings(find_run(donor)).data
        if classes in (None, trained.classes):
            classes, numbers = trained.classes, trained.class_values | numbers
        channels = channels or trained.channels
    named = data.model_copy(update={"classes": classes, "class_values": numbers}).mask_values()
    cell = {"classes": " ".join(f"{name}={value}" for name, value in named.items())}
    rows = []
    for entries, split, id_ in ((training, "", "train"), (validation, "val", "validate")):
        if isinstance(entries, list | tuple):
            entries = [cell | entry if isinstance(entry, dict) else entry for entry in entries]
        rows += datalist_rows(entries, split, (), channels or (), f"{id_}::dataset::data")
    return pd.DataFrame(rows)


@_refusing
def trainer(
    session: Session | None,
    max_epochs: Any,
    train_handlers: Sequence[Any] = (),
    val_handlers: Sequence[Any] = (),
    dataset: Sampler | None = None,
) -> Trainer | None:
    """Return the session's trainer, at the run's last checkpoint."""
    if session is None:
        return None
    if dataset is not None and not isinstance(dataset, Sampler):  # as 0.1.0's configs give it
        raise SettingsError("The trainer's dataset would be passed over. Give --manifest.")
    handlers = {"train_handlers": train_handlers, "val_handlers": val_handlers}
    return Trainer(session.job, max_epochs=_typed(int, "max_epochs", max_epochs), **handlers)


@_refusing
def validator(
    bundle: str,
    sections: Layer,
    recipe: Any,
    manifest: Any,
    dataset_dir: Any,
    output_dir: Any,
    device: Any,
    val_handlers: Sequence[Any] = (),
) -> Validator | None:
    """Return what scores any weights on the validation rows. Training itself has no use for it."""
    if manifest is None or output_dir is None:
        return None
    base, overrides = guard.split_sections(sections)
    layers = read_recipe(str(recipe)) if recipe else {}, overrides
    request = Request.of(find_bundle(bundle), base, layers, trust=True)
    device = choose_device(device)
    prepared = request.prepare(read_manifest(manifest, dataset_dir, for_training=True), device)
    scratch = Scratch()
    cases = prepared.validation(scratch.path)
    made = Validator(prepared.method, cases, device, val_handlers)
    weakref.finalize(made, lambda: scratch.remove())  # the scans last as long as it does
    return made


@_refusing
def train(session: Session | None, trainer: Trainer, manifest: Any, output_dir: Any) -> None:
    """Train to the end of the budget."""
    if session is None:
        raise SettingsError(f"--{'manifest' if output_dir else 'output_dir'} is missing. Add it.")
    session.run(trainer)


@_refusing
def segmenter(
    bundle: str,
    bundle_root: Any,
    model: Any,
    data: Any,
    network: Any,
    preprocessing: Any,
    inferer: Any,
    postprocessing: Any,
    device: Any,
) -> Callable[[], Model]:
    """Return a function that loads the weights at `bundle_root` into the config's network."""
    parts = {"network": network, "inferer": inferer, "edits": edited_ids(guard.current_config())}
    parts |= {"preprocessing": preprocessing, "postprocessing": postprocessing, "device": device}

    def loaded() -> Model:
        folder = Path(bundle_root).expanduser()
        settings = settings_for_inference(folder, {"model": model, "data": data}, bundle=bundle)
        return assemble(folder, settings, **parts)

    return loaded


@_refusing
def scans(
    data: dict[str, Any],
    manifest: Any,
    dataset_dir: Any,
    split: Any,
    series: Any,
    output_dir: Any,
    modality: Any = None,
    model: Any = None,
) -> list[dict[str, Any]]:
    """Return an item for each scan of the manifest's split, or else of the folder."""
    found, settings = [], check_section(DataSettings, "data", data)
    channels, split = settings.channels, None if split is None else str(split)
    if manifest is not None and series is not None:
        raise SettingsError("--series is for a folder. A manifest has a `series` column for that.")
    if manifest is None and split is not None:
        raise SettingsError("--split chooses among a manifest's rows. Give --manifest too.")
    if manifest is not None:
        rows = read_manifest(manifest, dataset_dir)
        found = inputs_of_rows(rows, channels, split, loose=settings.loose_channels)
    elif dataset_dir is not None:
        series = ",".join(map(str, series)) if isinstance(series, tuple) else series
        skip = output_dir and Path(output_dir)
        series = series or (choose_cine if model and model.get("cardiac") else "all")
        found = find_inputs([Path(dataset_dir)], channels, series=series, output_dir=skip)
    found = found and of_modality(found, modality)
    return [{"image": scan.row.image, "input": scan, "split": split} for scan in found]


@_refusing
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


def _refuse_options(options: Iterable[str], known: Container[str]) -> None:
    if unknown := [name for name in options if name not in known]:
        raise SettingsError(f"evaluator::{unknown[0]} would have no effect. Leave it out.")


class Evaluator(ABC):
    """Runs a model over the scans of a dataset, and carries on past bad ones."""

    def __init__(
        self,
        segmenter: Callable[[], Model],
        dataset: Dataset,
        output_dir: Any,
        overwrite: Any,
        **options: Any,
    ) -> None:
        self.segmenter, self.items = segmenter, dataset.data
        self.output_dir, self.overwrite, self.options = output_dir, overwrite, options

    @abstractmethod
    def work(
        self, model: Model, inputs: Sequence[Input], output_dir: Path, overwrite: bool
    ) -> Failures:
        """Write the outputs, and return the scans that gave none."""

    @_refusing
    def run(self) -> None:
        """If some scans gave no output, the command ends with the code 1."""
        guard.check_ids()  # a config may have an `initialize` of its own
        _required("manifest or --dataset_dir", self.items or None)
        output_dir = Path(_required("output_dir", self.output_dir)).expanduser()
        model, inputs = self.segmenter(), [item.get("input") for item in self.items]
        if None in inputs:  # other programs put their own items into `dataset::data`
            inputs = find_inputs([Path(item["image"]) for item in self.items], model.channels)
        failures = self.work(model, inputs, output_dir, _typed(bool, "overwrite", self.overwrite))
        if exit_code(failures):
            if guard.is_monai_command():
                raise SystemExit(1)
            raise MedisentError(f"Some scans gave no output:\n{listing(failures)}")


class OutputWriter(Evaluator):
    """The `evaluator` of inference.json. Its options are those of the model's writer."""

    def work(
        self, model: Model, inputs: Sequence[Input], output_dir: Path, overwrite: bool
    ) -> Failures:
        """Write what the bundle makes of each scan."""
        writer, options = model.writer_class(), dict(self.options)
        parameters = inspect.signature(writer).parameters
        _refuse_options(options, parameters)
        if "synthetic" in parameters:  # a bundle writes all that it makes
            options.setdefault("synthetic", True)
        for name, parameter in parameters.items():
            if name in options and isinstance(parameter.default, bool):
                options[name] = _typed(bool, name, options[name])
        return writer(model, inputs, output_dir, overwrite=overwrite, **options).run(join())


# The configs of runs stored by 0.1.0 name these.
MaskWriter = FieldWriter = HarmonisedWriter = CounterfactualWriter = TableWriter = OutputWriter


class Scorer(Evaluator):
    """The `evaluator` of evaluate.json."""

    def work(
        self, model: Model, inputs: Sequence[Input], output_dir: Path, overwrite: bool
    ) -> Failures:
        """Score each labelled scan."""
        _refuse_options(self.options, ("tolerance_mm", "judge", "manifest", "dataset_dir"))
        tolerance_mm = _typed(float, "tolerance_mm", self.options["tolerance_mm"])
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
