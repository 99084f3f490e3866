"""The commands that go from one modality to another."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import medisent
from medisent.cli.options import (
    DatasetDir,
    Device,
    Inputs,
    Output,
    Overwrite,
    Run,
    Series,
    Set,
    Split,
    parse_overrides,
)
from medisent.engine.ranks import join


def translate(
    inputs: Inputs,
    output: Output,
    model: Run,
    source: Annotated[
        str | None,
        Option("--source", "--modality", help="The scans' modality. Default: the run's source."),
    ] = None,
    target: Annotated[str | None, Option(help="What to render. Default: the other one.")] = None,
    reference: Annotated[
        Path | None, Option(metavar="SCAN", help="A scan of the target, to take the style from.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Draws the style, if there is no reference.")] = 0,
    series: Series = None,
    split: Split = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Render each scan in the other modality, marked as synthetic."""
    from medisent.tasks.inputs import find_inputs
    from medisent.tasks.outcome import exit_code
    from medisent.tasks.translating import translate_all
    from medisent.tasks.translator import Translator

    translator = medisent.load(model, device).needs(Translator)
    found = find_inputs(
        inputs, None, series=series, split=split, dataset_dir=dataset_dir, output_dir=output
    )
    failures = translate_all(
        translator,
        found,
        output.expanduser(),
        source=source,
        target=target,
        reference=reference,
        seed=seed,
        overwrite=overwrite,
        ranks=join(),
    )
    raise typer.Exit(exit_code(failures))


def register(
    moving: Annotated[Path, Argument(help="The scan to deform.")],
    fixed: Annotated[Path, Argument(help="The scan to match. Results are on its grid.")],
    output: Output,
    model: Run,
    labels: Annotated[
        list[Path] | None,
        Option("--label", "--labels", metavar="FILE", help="A label of the moving scan, to warp."),
    ] = None,
    modality: Annotated[
        str | None, Option(help="The moving scan's. Default: the run's source.")
    ] = None,
    series: Annotated[str | None, Option(help="Which DICOM scan of MOVING.")] = None,
    fixed_series: Annotated[str | None, Option(help="Which DICOM scan of FIXED.")] = None,
    assignments: Set = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Deform one scan to match another of a different modality."""
    from medisent.tasks.registering import register_files
    from medisent.tasks.registrar import Registrar

    registrar = medisent.load(model, device, overrides=parse_overrides(assignments)).needs(
        Registrar
    )
    if modality:
        registrar.side(modality)
    register_files(
        registrar,
        [moving, fixed],
        labels or [],
        output.expanduser(),
        series=[series, fixed_series],
        modality=modality,
        overwrite=overwrite,
    )
