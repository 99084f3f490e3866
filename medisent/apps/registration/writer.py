"""Writing registrations into folders, each with a report."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from medisent.apps.registration.model import RegistrationModel
from medisent.apps.registration.report import Alignment, write_registration_report
from medisent.apps.registration.result import Registration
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

OUTPUTS = (
    "warped.nii.gz",
    "displacement.nii.gz",
    "inverse.nii.gz",
    "registration.json",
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
    """Register the first scan to the second, and warp the first one's labels too."""
    paths = _claim(folder, labels, [*scans, *labels], overwrite=overwrite)
    moving, fixed = map(load_scan, scans, series)
    read = [read_label(path, like=moving) for path in labels]
    result = align(moving, fixed)
    _write(result, read, paths, [path.resolve().name for path in scans])
    folded = result.folded_share
    logger.info("Wrote %s; %.3f%% of the field folds. Open its report.html.", folder, 100 * folded)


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
        paths = _claim(self.folder / scan.row.case, labels, sources, overwrite=self.overwrite)
        result = self.model.register(reader.channels(moving)[0], scan.read(reader)[0])
        _write(
            result,
            [reader.label(moving) for _ in labels],
            paths,
            [moving.case, scan.row.image.name],
        )

    def conclude(self, results: dict[str, None], failures: Failures) -> None:
        """Each pair has a report of its own."""
        logger.info("Registered %d pairs into %s.", len(results), self.folder)


def _claim(
    folder: Path, labels: Sequence[Path], sources: Sequence[Path], *, overwrite: bool
) -> list[Path]:
    """Return the paths of `OUTPUTS` and then of the labels, if all may be written."""
    names = unique_names([(f"warped_{formats.stem(path)}", path) for path in labels])
    paths = [folder / name for name in (*OUTPUTS, *(f"{name}.nii.gz" for name in names))]
    refuse_replacing(paths, files_of([], *sources))
    refuse_existing(*paths, overwrite=overwrite)
    return paths


def _write(
    result: Registration, labels: Sequence[Volume], paths: Sequence[Path], names: Sequence[str]
) -> None:
    warped, field, inverse, summary, report, *label_paths = paths
    fixed, lengths = result.fixed, np.linalg.norm(result.displacement_mm, axis=-1)
    grid = fixed.array.shape, fixed.affine
    before, after = (
        resample(result.moving, *grid, shift, outside=np.nan)
        for shift in (None, result.displacement_mm)
    )
    figures = {
        "similarity_before": normalised_mutual_information(fixed.array, before),
        "similarity_after": normalised_mutual_information(fixed.array, after),
        "mean_mm": float(lengths.mean()),
        "largest_mm": float(lengths.max()),
        "folded_share": result.folded_share,
        "lowest_jacobian": float(result.jacobian.min()),
    }
    volumes = [result.warped, *map(result.warp_label, labels)]
    result.save_displacement(field, overwrite=True)
    result.save_displacement(inverse, inverse=True, overwrite=True)
    for volume, path in zip(volumes, [warped, *label_paths], strict=True):
        volume.save(path, overwrite=True)
    write_json(summary, figures)
    before = np.nan_to_num(before)
    found = Alignment(fixed, before, result.warped.array, result.displacement_mm, result.jacobian)
    write_registration_report(report, found, figures, names)
