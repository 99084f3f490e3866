"""Segmenting many scans into a folder."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from medisent.apps.segmentation import exports, volumes
from medisent.apps.segmentation.model import Segmenter
from medisent.apps.segmentation.review import REMOVED, removal_notice
from medisent.apps.segmentation.soft import SoftMask, map_paths, write_maps
from medisent.errors import OutputError, SettingsError
from medisent.io.atomic import refuse_existing
from medisent.io.labels import read_label
from medisent.io.nifti import read_note
from medisent.io.volume import Volume, save_volume, voxel_digest
from medisent.tasks.batch import Failures, Writer, noting_failure
from medisent.tasks.inputs import Input, refuse_replacing

logger = logging.getLogger(__name__)


class Written(NamedTuple):
    """One scan's outcome: whether its mask is new, what `describe` gave, and any later failure.

    Attributes:
        view: Its slices for the page of uncertainty, if it is drawn there.
    """

    is_new: bool
    description: Any
    failure: Failures
    view: Any = None


@dataclass
class MaskWriter(Writer):
    """Writes `<case>.nii.gz` for each scan, its volumes, colour tables, and any further formats.

    A mask counts as finished only if this model made it from this scan, which its header records.
    With `synthetic`, a model that also draws scans has them written as `<case>_<name>.nii.gz`.
    """

    TITLE = "Segmenting"
    #: The choices of a cine's frames for the further formats. The first is the default.
    PHASES: ClassVar[tuple[str, ...]] = ("all",)
    model: Segmenter
    dicom_seg: bool = False
    rtstruct: bool = False
    seg_nrrd: bool = False
    phases: str | None = None
    report: bool = True
    synthetic: bool = False
    probabilities: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        wanted = {
            exports.SEG_NRRD: self.seg_nrrd,
            exports.SEG: self.dicom_seg,
            exports.RTSTRUCT: self.rtstruct,
        }
        self.endings = [ending for ending, is_wanted in wanted.items() if is_wanted]
        self.phases = self.phases or self.PHASES[0]
        if self.phases not in ("ed-es", "all"):
            raise SettingsError(f"--phases must be ed-es or all, not {self.phases!r}.")
        if self.phases not in self.PHASES:
            raise SettingsError("ED and ES need a model of hearts, with the class `lv`. Use `all`.")

    def check(self) -> None:
        """Refuse a `volumes.csv` that is something else."""
        volumes.earlier_table(self.folder / volumes.FILE, overwrite=self.overwrite)

    def write(self, scan: Input) -> Written:
        """Write a scan's mask, unless it is there, and then what goes beside it."""
        case = scan.row.case
        refuse_replacing([path := self.folder / f"{case}.nii.gz"], self.sources)
        channels, model = scan.read(self.reader), self.model.for_modality(scan.row.modality)
        origin, is_new = _origin(model, channels), self.replaces(path, case)
        maps, frames = map_paths(self.folder, case), list[SoftMask]()
        if is_new:
            if self.probabilities:
                mask, frames = model.segment_softly(channels)
            else:
                mask = model.segment(channels)
            for notice in self.notices(mask):
                logger.warning("%s: %s", path.name, notice)
            if self.overwrite:
                exports.remove_exports(path, mask.frames)
            for stale in filter(_is_map, maps):
                stale.unlink()
            save_volume(mask, path, overwrite=self.overwrite, origin=origin)
        else:
            mask = self.stored_mask(path, case, channels[0], origin)
        description, view, failure = None, None, Failures()
        with noting_failure(case, failure):  # the mask stands, whatever else fails
            description = self.describe(scan, channels[0], mask, origin, is_new=is_new)
            if self.synthetic:
                self._write_synthetic(scan, channels[0])
            self.export(path, channels[0], mask, description)
            if self.probabilities and not all(map(_is_map, maps)):
                frames = frames or model.segment_softly(channels)[1]
                view = self._write_maps(case, channels[0], mask, frames)
        return Written(is_new, description, failure, view)

    def _write_maps(
        self, case: str, image: Volume, mask: Volume, frames: Sequence[SoftMask]
    ) -> Any:
        """Write a scan's probabilities and uncertainty, and return its view, if it is shown."""
        from medisent.reports.cases import case_view  # matplotlib is slow to import

        refuse_replacing(paths := map_paths(self.folder, case), self.sources)
        refuse_existing(*(p for p in paths if not _is_map(p)), overwrite=self.overwrite)
        write_maps(paths, frames, mask)
        if not (self.report and case in self.shown):
            return None
        found, names = mask.at(0).array, list(mask.classes)
        return case_view(case, image.at(0), None, found, names, frames[0].uncertainty())

    def notices(self, mask: Volume) -> Sequence[str]:
        """Return what to say of a new mask at once. What was removed is said with flags off too."""
        removal = [removal_notice(mask.checks[REMOVED])] if REMOVED in mask.checks else []
        return mask.flags or removal

    def replaces(self, path: Path, case: str) -> bool:
        """Return whether a case is to be segmented, whatever is at its mask's path."""
        if self.overwrite and path.exists() and "origin" not in read_note(path):
            logger.warning("Replacing %s, which another program wrote or corrected.", path)
        return self.overwrite or not path.exists()

    def stored_mask(self, path: Path, case: str, image: Volume, origin: str) -> Volume:
        """Return the mask that is there, if it was made from this scan by this model."""
        if read_note(path).get("origin") != origin:
            raise OutputError(
                f"{path} exists, but was not made from this scan by this model. Choose another "
                f"output folder, or {'move it away' if self.overwrite else 'add --overwrite'}."
            )
        return replace(read_label(path, like=image), frame=image.frame)

    def _write_synthetic(self, scan: Input, volume: Volume) -> None:
        paths = [self.folder / f"{scan.row.case}_{name}.nii.gz" for name in self.model.SYNTHETIC]
        refuse_replacing(paths, self.sources)
        if wanted := [path for path in paths if self.overwrite or not path.exists()]:
            versions = self.model.synthetic_versions(volume, scan.row.modality)
            for version, path in zip(versions, paths, strict=False):
                if path in wanted:
                    version.save(path, overwrite=self.overwrite)

    def describe(
        self, scan: Input, image: Volume, mask: Volume, origin: str, *, is_new: bool
    ) -> Any:
        """Return what `export` and `tabulate` need of a mask: here, its rows of `volumes.csv`."""
        return volumes.volume_rows(scan.row, replace(mask, header=image.header), self.model.name)

    def tabulate(self, descriptions: dict[str, Any], failures: Failures) -> None:
        """Write what `describe` gave for each case."""
        volumes.write_volumes(self.folder / volumes.FILE, descriptions)

    def export(self, path: Path, image: Volume, mask: Volume, description: Any) -> None:
        """Write the mask at `path` in the further formats."""
        exports.write_exports(path, mask, image, self.endings, exports.all_frames(mask))

    def conclude(self, results: dict[str, Written], failures: Failures) -> Failures:
        """Write the tables and pages, and return the failures that came after a mask."""
        exports.write_colour_tables(self.folder, self.model.classes, overwrite=self.overwrite)
        written = sum(result.is_new for result in results.values())
        already = f"; {len(results) - written} were there already" * (written < len(results))
        logger.info("Wrote %d masks to %s%s.", written, self.folder, already)
        if described := {case: r.description for case, r in results.items() if r.description}:
            self.tabulate(described, failures)
        if views := [result.view for result in results.values() if result.view]:
            from medisent.apps.segmentation.report import write_uncertainty_report

            write_uncertainty_report(self.folder, views, len(results))
        return {case: why for result in results.values() for case, why in result.failure.items()}


def _is_map(path: Path) -> bool:
    return "map" in read_note(path)


def _origin(segmenter: Segmenter, channels: Sequence[Volume]) -> str:
    parts = segmenter.fingerprint, channels[0].affine.tolist(), list(map(voxel_digest, channels))
    return hashlib.sha256(repr(parts).encode()).hexdigest()
