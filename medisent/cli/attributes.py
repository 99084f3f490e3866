"""The commands of the runs that make no masks: they render, classify or encode scans."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import medisent
from medisent.cli.options import (
    DatasetDir,
    Device,
    Inputs,
    Output,
    Overwrite,
    Run,
    Series,
    Split,
)
from medisent.engine.ranks import join

if TYPE_CHECKING:
    from medisent.tasks.inputs import Input
    from medisent.tasks.model import Model

Modality = Annotated[str | None, Option(help="Of the scans; of a manifest, which rows.")]


def _found(
    model: "Model", paths: list[Path], modality: str | None, **options: Any
) -> list["Input"]:
    from medisent.tasks.inputs import of_modality

    return of_modality(model.find(paths, **options), modality)


def harmonise(
    inputs: Inputs,
    output: Output,
    model: Run,
    site: Annotated[
        str | None,
        Option("--site", "--target", help="A training domain. Default: the one with most scans."),
    ] = None,
    reference: Annotated[
        Path | None, Option(metavar="SCAN", help="Or a scan whose contrast to take.")
    ] = None,
    modality: Modality = None,
    series: Series = None,
    split: Split = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Render each scan in one site's contrast, marked as synthetic."""
    from medisent.tasks.harmoniser import Harmoniser
    from medisent.tasks.outcome import exit_code
    from medisent.tasks.rendering import harmonise_all

    own, output = medisent.load(model, device).needs(Harmoniser), output.expanduser()
    found = _found(
        own,
        inputs,
        modality,
        series=series,
        split=split,
        dataset_dir=dataset_dir,
        output_dir=output,
    )
    failures = harmonise_all(
        own, found, output, site=site, reference=reference, overwrite=overwrite, ranks=join()
    )
    raise typer.Exit(exit_code(failures))


def counterfactual(
    inputs: Inputs,
    output: Output,
    model: Run,
    do: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An attribute to set.")
    ] = None,
    given: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="What is true of a scan, where no manifest says."),
    ] = None,
    modality: Modality = None,
    series: Series = None,
    split: Split = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Render each scan as it would be with other attributes, marked as synthetic."""
    from medisent.data.attributes import parse_values
    from medisent.tasks.imaginer import Imaginer
    from medisent.tasks.outcome import exit_code
    from medisent.tasks.rendering import imagine_all

    wanted, known = parse_values("do", do), parse_values("given", given)
    own, output = medisent.load(model, device).needs(Imaginer), output.expanduser()
    found = _found(
        own,
        inputs,
        modality,
        series=series,
        split=split,
        dataset_dir=dataset_dir,
        output_dir=output,
    )
    failures = imagine_all(
        own, found, output, do=wanted, given=known, overwrite=overwrite, ranks=join()
    )
    raise typer.Exit(exit_code(failures))


def classify(
    inputs: Inputs,
    output: Output,
    model: Run,
    modality: Modality = None,
    series: Series = None,
    split: Split = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write the class of each scan and of each of its slices, with a midnet run."""
    from medisent.tasks.outcome import exit_code
    from medisent.tasks.tabulating import classify_all
    from medisent.tasks.viewer import Classifier

    own, output = medisent.load(model, device).needs(Classifier), output.expanduser()
    found = _found(own, inputs, modality, series=series, split=split, dataset_dir=dataset_dir)
    raise typer.Exit(exit_code(classify_all(own, found, output, overwrite=overwrite, ranks=join())))


def encode(
    inputs: Inputs,
    output: Output,
    model: Run,
    modality: Modality = None,
    series: Series = None,
    split: Split = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write the code of each slice, with a vae or an infogan run."""
    from medisent.tasks.outcome import exit_code
    from medisent.tasks.tabulating import encode_all
    from medisent.tasks.viewer import Coder

    own, output = medisent.load(model, device).needs(Coder), output.expanduser()
    found = _found(own, inputs, modality, series=series, split=split, dataset_dir=dataset_dir)
    raise typer.Exit(exit_code(encode_all(own, found, output, overwrite=overwrite, ranks=join())))
