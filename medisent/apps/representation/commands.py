"""The commands that encode scans, and give one heart another's beat."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import medisent
from medisent.inference.commands import (
    AnyModality,
    BatchOptions,
    Device,
    Overwrite,
    Run,
    Trust,
    batch_command,
)


@batch_command
def encode(batch: BatchOptions, model: Run, modality: AnyModality = None) -> None:
    """Write the code of each slice, with a vae, infogan or sequential_vae run."""
    batch.write(batch.load(model, "encode"), modality)


def swap_beat(
    scan: Annotated[Path, Argument(help="The cine whose anatomy is kept.")],
    beat: Annotated[Path, Argument(help="The cine whose cardiac motion is taken.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .nii.gz file to write.")
    ],
    model: Run,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Give one cine another's beat, with a sequential_vae run. It is marked as synthetic."""
    from medisent.inference.inputs import files_of, refuse_replacing
    from medisent.io.atomic import refuse_existing

    refuse_replacing([output := output.expanduser()], files_of([], scan, beat))
    refuse_existing(output, overwrite=overwrite)
    made = medisent.load(model, device, trust=trust).swap_beat(scan, beat)
    made.save(output, overwrite=overwrite)
    typer.echo(f"Wrote {output}.", err=True)


COMMANDS = [encode, swap_beat]
