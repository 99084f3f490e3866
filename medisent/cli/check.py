"""What `medisent check` prints."""

from pathlib import Path

import typer

from medisent.data.manifests.importers.nnunet import is_dataset
from medisent.data.manifests.manifest import is_manifest
from medisent.errors import ImageError
from medisent.io import archives, formats
from medisent.io.discovery import Found, find_scans
from medisent.io.geometry import describe_grid
from medisent.io.read import read_volume
from medisent.progress import track


def run_check(paths: list[Path], *, series: str | None, dataset_dir: Path | None) -> int:
    """Check manifests together, and folders and scans one by one. Return the exit code."""
    manifests = [path for path in paths if is_manifest(path) or is_dataset(path)]
    problems = sum(_list_scans(path, series) for path in paths if path not in manifests)
    if manifests:
        from medisent.data.manifests.checks import (
            check_manifest,  # SciPy would double the time for a scan
        )

        findings = check_manifest(manifests, dataset_dir)
        for name, facts in findings.domains.items():
            typer.echo(f"Domain {name}" if name else "No domain")
            typer.echo("".join(f"  {key:10}{text}\n" for key, text in facts.items()))
        for note in findings.notes:
            typer.echo(f"Note: {note}")
        for problem in findings.problems:
            typer.echo(f"Problem: {problem}")
        problems += len(findings.problems)
    typer.echo(f"Problems found: {problems}." if problems else "No problems found.")
    return 2 if problems else 0


def _list_scans(path: Path, series: str | None) -> int:
    is_folder = archives.is_folder(path := formats.as_meant(path))
    found = find_scans(path, series=series or "all") if is_folder else [Found("", path)]
    if not found:
        raise ImageError(f"{path}: no scan was found. It needs {formats.READABLE} files.")
    problems = 0
    for entry in track(found, "Checking scans"):
        title = f"{entry.path}, {entry.scan}" if entry.scan else str(entry.path)
        try:
            volume = entry.read() if is_folder else read_volume(path, series=series)
        except ImageError as error:
            problems += 1
            typer.echo(f"{title}\n  Problem: {error}")
        else:
            frames = f", {volume.frames} frames" * (volume.frames > 1)
            typer.echo(f"{title}\n  {describe_grid(volume.array.shape, volume.affine)}{frames}")
    if len(keys := [entry.scan.key for entry in found if entry.scan]) > 1:
        typer.echo(f"Choose a DICOM scan with its folder and, for example, --series {keys[0]}.")
    return problems
