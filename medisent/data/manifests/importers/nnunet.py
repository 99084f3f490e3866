"""A data set in nnU-Net's raw layout, or the Decathlon's, as manifest rows."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from medisent.data.manifests.channel_names import NUMBER, OF_A_VISIT, nnunet_channels, without
from medisent.data.manifests.datalist import SECTIONS, classes_cell, read_datalist, read_json
from medisent.errors import ManifestError
from medisent.io import formats
from medisent.io.tables import Table

DESCRIPTION = "dataset.json"
#: The split of the scans in `imagesTr` and `imagesTs`.
SPLITS = {"Tr": "", "Ts": "test"}
#: The files of a case's channels, by their numbers, and its label.
CaseFiles = tuple[dict[int, Path], Path | None]


def is_dataset(folder: Path) -> bool:
    """Tell a data set from a folder of nnU-Net's predictions, which has a `dataset.json` too."""
    path = folder / DESCRIPTION
    return path.is_file() and ((folder / "imagesTr").is_dir() or "dataset" in read_json(path))


def read_dataset(path: Path, classes: str | None = None) -> Table:
    """Read a JSON file of nnU-Net, or a datalist. Relative paths start at the file's folder."""
    content = read_json(path)
    is_listed = any(content.get(section) for section in SECTIONS)
    if is_listed and "channel_names" not in content:
        return read_datalist(path, classes)
    if not (rows := list(nnunet_rows(path, classes))):
        raise ManifestError(
            f"{path.parent} holds no scan. It needs imagesTr/<case>_0000.nii.gz and "
            f"labelsTr/<case>.nii.gz, or a `dataset` of paths in {path.name}."
        )
    return Table(list(rows[0]), dict(enumerate(rows, 1)))


def nnunet_rows(path: Path, classes: str | None = None) -> Iterator[dict[str, str]]:
    """Yield a row for each channel of each case, with paths that start at the file's folder."""
    content = read_json(path)
    if not ((names := nnunet_channels(content)) and isinstance(content.get("labels"), dict)):
        raise ManifestError(f"{path}: needs `channel_names` and `labels`, as nnU-Net writes them.")
    classes = classes or classes_cell(content, path)
    parts = {ending: _files_by_name(path, ending, names, content) for ending in SPLITS}
    if "dataset" in content:
        parts["Tr"] = _listed_files(path, content["dataset"])
    subjects = _subjects([case for cases in parts.values() for case in cases])
    for ending, cases in parts.items():
        for case, (images, label) in cases.items():
            # Each of a colour picture's channels has a name, but there is only the file _0000.
            is_colour = len(names) == 3 and list(images) == [0] and _is_picture(images[0])
            if not images or images.keys() - names.keys():
                raise ManifestError(
                    f"{path} names {len(names)} channels, but lists {len(images)} images for the "
                    f"case {case}. Give each case one image for each channel."
                )
            is_visit = subjects[case] != case
            for number in names if is_colour else sorted(images):
                yield {
                    "subject": subjects[case],
                    "image": str(images[0 if is_colour else number]),
                    "case": case if number == min(names) else "",
                    "label": str(label or ""),
                    "classes": classes if label else "",
                    "modality": names[number],
                    "phase": "_".join(OF_A_VISIT.findall(case)) * is_visit,
                    "series": str(number + 1) * is_colour,
                    "split": SPLITS[ending],
                }


def _files_by_name(
    path: Path, ending: str, channels: Mapping[int, str], content: Mapping[str, Any]
) -> dict[str, CaseFiles]:
    """Return the cases of `images<ending>` and `labels<ending>`."""

    def images_in(name: str) -> list[Path]:
        folder, suffix = path.parent / name, str(content.get("file_ending", "")).lower()
        files = (
            [f for f in formats.list_files(folder) if f.parent == folder] if folder.is_dir() else []
        )
        images = [f for f in files if formats.VOLUME_SUFFIX.search(f.name) or _is_picture(f)]
        wanted = [file for file in images if file.name.lower().endswith(suffix)] or images
        return [file.relative_to(path.parent) for file in wanted]

    if ending == "Tr" and "dataset" in content:
        return {}
    labels = {formats.stem(file).lower(): file for file in images_in(f"labels{ending}")}
    cases: dict[str, CaseFiles] = {}
    for image in images_in(f"images{ending}"):
        number = NUMBER.search(stem := formats.stem(image))
        if not number or int(number[1]) not in channels:
            raise ManifestError(
                f"{path.parent / image}: its name must end in a channel of {path}, as _0000."
            )
        case = stem[: number.start()]
        cases.setdefault(case, ({}, labels.get(case.lower())))[0][int(number[1])] = image
    if orphans := sorted(labels.keys() - {case.lower() for case in cases}):
        raise ManifestError(
            f"{path.parent / labels[orphans[0]]} has no image. Add images{ending}/"
            f"{formats.stem(labels[orphans[0]])}_0000, or move the label away."
        )
    return cases


def _listed_files(path: Path, dataset: Any) -> dict[str, CaseFiles]:
    """Return the cases of the `dataset` key, whose paths may hold environment variables."""
    try:
        return {
            case: (
                {n: Path(os.path.expandvars(image)) for n, image in enumerate(files["images"])},
                Path(os.path.expandvars(files["label"])),
            )
            for case, files in dataset.items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise ManifestError(
            f"{path}: its `dataset` must give each case a list of `images` and a `label`."
        ) from error


def _subjects(cases: Sequence[str]) -> dict[str, str]:
    """Return each case's subject. Cases that differ only in a frame or a visit are one person.

    Example:
        >>> list(_subjects(["p1_frame01", "p1_frame12", "la_003", "run_1", "run_2"]).values())
        ['p1', 'p1', 'la_003', 'run_1', 'run_2']
        >>> set(_subjects(["BraTS-GLI-00001-000", "BraTS-GLI-00001-001"]).values())
        {'BraTS-GLI-00001'}
    """
    people = {case: without(OF_A_VISIT, case) for case in cases}
    counts = Counter(person for person in people.values() if person)
    return {case: person if counts[person] > 1 else case for case, person in people.items()}


def _is_picture(file: Path) -> bool:
    return bool(formats.PICTURE_SUFFIX.search(file.name))
