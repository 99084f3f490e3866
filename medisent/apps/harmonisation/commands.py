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
        Option(
            "--site",
            "--target",
            help="The training domain whose contrast to take. Default: the domain with most scans.",
        ),
    ] = None,
    reference: Annotated[
        Path | None,
        Option(metavar="SCAN", help="A scan whose contrast to take, in place of --site."),
    ] = None,
    modality: AnyModality = None,
) -> None:
    """Render each scan in one site's contrast, marked as synthetic."""
    batch.write(batch.load(model, "harmonise"), modality, site=site, reference=reference)


COMMANDS = [harmonise]
