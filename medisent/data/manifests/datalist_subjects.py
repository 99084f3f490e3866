"""Inferring each image's subject in a datalist, whose entries seldom name one."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from medisent.io import formats

#: Names of files and folders that tell the kind of scan or the visit, and never the person.
IMPERSONAL = re.compile(
    r"(?:(?:ct|cta|ctres|mri?|pet|pt|suv|us|t[12](?:w|c|ce|gd|n|f)?|flair|dwi|adc|cine|images?|img"
    r"|imaging|scans?|vol|volume|data|raw|orig|nifti|dicom|anat|baseline|follow[_ -]?up|pre|post"
    r"|(?:ses|session|visit|time|timepoint|tp|day|week|month|year)[_ -]?\d+|ses-[a-z]+"
    r"|\d{4}-\d\d-\d\d)(?:[_ .-]|$))+",
    re.IGNORECASE,
)


def subjects_of(images: Iterable[str]) -> dict[str, str]:
    """Return the subject of each image: its file's name, or else its folder.

    The folder counts if the name only tells the kind of scan, or if more folders hold a file of
    that name than any of these folders holds images.

    Example:
        >>> list(subjects_of(["a/ct.nii", "b/visit2/ct.nii", "t1/p7.nii", "t2/p7.nii"]).values())
        ['a', 'b', 'p7', 'p7']
    """
    paths = {image: PurePosixPath(image.replace("\\", "/")) for image in images}
    stems = {path: formats.stem(Path(path)) for path in paths.values()}
    folders: dict[str, set[str]] = defaultdict(set)
    names: dict[str, set[str]] = defaultdict(set)
    for path, stem in stems.items():
        if folder := _personal_folder(path):
            folders[stem].add(folder)
            names[folder].add(stem)
    by_folder = {
        stem
        for stem, holders in folders.items()
        if IMPERSONAL.fullmatch(stem) or len(holders) > max(len(names[f]) for f in holders)
    }
    # A scan that only one person has goes with the other scans in that person's folder.
    people = {folder for folder, held in names.items() if 2 * len(held & by_folder) >= len(held)}
    return {
        image: folder if (folder := _personal_folder(path)) in people else stems[path]
        for image, path in paths.items()
    }


def _personal_folder(path: PurePosixPath) -> str:
    return "/".join(p for p in path.parent.parts if p.strip("/.") and not IMPERSONAL.fullmatch(p))
