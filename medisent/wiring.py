"""What the bundles' configs call. Stored runs name these functions, so they must keep working."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from monai.data import Dataset
from pydantic import TypeAdapter, ValidationError
from torch import nn

from medisent.bundle import guard
from medisent.bundle.catalogue import Layer, find_bundle
from medisent.bundle.session import Session
from medisent.bundle.settings import Settings, check_settings
from medisent.data.manifest import read_manifest
from medisent.data.patches import Patches
from medisent.engine.trainer import Trainer
from medisent.errors import MedisentError, SettingsError
from medisent.evaluation.evaluate import evaluate_rows
from medisent.networks.inference import WindowInferer
from medisent.tasks.batch import segment_all
from medisent.tasks.inputs import Input, find_inputs, inputs_of_rows
from medisent.tasks.outcome import exit_code
from medisent.tasks.segmenter import Segmenter, settings_for_inference

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _refusing(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under `python -m monai.bundle`, end with one message in place of its tracebacks."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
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
    return check_settings(find_bundle(bundle), sections)


@_refusing
def check_config() -> None:
    """Refuse unknown keys and bad settings."""
    guard.check_workflow()


@_refusing
def network(bundle: str, model: dict[str, Any], data: dict[str, Any]) -> nn.Module:
    """Return the network, untrained."""
    return _settings(bundle, model=model, data=data).build().network


@_refusing
def inferer(bundle: str, model: dict[str, Any]) -> WindowInferer:
    """Return the sliding-window inferer."""
    return _settings(bundle, model=model).model.inferer()


@_refusing
def training_session(
    bundle: str,
    sections: Layer,
    manifest: Any,
    output_dir: Any,
    resume: Any,
    overwrite: Any,
    **rest: Any,
) -> Session:
    """Check the data and prepare the run's folder."""
    base, overrides = guard.split_sections(bundle, sections)
    return Session(
        bundle,
        _required("manifest", manifest),
        _required("output_dir", output_dir),
        base=base,
        overrides=overrides,
        resume=_typed(bool, "resume", resume),
        overwrite=_typed(bool, "overwrite", overwrite),
        **rest,
    )


@_refusing
def trainer(session: Session, dataset: Patches, **options: Any) -> Trainer:
    """Return the trainer, at the run's last checkpoint."""
    return Trainer(session.job, dataset, **options)


@_refusing
def segmenter(bundle: str, bundle_root: Any, model: Any, data: Any, **parts: Any) -> Segmenter:
    """Load the weights of the run at `bundle_root` into the config's network."""
    folder = Path(bundle_root).expanduser()
    settings = settings_for_inference(folder, {"model": model, "data": data}, bundle=bundle)
    return Segmenter(folder, settings, **parts)


@_refusing
def scans(
    segmenter: Segmenter, manifest: Any, dataset_dir: Any, split: Any, series: Any, output_dir: Any
) -> list[dict[str, Any]]:
    """Return an item for each scan of the manifest's split, or else of the folder."""
    if manifest is None:
        folder = Path(_required("manifest or --dataset_dir", dataset_dir))
        output = Path(_required("output_dir", output_dir))
        series = ",".join(map(str, series)) if isinstance(series, tuple) else series
        found = find_inputs([folder], segmenter, series=series or "all", output_dir=output)
    else:
        rows = read_manifest(manifest, dataset_dir)
        found = inputs_of_rows(rows, segmenter.channels, None if split is None else str(split))
    return [{"image": own.row.image, "input": own} for own in found]


def _inputs(dataset: Dataset, segmenter: Segmenter) -> Sequence[Input]:
    """Other programs put their own `{"image": path}` items into `dataset::data`."""
    if all("input" in item for item in dataset.data):
        return [item["input"] for item in dataset.data]
    return find_inputs([Path(item["image"]) for item in dataset.data], segmenter)


@_refusing
def mask_writer(
    segmenter: Segmenter,
    dataset: Dataset,
    output_dir: Any,
    dicom_seg: Any,
    phases: Any,
    overwrite: Any,
) -> Callable[[], int]:
    """Return a job that writes a mask for each scan, and gives the exit code."""
    work = functools.partial(
        segment_all,
        segmenter,
        _inputs(dataset, segmenter),
        Path(_required("output_dir", output_dir)).expanduser(),
        dicom_seg=_typed(bool, "dicom_seg", dicom_seg),
        phases=phases,
        overwrite=_typed(bool, "overwrite", overwrite),
    )
    return lambda: exit_code(work().failures)


@_refusing
def scorer(
    segmenter: Segmenter, dataset: Dataset, output_dir: Any, tolerance_mm: Any, overwrite: Any
) -> Callable[[], int]:
    """Return a job that scores each labelled scan, and gives the exit code."""
    work = functools.partial(
        evaluate_rows,
        _inputs(dataset, segmenter),
        segmenter,
        output_dir=Path(_required("output_dir", output_dir)).expanduser(),
        tolerance_mm=_typed(float, "tolerance_mm", tolerance_mm),
        overwrite=_typed(bool, "overwrite", overwrite),
    )
    return lambda: exit_code(work().failures)


@_refusing
def run(job: Callable[..., Any], *arguments: Any) -> Any:
    """Do the config's work. If some scans gave no output, the command ends with the code 1."""
    result = job(*arguments)
    if result == 1:
        if guard.is_monai_command():
            raise SystemExit(1)
        raise MedisentError("Some scans gave no output. They are listed in the log.")
    return result
