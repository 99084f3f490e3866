"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from medisent.errors import SettingsError

Manifests = Annotated[list[Path], Argument(metavar="MANIFEST...", show_default=False)]
Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
Split = Annotated[
    str | None, Option(help="train, val, test or all. Default: test, or all if no row is.")
]
Series = Annotated[
    str | None, Option(help="Which DICOM scan, as `medisent check FOLDER` lists them; or all.")
]
DatasetDir = Annotated[
    Path | None, Option(metavar="DIR", help="Where relative paths start, if not at the manifest.")
]
Set = Annotated[
    list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Change a setting.")
]
Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="Scans, folders or manifests.")]
Run = Annotated[Path, Option(metavar="RUN", help="The folder that training wrote.")]
Modality = Annotated[
    str | None, Option(help="Of the scans; of a manifest, which rows. Default: the run's target.")
]


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Return the values of `--set`, by their dotted names."""
    from medisent.bundle.catalogue import parse_yaml

    overrides = {}
    for text in assignments or ():
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise SettingsError(f"--set {text}: give a value too, as in training.minutes=20.")
        overrides[key] = parse_yaml(value, f"--set {text}") if value[:1] in ("[", "{") else value
    return overrides
