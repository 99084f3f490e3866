"""`medisent measure`: the rows and pages of masks as they are now."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from medisent.apps.cardiac import table
from medisent.apps.cardiac.body import body_of
from medisent.apps.cardiac.checks import shape_flags
from medisent.apps.cardiac.cohort import write_cohort
from medisent.apps.cardiac.heart import Measured
from medisent.apps.cardiac.measures import LV
from medisent.apps.cardiac.record import Record, current_mask, image_path, read_record, write_record
from medisent.apps.cardiac.refresh import refresh
from medisent.apps.segmentation import exports
from medisent.data.classes import check_values, class_names, label_values, parse_classes, to_indices
from medisent.errors import ImageError, SettingsError
from medisent.io import formats
from medisent.io.labels import read_label
from medisent.io.names import unique_names
from medisent.io.nifti import read_note
from medisent.io.read import read_volume
from medisent.io.volume import Volume
from medisent.progress import track
from medisent.tasks.batch import Failures, noting_failure, refuse_if_all_failed

logger = logging.getLogger(__name__)

AUTOMATIC = "auto"


@dataclass
class Remeasuring:
    """The options of the command. Any that are None stay as each mask's record has them."""

    output: Path | None = None
    ed: str | None = None
    es: str | None = None
    papillary: str | None = None
    classes: str | None = None
    report: bool = True

    def run(self, paths: Sequence[Path]) -> Failures:
        """Measure the masks in these folders and files, and return those that could not be."""
        asked = list(dict.fromkeys(mask for path in paths for mask in _masks(path.expanduser())))
        if (self.ed or self.es) and len(asked) > 1:
            raise SettingsError(f"--ed and --es are for one mask. Name it, such as {asked[0]}.")
        masks = list(dict.fromkeys([*asked, *_partners(asked)]))
        names = [formats.stem(mask) for mask in masks]
        names = unique_names(list(zip(names, masks, strict=True))) if self.output else names
        hearts: dict[Path, list[Measured]] = {self.output or mask.parent: [] for mask in masks}
        for folder in hearts:
            table.earlier_table(folder / table.FILE, overwrite=False)
        failures: Failures = {}
        for mask, case in zip(track(masks, "Measuring"), names, strict=True):
            with noting_failure(case, failures):
                hearts[self.output or mask.parent].append(self._measure(mask, case))
        refuse_if_all_failed(failures, len(masks))
        for folder, measured in hearts.items():
            if measured:
                write_cohort(folder, table.with_pair_flags(measured), {}, report=self.report)
        return failures

    def _measure(self, path: Path, case: str) -> Measured:
        folder, name = self.output or path.parent, formats.stem(path)
        if (record := read_record(path.parent, name)) and record.origin:
            if self.classes and parse_classes(self.classes) != {
                n: (v,) for n, v in record.classes.items()
            }:
                raise SettingsError(
                    f"{path} has the classes {record.classes}. Leave --classes out."
                )
            mask = current_mask(path, record)
        else:
            mask, record = self._without_model(path, record)
        record.papillary, record.page = (
            self.papillary or record.papillary,
            record.page * (not self.output),
        )
        read_image = partial(_image, image_path(path.parent, name), mask)
        if self.ed or self.es:
            record.phases = self._phases(mask.frames)
        heart = refresh(folder, case, mask, record, read_image, report=self.report)
        write_record(folder, case, record)
        if heart.is_corrected:
            logger.info("%s is measured as it was corrected.", case)
            if any(
                exports.export_path(path, phase, ending).exists()
                for phase in ("", "ED")
                for ending in (exports.SEG, exports.RTSTRUCT)
            ):
                logger.warning(
                    "%s: to bring its DICOM files up to date, run `segment` again.", case
                )
        return heart

    def _without_model(self, path: Path, earlier: Record | None) -> tuple[Volume, Record]:
        """Read a mask of which no model's version is on record, and so no correction either."""
        stored = read_volume(path)
        mask = replace(read_label(path, like=stored), frame_ms=stored.frame_ms)
        classes = parse_classes(self.classes or "") or {
            name.lower(): (v,) for name, v in mask.classes.items()
        }
        if LV not in classes:
            raise ImageError(
                f"{path} names no class `lv`. Say what its values mean, as in "
                "--classes 'rv=1 myo=2 lv=3'."
            )
        check_values(label_values(mask.array), classes, path, given_in="--classes")
        names = class_names(classes)
        indices = to_indices(mask.array, classes, names).clip(min=0).astype("uint8")
        mask = replace(mask, array=indices, classes={name: n for n, name in enumerate(names, 1)})
        record = Record.of(
            replace(mask, flags=tuple(dict.fromkeys([*mask.flags, *shape_flags(mask)])))
        )
        record.body = body_of(mask, {}, path.name)
        if earlier:
            record.phases, record.papillary = earlier.phases, earlier.papillary
        return mask, record

    def _phases(self, frames: int) -> tuple[int, int] | None:
        if {self.ed, self.es} <= {AUTOMATIC, None}:
            return None
        given = [int(text) for text in (self.ed, self.es) if text and text.isdecimal()]
        if len(set(given)) != 2 or max(given) >= frames:
            raise SettingsError(
                f"Give both --ed and --es, as two frames from 0 to {frames - 1}; or both as auto."
            )
        return given[0], given[1]


def _masks(path: Path) -> list[Path]:
    if not path.exists():
        raise ImageError(f"{path}: no such file or folder. Check the path.")
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    masks = [
        file
        for file in files
        if formats.VOLUME_SUFFIX.search(file.name) and not file.name.startswith(".")
        if not (file.name.endswith(exports.SEG_NRRD) or {"copy", "map"} & set(read_note(file)))
    ]
    if path.is_dir() and (recorded := [m for m in masks if _is_ours(m)]):
        for other in set(masks) - set(recorded):
            logger.warning("%s was passed over. To measure it, name it and give --classes.", other)
        return recorded
    if not masks:
        raise ImageError(
            f"{path}: is no NIfTI mask, and holds none. Give the folder that `segment` wrote."
        )
    return masks


def _is_ours(mask: Path) -> bool:
    record = read_record(mask.parent, formats.stem(mask))
    return bool((record and record.origin) or read_note(mask).get("classes"))


def _partners(masks: list[Path]) -> list[Path]:
    """Return the other single frames of these masks' subjects, since ED and ES share measures."""

    def subject(mask: Path) -> str | None:
        record = read_record(mask.parent, formats.stem(mask))
        return record.columns.get("subject") if record and "phase" in record.columns else None

    wanted = {(mask.parent, found) for mask in masks if (found := subject(mask))}
    folders = sorted({folder for folder, _ in wanted})
    return [
        m
        for folder in folders
        for m in sorted(folder.glob("*.nii.gz"))
        if (folder, subject(m)) in wanted
    ]


def _image(path: Path, mask: Volume) -> Volume | None:
    image = read_volume(path) if path.exists() else None
    return image if image and image.array.shape == mask.array.shape else None
