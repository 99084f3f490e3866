"""The command that renders scans in another modality."""

from pathlib import Path
from typing import Annotated

from typer import Option

from medisent.inference.commands import BatchOptions, Run, batch_command


@batch_command
def translate(
    batch: BatchOptions,
    model: Run,
    source: Annotated[
        str | None,
        Option("--source", "--modality", help="The scans' modality. Default: the run's source."),
    ] = None,
    target: Annotated[
        str | None, Option(help="The modality to render. Default: the run's other modality.")
    ] = None,
    reference: Annotated[
        Path | None,
        Option(metavar="SCAN", help="A scan of the target modality, to take the style from."),
    ] = None,
    seed: Annotated[
        int, Option(min=0, help="The seed of the random style, if there is no --reference.")
    ] = 0,
) -> None:
    """Render each scan in the other modality, marked as synthetic."""
    from medisent.apps.translation.writer import TranslationWriter

    options = {"source": source, "target": target, "reference": reference, "seed": seed}
    batch.write(batch.load(model, "translate"), None, TranslationWriter, **options)


COMMANDS = [translate]
