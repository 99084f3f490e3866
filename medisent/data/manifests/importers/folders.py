"""Pairing the scans in any tree of folders with their labels, by name."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from medisent.data.manifests.channel_names import (
    MODALITY,
    OF_A_VISIT,
    VISIT,
    without,
    words_pattern,
)
from medisent.data.manifests.importers.descriptor import Cells, Descriptor
from medisent.data.manifests.importers.tree import Tree
from medisent.data.manifests.splits import SPLITS
from medisent.errors import ManifestError
from medisent.io import formats
from medisent.io.discovery import LABEL_ENDING, LABEL_FOLDERS, LABEL_NAME

logger = logging.getLogger(__name__)

#: A scan's folders and name, without the folders that only sort images from labels.
Key = tuple[str, ...]
IMAGE_FOLDERS = ("images", "image", "imagestr", "imagests", "img", "imgs", "scans")
WORD = re.compile(r"[^\W\d_]+")
#: A word of a name that gives a modality; and one that gives a modality, a phase or a visit.
OF_A_MODALITY = words_pattern(MODALITY)
OF_A_SCAN = words_pattern(f"{VISIT}|{MODALITY}")
#: nnU-Net's number of a channel, after a name that has a number of its own.
CHANNEL = re.compile(r"(?<=\d)_000(\d)$")
SITE = re.compile(r"site|cent(er|re)|hosp|clinic|vendor|scanner|instit|domain", re.IGNORECASE)


def folders(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """Yield a row for each scan. Its label has the same path, but in `labels/` or ending in `_gt`.

    One that names no modality is the label of all modalities of its scan.
    """
    images: dict[Key, Path] = {}
    candidates: list[tuple[Key, Path]] = []
    for path in _scans_and_labels(tree):
        key, is_label = _key(path, tree.root)
        if is_label:
            candidates.append((key, path))
        else:
            _add(images, key, path)
    in_folder: dict[Key, list[Key]] = defaultdict(list)
    of_scan: dict[Key, list[Key]] = defaultdict(list)
    for key in images:
        in_folder[key[:-1]].append(key)
        of_scan[_without(OF_A_MODALITY, key)].append(key)
    labels: dict[Key, Path] = {}
    modalities, subjects = {key: _modality(key) for key in images}, {k: _subject(k) for k in images}
    shared: set[Key] = set()
    for key, path in sorted(candidates, key=lambda label: label[0] not in images):
        channels = {} if key in images else _channels(key, of_scan, in_folder)
        for channel, modality in channels.items():
            if channel not in labels:  # its own label comes first
                labels[channel], modalities[channel] = path, modality
                subjects[channel] = _subject(key[:-1] if LABEL_NAME.fullmatch(key[-1]) else key)
                shared |= {channel} if len(channels) > 1 else set()
        if not channels:
            _add(labels, *_paired(key, path, images, in_folder))
    named = set(modalities.values()) - {""}
    if named == {"channel_0"} or (named == {"t1", "t2"} and not shared):  # these may be two visits
        modalities = dict.fromkeys(images, "")
    if len(set(subjects.values())) == len(images):  # nobody has two scans
        subjects = {key: "_".join(key) for key in images}
    sites = _sites(subjects)
    for key, image in images.items():
        splits = [SPLITS[folder.lower()] for folder in key[:-1] if folder.lower() in SPLITS]
        phases = [word for word in WORD.findall("_".join(key).upper()) if word in ("ED", "ES")]
        # Channels are paired within a phase, so each visit needs its own.
        visit = "_".join(dict.fromkeys(OF_A_VISIT.findall("_".join(key)))) * (key in shared)
        yield {
            "subject": subjects[key],
            "image": str(image),
            "label": str(labels.get(key, "")),
            "domain": sites.get(key, ""),
            "modality": modalities[key],
            "phase": visit or (phases[-1] if phases else ""),
            "split": splits[0] if splits else "",
        }


def _without(words: re.Pattern[str], key: Key) -> Key:
    return tuple(dict.fromkeys(filter(None, (without(words, CHANNEL.sub("", p)) for p in key))))


def _subject(key: Key) -> str:
    """Return a scan's folders and name, without the words that tell one person's scans apart.

    Example:
        >>> _subject(("p01_ES",)), _subject(("p01", "p01_frame12")), _subject(("a", "p01_T2_0000"))
        ('p01', 'p01', 'a_p01')
    """
    return "_".join(_without(OF_A_SCAN, key) or key)


def _modality(key: Key) -> str:
    """Return the modality in a scan's name, or else in its nearest folder that has one."""
    if (number := CHANNEL.search(key[-1])) and not OF_A_MODALITY.search(key[-1]):
        return f"channel_{number[1]}"
    named = [words for part in key if (words := OF_A_MODALITY.findall(part))]
    return "_".join(named[-1]).lower() if named else ""


