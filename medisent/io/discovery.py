"""Finding the scans in a folder of any mix of formats."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from medisent.errors import ImageError
from medisent.io import archives, formats
from medisent.io.label_table import read_classes
from medisent.io.names import is_generic, telling_name
from medisent.io.nifti import read_note
from medisent.io.read import read_volume
from medisent.io.series import Series
from medisent.io.volume import Volume

if TYPE_CHECKING:
    from medisent.io.dicom.scans import Scan

logger = logging.getLogger(__name__)

LABEL_ENDING = re.compile(r"[_.-](gt|seg|mask|labels?|segmentation)$", re.IGNORECASE)
#: The whole name of a label that lies beside its scan.
LABEL_NAME = re.compile(r"(gt|seg|masks?|labels?|segmentation)([_ -]\d+)?(-label)?", re.IGNORECASE)
LABEL_FOLDERS = ("labels", "label", "labelstr", "labelsts", "masks", "mask", "segmentations", "gt")
#: Files that may well hold scans, but are not read. They are listed, with what to do.
FOREIGN_SUFFIX = re.compile(
    r"\.(tar|tgz|tar\.\w+|7z|rar|iso|mgz|mgh|mnc|par|head|gipl|vtk|img|(nii|dcm|nrrd|mha)\.(gz|bz2|xz|zst))$",
    re.IGNORECASE,
)
#: Folders that hold many people's exams, and folders that stand for a single exam.
COHORT_NAME = re.compile(r"cohort|data(set)?|exams|patients|scans|subjects", re.IGNORECASE)
EXAM_NAME = re.compile(rf"exam|scan|{COHORT_NAME.pattern}", re.IGNORECASE)
NAMED = 5


class Found(NamedTuple):
    """A scan in a folder: a file, or DICOM images with the folder that holds them.

    Attributes:
        problem: Why it cannot be used, if that is known already.
    """

    name: str
    path: Path
    scan: "Scan | None" = None
    problem: str = ""

    def read(self) -> Volume:
        """Return the voxels, without reading DICOM headers again."""
        if self.problem:
            raise ImageError(self.problem)
        if self.scan is None:
            return read_volume(self.path)
        from medisent.io.dicom.read import load_scan

        return load_scan(self.scan, self.path)


def find_scans(folder: Path, *, series: Series, skip: Path | None = None) -> list[Found]:
    """Return the scans in and below a folder or zip, but no labels, nor anything below `skip`.

    A DICOM study with several scans needs `series`, which may be `all`.
    """
    files = formats.list_files(folder)
    if skip is not None and not folder.resolve().is_relative_to(skip := skip.resolve()):
        files = [file for file in files if not file.resolve().is_relative_to(skip)]
    kinds: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        kinds[_kind(file)].append(file)
    labels = labels_among(kinds["volume"] + kinds["picture"], folder)
    found = [_file_in(folder, file) for file in kinds["volume"] if file not in labels]
    found += _dicom(folder, kinds["other"], series) if kinds["other"] else []
    found += [scan for archive in kinds["zip"] for scan in _in_zip(archive, series)]
    pictures = [file for file in kinds["picture"] if file not in labels]
    if found:  # beside other scans they are previews, or a viewer's icons
        _say_passed_over(folder, pictures, "pictures (name them, to have them read)")
    else:
        found = [_file_in(folder, file) for file in pictures]
    _say_passed_over(folder, sorted(labels), "label files")
    return found + [Found(file.name.partition(".")[0], file) for file in kinds["foreign"]]


def _file_in(folder: Path, file: Path) -> Found:
    """Return the scan in a file, named after the file and its folders.

    `cohort/P1/t1.nii` is `P1_t1`, whether or not the cohort has a second person yet.
    """
    return Found(
        telling_name(formats.stem(file), file, len(file.relative_to(folder).parts) - 1), file
    )


def _kind(file: Path) -> str:
    if formats.VOLUME_SUFFIX.search(file.name):
        return "volume"
    if formats.ZIP_SUFFIX.search(file.name):
        return "foreign" if archives.zip_around(file) else "zip"
    try:
        kind = formats.sniff(file)
    except ImageError:
        return "other"  # it is then listed with the DICOM scan that it may belong to
    if kind in ("nifti", "nrrd", "mha"):
        return "volume"
    if kind == "picture" or (kind is None and formats.PICTURE_SUFFIX.search(file.name)):
        return "picture"
    is_half = formats.PAIR_SUFFIX.search(file.name) and formats.other_half(file, "hdr")
    return "foreign" if not kind and not is_half and FOREIGN_SUFFIX.search(file.name) else "other"


def labels_among(files: Sequence[Path], folder: Path) -> set[Path]:
    """Return the files that are labels by their name, their sub-folder or their header."""
    stems = {(file.parent, formats.stem(file)) for file in files}

    def is_label(file: Path) -> bool:
        name = formats.stem(file)
        image, marked = LABEL_ENDING.subn("", name)
        return bool(
            (marked and (file.parent, image) in stems)
            or name.lower().endswith(".seg")
            or LABEL_NAME.fullmatch(name)
            or any(part.lower() in LABEL_FOLDERS for part in file.relative_to(folder).parts[:-1])
            or {"classes", "copy", "map"} & set(read_note(file))
            or _has_label_table(file)
        )

    return set(filter(is_label, files))


def _has_label_table(file: Path) -> bool:
    try:
        return bool(read_classes(file))
    except ImageError:  # a damaged table is a table too
        return True


def _say_passed_over(folder: Path, files: Sequence[Path], what: str) -> None:
    if files:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:NAMED])
        more = ", ..." * (len(files) > NAMED)
        logger.info("%s: skipped %d %s: %s%s", folder, len(files), what, names, more)


def _in_zip(archive: Path, series: Series) -> list[Found]:
    try:
        found = find_scans(archive, series=series)
    except ImageError as error:
        return [Found(formats.stem(archive), archive, problem=str(error))]
    if not found:
        logger.info("%s: holds no scan.", archive)
    return found


def _dicom(folder: Path, files: list[Path], series: Series) -> list[Found]:
    from medisent.io.dicom.headers import read_headers
    from medisent.io.dicom.scans import Scan, choice_needed, group_scans, select_scans

    frames, studies = read_headers(files), defaultdict(list)
    for frame in frames:
        if frame.series_uid:
            studies[frame.study].append(frame)
    homes = {study: Scan(study_frames).folder for study, study_frames in studies.items()}
    # A file too damaged to name its study may belong to any that it lies within.
    for frame in frames:
        if not frame.series_uid:
            around = [study for study, home in homes.items() if frame.path.is_relative_to(home)]
            for study in around or [hash(_broken_exam(frame.path, folder, homes.values()))]:
                studies[study].append(frame)

    places = {
        study: _place(Scan(study_frames).folder, folder, is_alone=len(studies) == 1)
        for study, study_frames in studies.items()
    }
    found, sharing = [], Counter(places.values())
    for study, study_frames in studies.items():
        name = _study_name(place := places[study], folder)
        if sharing[place] > 1:  # only their files tell these studies apart
            name += f"_{formats.stem(min(frame.path for frame in study_frames))}"
        try:
            chosen = select_scans(study_frames, series)
        except ImageError as error:
            found.append(Found(name, place, problem=f"{place}: {error}"))
            continue
        if not chosen or (len(chosen) > 1 and str(series).lower() != "all"):
            choice = choice_needed(place, group_scans(study_frames), series)
            problem = f"{choice}\n  --series all takes every one."
            found.append(Found(name, place, problem=problem))
        else:
            found += [Found(name + f"_series{s.key}" * (len(chosen) > 1), place, s) for s in chosen]
    return found


def _broken_exam(file: Path, folder: Path, homes: Iterable[Path]) -> Path:
    """Return the folder of an exam with no readable header. Its series may have a folder each."""
    above = file.parent.parent
    is_one_exam = above.is_relative_to(folder) and not is_generic(above.name)
    has_others = any(home.is_relative_to(above) for home in homes)
    return above if is_one_exam and not has_others else file.parent


def _place(home: Path, folder: Path, *, is_alone: bool) -> Path:
    """Return a study's own folder; or the searched one, if that is the exam and not a cohort."""
    below = home.relative_to(folder).parts if home.is_relative_to(folder) else ()
    is_cohort = (
        below
        and not is_generic(below[0])
        and (is_generic(below[-1]) or COHORT_NAME.fullmatch(folder.absolute().name))
    )
    return folder if is_alone and not is_cohort else home


def _study_name(place: Path, folder: Path) -> str:
    """Return the case name of a DICOM study.

    `P1/cine` is `P1_cine`. A folder such as `exam`, given by itself, keeps its name.
    """
    name = formats.stem(place)
    return name if place == folder and EXAM_NAME.fullmatch(name) else telling_name(name, place)
