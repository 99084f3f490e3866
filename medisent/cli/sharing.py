"""The commands that take training, or a trained run, beyond one site."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import medisent
from medisent.inference.commands import (
    DatasetDir,
    Device,
    Output,
    Overwrite,
    Set,
    Trust,
    parse_overrides,
)


def federate(
    bundle: Annotated[str, Argument(help="A bundle that `medisent bundles` lists.")],
    output: Output,
    manifests: Annotated[list[Path] | None, Argument(metavar="[MANIFEST...]")] = None,
    sites: Annotated[
        str | None,
        Option(
            metavar="A,B,...",
            help="The names of real sites. Only the job is written, and nothing is simulated.",
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(metavar="NAME_OR_FILE", help="A recipe's name, or a YAML file of settings."),
    ] = None,
    assignments: Set = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Train across sites with NVIDIA FLARE. It simulates one for each domain of the manifest."""
    from medisent.federation.launch import federate

    federate(
        bundle,
        manifests,
        output.expanduser(),
        recipe,
        parse_overrides(assignments),
        sites=None if sites is None else [name.strip() for name in sites.split(",")],
        dataset_dir=dataset_dir,
        device=device,
        overwrite=overwrite,
        trust=trust,
    )


def upgrade(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders that training wrote.")],
) -> None:
    """Rewrite an older run's configs for MONAI's programs. The old ones go to versions/."""
    from medisent.runs.upgrade import upgrade

    for run in runs:
        done = upgrade(run.expanduser())
        typer.echo(f"Upgraded {run}." if done else f"{run} is up to date.", err=True)


def export(
    run: Annotated[Path, Argument(help="The folder that training wrote, or cardiac_cine.")],
    output: Output,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format", help="The format to write: onnx, torchscript or bundle. Default: all three."
        ),
    ] = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Write a run's network as ONNX and TorchScript, and the run as a zipped bundle."""
    medisent.export(run, output, *filter(None, [formats]), overwrite=overwrite, trust=trust)
