"""The command that gives one scan another's structures."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import medisent
from medisent.cli.options import Device, Output, Overwrite, Run


def mix(
    recipient: Annotated[Path, Argument(help="The scan whose style and surroundings stay.")],
    donor: Annotated[Path, Argument(help="The scan that gives the structures.")],
    output: Output,
    model: Run,
    classes: Annotated[str, Option(help="The structures, such as myo,lv.")],
    labels: Annotated[
        tuple[Path, Path] | None, Option(help="Of both scans. Default: the model segments them.")
    ] = None,
    label_classes: Annotated[
        str | None, Option(help="What the labels' values mean, such as 'rv=1 myo=2 lv=3'.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Render a new labelled scan from two, with an sdnet run; marked as synthetic."""
    from medisent.io.atomic import refuse_existing
    from medisent.reports.changes import write_mix_report
    from medisent.tasks.inputs import files_of, refuse_replacing

    names = "mixed.nii.gz", "mixed_gt.nii.gz", "report.html"
    paths = [output.expanduser() / name for name in names]
    refuse_replacing(paths, files_of([], recipient, donor, *labels or ()))
    refuse_existing(*paths, overwrite=overwrite)
    own, scans = medisent.load(model, device), [medisent.read_volume(p) for p in (recipient, donor)]
    made = medisent.mix(
        own, scans[0], scans[1], classes, labels=labels, label_classes=label_classes
    )
    for volume, path in zip(made, paths, strict=False):
        volume.save(path, overwrite=overwrite)
    write_mix_report(paths[2], scans[0], scans[1], *made)
    typer.echo(f"Wrote {', '.join(names)} to {output}.", err=True)
