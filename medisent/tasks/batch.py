"""Segmenting many scans into a folder."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from medisent.data.loading import RowReader
from medisent.errors import OutputError, SettingsError
from medisent.io.atomic import make_folder
from medisent.io.nifti import read_note
from medisent.io.volume import Volume, save_volume, voxel_digest
from medisent.networks.munit import TARGET
from medisent.progress import track
from medisent.tasks.inputs import Input
from medisent.tasks.outcome import Failures, noting_failure, refuse_if_all_failed
from medisent.tasks.segmenter import Segmenter
from medisent.tasks.segs import remove_segs, write_segs

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The masks that were written, those that were there already, and the scans that failed."""

    written: list[Path]
    skipped: list[Path]
    failures: Failures


def segment_all(
    segmenter: Segmenter,
    inputs: Sequence[Input],
    output_dir: Path,
    *,
    dicom_seg: bool = False,
    phases: str | None = None,
    overwrite: bool = False,
) -> Outcome:
    """Write `<case>.nii.gz` for each scan, and DICOM-SEG files beside it if asked.

    A mask counts as finished only if this model made it from this scan, which its header records.
    """
    has_lv = "lv" in segmenter.classes
    if (phases := phases or ("ed-es" if has_lv else "all")) not in ("ed-es", "all"):
        raise SettingsError(f"--phases must be ed-es or all, not {phases!r}.")
    if phases == "ed-es" and not has_lv:
        raise SettingsError(
            "ED and ES come from the class `lv`, which this model lacks. Use `all`."
        )
    make_folder(output_dir)
    outcome, reader = Outcome([], [], {}), RowReader()
    sources = {p.resolve() for own in inputs for p in (own.row.image, own.row.label) if p}
    for own in track(inputs, "Segmenting"):
        path = output_dir / f"{own.row.case}.nii.gz"
        with noting_failure(own.row.case, outcome.failures):
            if path.resolve() in sources:
                raise OutputError(f"{path} is one of the inputs. Choose another output folder.")
            volumes = own.read(reader)
            model = segmenter.expecting(own.row.modality, TARGET)
            origin = _origin(model, volumes)
            finished = path.exists() and not overwrite
            if finished and read_note(path).get("origin") != origin:
                raise OutputError(
                    f"{path} exists, but was not made from this scan by this model. "
                    "Choose another output folder, or add --overwrite."
                )
            if not finished:
                mask = model.segment(volumes)
                if overwrite:
                    remove_segs(path, mask.frames)
                save_volume(mask, path, overwrite=overwrite, origin=origin)
            (outcome.skipped if finished else outcome.written).append(path)
            if dicom_seg:
                write_segs(path, volumes[0], phases)
    if not (outcome.written or outcome.skipped):
        refuse_if_all_failed(outcome.failures, len(inputs))
    skipped = f"; {len(outcome.skipped)} were there already" * bool(outcome.skipped)
    logger.info("Wrote %d masks to %s%s.", len(outcome.written), output_dir, skipped)
    return outcome


def _origin(segmenter: Segmenter, volumes: Sequence[Volume]) -> str:
    parts = segmenter.fingerprint, volumes[0].affine.tolist(), list(map(voxel_digest, volumes))
    return hashlib.sha256(repr(parts).encode()).hexdigest()