def _channels(
    label: Key, of_scan: dict[Key, list[Key]], in_folder: dict[Key, list[Key]]
) -> dict[Key, str]:
    """Return the images that are named as a label but for their modality, with that modality."""
    is_bare = LABEL_NAME.fullmatch(label[-1])
    scan = tuple(dict.fromkeys(label[:-1] if is_bare else label))
    found = {key: _modality(key) for key in of_scan.get(scan, ()) if _modality(key)}
    for key in (key for key in in_folder[label[:-1]] if is_bare or key[-1].startswith(label[-1])):
        ending = re.fullmatch(rf"{re.escape(label[-1])}[_. -]([^\W\d_]\w*)", key[-1])
        word = key[-1] if is_bare and found else ending[1] if ending else ""
        if word and key not in found and not OF_A_VISIT.search(word):
            found[key] = word.lower()
    return found if len(set(found.values())) == len(found) else {}


def _sites(subjects: dict[Key, str]) -> dict[Key, str]:
    """Return each scan's first folder, if those folders hold several subjects, as sites do."""
    tops: dict[Key, str] = {}
    people: dict[str, set[str]] = defaultdict(set)
    for key, subject in subjects.items():
        folders = [f for f in key[:-1] if f.lower() not in SPLITS and without(OF_A_SCAN, f)]
        if not folders:
            return {}
        tops[key] = folders[0]
        people[folders[0]].add(subject)
    are_named = all(SITE.search(folder) for folder in people)
    are_shared = 2 * sum(len(held) > 1 for held in people.values()) >= len(people)
    return tops if len(people) > 1 and (are_named or are_shared) else {}


def _add(found: dict[Key, Path], key: Key, path: Path) -> None:
    if (other := found.setdefault(key, path)) != path:
        raise ManifestError(
            f"{path} and {other} stand for the same scan or label. Rename one, or move it out of "
            "the folder."
        )


def _key(path: Path, root: Path) -> tuple[Key, bool]:
    """Return a file's key, and whether it is a label."""
    above = path.relative_to(root).parts[:-1]
    above = above[:-1] if [part.lower() for part in above[-2:]] == ["labels", "final"] else above
    name, marked = LABEL_ENDING.subn("", formats.stem(path).removesuffix(".rtstruct"))
    name = LABEL_ENDING.sub("", name) if path.name.lower().endswith(".seg.nrrd") else name
    key = (*(part for part in above if part.lower() not in (*IMAGE_FOLDERS, *LABEL_FOLDERS)), name)
    is_label = (
        marked or LABEL_NAME.fullmatch(name) or any(p.lower() in LABEL_FOLDERS for p in above)
    )
    return key, bool(is_label or (path.is_file() and formats.sniff(path) in formats.DICOM_LABELS))


def _paired(
    key: Key, label: Path, images: dict[Key, Path], in_folder: dict[Key, list[Key]]
) -> tuple[Key, Path]:
    """Return the key of a label's image, and the label: the file, or its folder of structures."""
    if key in images:
        return key, label
    names_itself = (
        label.name.lower().endswith(".seg.nrrd") or formats.sniff(label) in formats.DICOM_LABELS
    )
    is_whole = names_itself or LABEL_NAME.fullmatch(key[-1])
    around = [key[:end] for end in range(1, len(key)) if key[:end] in images]
    beside = in_folder[key[:-1]] if is_whole or label.parent.name.lower() in LABEL_FOLDERS else []
    if len(choices := around[-1:] or beside) == 1:
        if is_whole:
            return choices[0], label
        if not images[choices[0]].is_relative_to(label.parent) and len(key) > 1:
            return choices[0], label.parent
    raise ManifestError(
        f"{label} is a label with no image of its name. Name it after its image, as in "
        "x_gt.nii.gz or x.seg.nrrd beside x.nii.gz, or move it out of the folder."
    )


def _scans_and_labels(tree: Tree) -> list[Path]:
    """Return a folder's scans and its labels.

    Pictures and zips count in a folder of images or labels, or where there is nothing else.
    """
    found: dict[Path, None] = {}
    loose = []
    for file in tree.files:
        folders = [part.lower() for part in file.relative_to(tree.root).parts[:-1]]
        if folders[-2:] == ["labels", "original"]:  # MONAI Label's predictions, before correction
            continue
        if formats.PICTURE_SUFFIX.search(file.name) or formats.ZIP_SUFFIX.search(file.name):
            if set(folders) & {*IMAGE_FOLDERS, *LABEL_FOLDERS}:
                found[file] = None
            else:
                loose.append(file)
        elif scan := _scan_of(file, tree.root):
            found[scan] = None
    if all(_key(path, tree.root)[1] for path in found):
        return [*found, *loose]
    if loose:
        logger.info("Skipped %d pictures or zips, such as %s.", len(loose), loose[0])
    return list(found)


def _scan_of(file: Path, root: Path) -> Path | None:
    """Return the file itself, or for a DICOM image the folder just below the images folder."""
    if formats.VOLUME_SUFFIX.search(file.name):
        return file
    parts, kind = file.relative_to(root).parts, formats.sniff(file)
    if kind in formats.DICOM_LABELS:
        return file
    if kind != "dicom" or file.name.upper() == "DICOMDIR":
        return None
    if any(part.lower() in LABEL_FOLDERS for part in parts[:-1]):
        return file
    depth = next((n + 1 for n, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS), 0)
    return root.joinpath(*parts[: depth + 1])
