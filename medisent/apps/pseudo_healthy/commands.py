"""The commands that take lesions out of scans, and paint them in."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import medisent
from medisent.inference.commands import (
    BatchOptions,
    Device,
    Modality,
    Overwrite,
    Run,
    Series,
    Trust,
    batch_command,
)


@batch_command
def pseudo_healthy(batch: BatchOptions, model: Run, modality: Modality = None) -> None:
    """Write each scan without its lesions, their mask and the difference."""
    from medisent.apps.pseudo_healthy.writer import PseudoHealthyWriter

    batch.write(batch.load(model, "pseudo_healthy"), modality, PseudoHealthyWriter)


def paint_lesion(
    scan: Annotated[Path, Argument(help="A healthy scan.")],
    mask: Annotated[
        Path, Argument(help="A mask of where the lesion is to be, on the scan's grid.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .nii.gz file to write.")
    ],
    model: Run,
    series: Series = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Paint a mask's lesion into a scan, marked as synthetic."""
    from medisent.inference.inputs import files_of, refuse_replacing
    from medisent.io.atomic import refuse_existing

    refuse_replacing([output := output.expanduser()], files_of([], scan, mask))
    refuse_existing(output, overwrite=overwrite)
    medisent.load(model, device, trust=trust).paint(scan, mask, series=series).save(
        output, overwrite=overwrite
    )
    typer.echo(f"Wrote {output}.", err=True)


COMMANDS = [pseudo_healthy, paint_lesion]
