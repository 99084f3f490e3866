"""The command that renders counterfactuals."""

from typing import Annotated

from typer import Option

from medisent.inference.commands import AnyModality, BatchOptions, Run, batch_command


@batch_command
def counterfactual(
    batch: BatchOptions,
    model: Run,
    do: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="An attribute to change, and its new value."),
    ] = None,
    given: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE",
            help="An attribute's true value for the scans, where no manifest gives it.",
        ),
    ] = None,
    modality: AnyModality = None,
) -> None:
    """Render each scan as it would be with other attributes, marked as synthetic."""
    batch.write(batch.load(model, "counterfactual"), modality, do=do, given=given)


COMMANDS = [counterfactual]
