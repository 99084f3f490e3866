"""`medisent measure`, with the options of hearts."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option


def measure(
    masks: Annotated[
        list[Path],
        Argument(metavar="DIR_OR_MASK...", help="A results folder, or masks from any program."),
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="The folder for the tables and pages. Default: beside the masks.",
        ),
    ] = None,
    ed: Annotated[
        str | None,
        Option(metavar="FRAME", help="A heart's end-diastolic frame, counted from 0; or auto."),
    ] = None,
    es: Annotated[
        str | None,
        Option(metavar="FRAME", help="A heart's end-systolic frame, counted from 0; or auto."),
    ] = None,
    papillary: Annotated[
        Literal["blood", "muscle"] | None,
        Option(help="Whether papillary muscles count as blood or as muscle."),
    ] = None,
    classes: Annotated[
        str | None,
        Option(help="What the values of another program's masks mean, such as 'rv=1 myo=2 lv=3'."),
    ] = None,
    report: Annotated[bool, Option(help="Write index.html, and a page for each case.")] = True,
) -> None:
    """Measure masks as they are now, after corrections, and renew their tables and pages."""
    from medisent.apps.cardiac.results import analysis_for, apply_options
    from medisent.inference.batch import exit_code
    from medisent.results.measuring import Measuring

    adjust = partial(apply_options, ed=ed, es=es, papillary=papillary)
    measuring = Measuring(output and output.expanduser(), classes, report, analysis_for, adjust)
    raise typer.Exit(exit_code(measuring.run(masks), "masks"))
