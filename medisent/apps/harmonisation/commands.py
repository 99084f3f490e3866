"""The command that harmonises scans."""

from pathlib import Path
from typing import Annotated

from typer import Option

from medisent.inference.commands import AnyModality, BatchOptions, Run, batch_command


@batch_command
def harmonise(
    batch: BatchOptions,
    model: Run,
    site: Annotated[
        str | None,
        Option("--site", "--target", help="A training domain. Default: the one with most scans."),
    ] = None,
    reference: Annotated[
        Path | None, Option(metavar="SCAN", help="Or a scan whose contrast to take.")
    ] = None,
    modality: AnyModality = None,
) -> None:
    """Render each scan in one site's contrast, marked as synthetic."""
    batch.write(batch.load(model, "harmonise"), modality, site=site, reference=reference)


COMMANDS = [harmonise]
