"""Writing registrations into folders, each with a report."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medisent.apps.registration.background import background_of
from medisent.apps.registration.model import RegistrationModel
from medisent.apps.registration.report import write_registration_report
from medisent.apps.registration.result import Registration, VolumeChange
from medisent.errors import OutputError
from medisent.inference.batch import Failures, Writer
from medisent.inference.inputs import Input, files_of, refuse_replacing
from medisent.inference.transforms import load_scan
from medisent.io import formats
from medisent.io.atomic import refuse_existing, write_json
from medisent.io.labels import read_label
from medisent.io.names import unique_names
from medisent.io.resample import resample
from medisent.io.volume import Volume
from medisent.metrics.similarity import normalised_mutual_information

logger = logging.getLogger(__name__)

SUMMARY = "registration.json"
OUTPUTS = (
    "warped.nii.gz",
    "displacement.nii.gz",
    "inverse.nii.gz",
    "transform.tfm",
    SUMMARY,
    "report.html",
)


def register_files(
    align: Callable[[Volume, Volume], Registration],
    scans: Sequence[Path],
    labels: Sequence[Path],
    folder: Path,
    *,
    series: Sequence[str | None],
    overwrite: bool,
) -> None:
    """Register the moving scan to the fixed scan, and warp the moving scan's labels too."""
    claimed = _claim(folder, labels, [*scans, *labels], overwrite=overwrite)
    moving, fixed = map(load_scan, scans, series)
    read = [read_label(path, like=moving) for path in labels]
    result = align(moving, fixed)
    changes = _write(result, read, claimed, [path.resolve().name for path in scans])
    for kept in (True, False):
        if names := [name for name, is_kept in result.stages.items() if is_kept == kept]:
            heading = "Stages kept" if kept else "Stages dropped, for want of a clear gain"
            logger.info("%s: %s.", heading, ", ".join(names))
    if result.stages.get("rigid"):
        sizes = map(np.linalg.norm, (result.turn_degrees, result.shift_mm))
        logger.info("The moving scan was turned by %.1f degrees and shifted by %.1f mm.", *sizes)
    for file, of_file in changes.items():
        for name, change in of_file.items():
            logger.info("Change of volume in %s, class %s: %s.", file, name, change.in_words)
    for flag in result.flags:
        logger.warning("%s", flag)
    logger.info("Wrote %s. Open its report.html.", folder)


class RegistrationWriter(Writer):
    """Writes a folder for each pair of a manifest, named after its moving case."""

    TITLE = "Registering"
    model: RegistrationModel

    def write(self, scan: Input) -> None:
        """Register one pair, and warp the moving scan's label too."""
        moving, reader = scan.moving, self.reader
        assert moving is not None
        labels = [moving.label] if moving.label else []
        sources = [moving.image, scan.row.image, *labels]
        claimed = _claim(self.folder / scan.row.case, labels, sources, overwrite=self.overwrite)
        result = self.model.register(reader.channels(moving)[0], scan.read(reader)[0])
        read = [reader.label(moving) for _ in labels]
        _write(result, read, claimed, [moving.case, scan.row.image.name])
        for flag in result.flags:
            logger.warning("%s: %s", scan.row.case, flag)

    def conclude(self, results: dict[str, None], failures: Failures) -> None:
        """Write nothing for the batch, since each pair has its own report."""
        logger.info("Registered %d pairs into %s.", len(results), self.folder)


class _Claimed(NamedTuple):
    """The paths of `OUTPUTS`, of the warped labels, and of an earlier registration's labels."""

    outputs: list[Path]
    labels: list[Path]
    earlier_labels: list[Path]


def _claim(
    folder: Path, labels: Sequence[Path], sources: Sequence[Path], *, overwrite: bool
) -> _Claimed:
    """Return the paths to write and to remove, if that loses none of a user's own files."""
    names = [f"warped_{name}" for name in unique_names([(formats.stem(p), p) for p in labels])]
    outputs, warped = [folder / name for name in OUTPUTS], [folder / f"{n}.nii.gz" for n in names]
    earlier = sorted(folder.glob("warped_*.nii.gz")) if (folder / SUMMARY).exists() else []
    refuse_replacing([*outputs, *warped, *earlier], files_of([], *sources))
    refuse_existing(*outputs, *warped, overwrite=overwrite)
    hashes = _recorded_hashes(folder / SUMMARY)
    for path in earlier:
        is_asked_for = path in warped and path.name not in hashes
        if not is_asked_for and hashes.get(path.name) != _sha256(path):
            raise OutputError(
                f"{path} was edited, or is not listed in {SUMMARY}, so it may be your own work. "
                "Beside a new registration it would pass for one of that registration's labels. "
                "Move or delete the file, or choose another output folder."
            )
    return _Claimed(outputs, warped, earlier)


def _recorded_hashes(summary: Path) -> dict[str, str]:
    """Return the hash of each label that a summary lists; none if it is absent or unreadable."""
    try:
        labels = json.loads(summary.read_bytes())["labels"]
        return {name: label["sha256"] for name, label in labels.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _write(
    result: Registration, labels: Sequence[Volume], claimed: _Claimed, names: Sequence[str]
) -> dict[str, dict[str, VolumeChange]]:
    """Write all files, and return the changes of volume for each label's file."""
    warped, field, inverse, transform, summary, report = claimed.outputs
    fixed, lengths = result.fixed, np.linalg.norm(result.displacement_mm, axis=-1)
    before, after = (
        resample(result.moving, fixed.array.shape, fixed.affine, shift, outside=np.nan)
        for shift in (None, result.displacement_mm)
    )
    by_file = {path.name: label for path, label in zip(claimed.labels, labels, strict=True)}
    changes = {file: result.volume_changes(label) for file, label in by_file.items()}
    warped_labels = {file: result.warp_label(label) for file, label in by_file.items()}
    for path in claimed.earlier_labels:
        path.unlink()
    result.save_displacement(field, overwrite=True)
    result.save_displacement(inverse, inverse=True, overwrite=True)
    result.save_transform(transform, overwrite=True)
    result.warped.save(warped, overwrite=True)
    for path in claimed.labels:
        warped_labels[path.name].save(path, overwrite=True)
    figures = {
        "flags": result.flags,
        "stages": result.stages,
        "distinctness": result.distinctness,
        "similarity_before": normalised_mutual_information(fixed.array, before),
        "similarity_after": normalised_mutual_information(fixed.array, after),
        "turn_degrees": result.turn_degrees,
        "shift_mm": result.shift_mm,
        "mean_mm": float(lengths.mean()),
        "largest_mm": float(lengths.max()),
        "folded_share": result.folded_share,
        "lowest_jacobian": float(result.jacobian.min()),
        "labels": {
            path.name: {
                "sha256": _sha256(path),
                "classes": {name: each._asdict() for name, each in changes[path.name].items()},
            }
            for path in claimed.labels
        },
    }
    write_json(summary, figures)
    before = np.nan_to_num(before, nan=background_of(result.moving.array))
    write_registration_report(
        report, result, names, before=before, labels=warped_labels, changes=changes
    )
    return changes
