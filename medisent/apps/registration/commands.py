"""The command that registers two scans."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import medisent
from medisent.errors import SettingsError
from medisent.inference.commands import Device, Output, Overwrite, Set, Trust, parse_overrides


def register(
    moving: Annotated[Path, Argument(help="The scan to move.")],
    fixed: Annotated[
        Path, Argument(help="The fixed scan, to align with. Results are on its grid.")
    ],
    output: Output,
    model: Annotated[
        Path | None,
        Option(
            metavar="RUN", help="A registration run for this pair of sequences. Default: no model."
        ),
    ] = None,
    transform: Annotated[
        Literal["rigid", "affine", "deformable"] | None,
        Option(help="With no model, the most flexible transform to try. Default: deformable."),
    ] = None,
    labels: Annotated[
        list[Path] | None,
        Option("--label", "--labels", metavar="FILE", help="A label of the moving scan, to warp."),
    ] = None,
    modality: Annotated[
        str | None, Option(help="The moving scan's modality. Default: the run's source modality.")
    ] = None,
    series: Annotated[str | None, Option(help="Which DICOM scan of MOVING.")] = None,
    fixed_series: Annotated[str | None, Option(help="Which DICOM scan of FIXED.")] = None,
    assignments: Set = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Align one scan with another, of any contrast. It needs no model."""
    from medisent.apps.registration.writer import register_files

    if model is None:
        if assignments or modality or trust:
            raise SettingsError("--set, --modality and --trust are for a run. Add --model.")
        align = partial(medisent.register, transform=transform or "deformable", device=device)
    else:
        if transform:
            raise SettingsError(
                "With a run, all stages are tried. Leave out either --transform or --model."
            )
        loaded: Any = medisent.load(
            model, device, overrides=parse_overrides(assignments), trust=trust
        )
        align = partial(loaded.register, modality=modality)
        if modality:
            loaded.side(modality)  # refuses one that it does not know
    given = [moving, fixed], labels or [], output.expanduser()
    register_files(align, *given, series=[series, fixed_series], overwrite=overwrite)


COMMANDS = [register]
