"""Joining the files of a folder into scans with several channels, and finding their masks."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from medisent.data.manifests.channel_names import NUMBER, names_pattern, nnunet_channels, without
from medisent.data.manifests.datalist import read_json
from medisent.data.manifests.importers.nnunet import DESCRIPTION
from medisent.data.manifests.manifest import Row
from medisent.errors import ImageError
from medisent.io import formats
from medisent.io.discovery import LABEL_ENDING, Found

logger = logging.getLogger(__name__)


class Joined(NamedTuple):
    """One scan, and the file of each channel. `files` is empty if one file holds all channels."""

    found: Found
    files: dict[str, Path]


def join_channels(
    found: Sequence[Found], channels: Sequence[str], *, loose: bool = False
) -> list[Joined]:
    """Join `x_flair` and `x_t1`, `x/flair` and `x/t1`, or `x_0000` and `x_0001` into the scan `x`.

    If `loose`, a scan may lack some channels.
    """
    scans: dict[tuple[Path, str], dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    others, numbered = [], cache(lambda folder: _numbered_channels(folder, channels))
    siblings = Counter(_without_number(entry.path) for entry in found)
    for entry in found:
        is_file, path = not (entry.scan or entry.problem), entry.path
        by_number = siblings[_without_number(path)] > 1
        if is_file and (place := _place(path, channels, numbered(path.parent), by_number)):
            scans[place[:2]][place[2]].append(entry.path)
        else:
            others.append(entry)
    joined = [_joined(name, files, channels, loose) for (_, name), files in scans.items()]
    beside = {entry.path for entry in others if not scans.keys().isdisjoint(_owners(entry.path))}
    if beside:
        message = "Skipped %d files that are no channel of the model, such as %s."
        logger.info(message, len(beside), min(beside))
    return joined + [Joined(entry, {}) for entry in others if entry.path not in beside]


def single_channels(found: Sequence[Found], channels: Sequence[str] | None) -> list[Joined]:
    """Return the scans of a model with one channel, of which nnU-Net's `x_0000` is called `x`.

    A number is a channel's only if a `dataset.json` names the channels, or if all images of the
    folder end in `_0000`. Otherwise it may count scans.
    """

    @cache
    def wanted_number(folder: Path) -> int | None:
        named = _described_channels(folder)
        if channels and len(named) > 1 and channels[0] in named.values():
            return next(number for number, name in named.items() if name == channels[0])
        suffixes = formats.VOLUME_SUFFIX, formats.PICTURE_SUFFIX
        names = [
            path for path in folder.glob("[!.]*") if any(s.search(path.name) for s in suffixes)
        ]
        return 0 if all(formats.stem(path).endswith("_0000") for path in names) else None

    scans = []
    for entry in found:
        number = None if entry.scan or entry.problem else NUMBER.search(formats.stem(entry.path))
        if not number or not number.start() or (wanted := wanted_number(entry.path.parent)) is None:
            scans.append(entry)
        elif int(number[1]) == wanted:
            scans.append(entry._replace(name=entry.name.removesuffix(number[0])))
    if found and not scans:
        raise ImageError(
            f"{found[0].path} is not the channel that the model takes, {channels}. Give that "
            "channel's file."
        )
    if others := len(found) - len(scans):
        logger.info("Skipped %d files that are no channel of the model.", others)
    return [Joined(entry, {}) for entry in scans]


def _described_channels(folder: Path) -> dict[int, str]:
    """Return the channels that a `dataset.json` above a folder of images names, by number."""
    about = folder.absolute().parent / DESCRIPTION
    return nnunet_channels(read_json(about)) if about.is_file() else {}


def _numbered_channels(folder: Path, channels: Sequence[str]) -> dict[int, str]:
    """Return the channel of each nnU-Net number: from `dataset.json`, or in the model's order."""
    named = _described_channels(folder)
    return named if set(channels) <= set(named.values()) else dict(enumerate(channels))


def _without_number(path: Path) -> tuple[Path, str]:
    return path.parent, NUMBER.sub("", formats.stem(path))


def _place(
    path: Path, channels: Sequence[str], numbered: dict[int, str], by_number: bool = False
) -> tuple[Path, str, str] | None:
    """Return the folder and the name of a file's scan, and the file's channel.

    `by_number` says that other files differ from this one only in nnU-Net's number. That number
    then gives the channel, even if the case's name holds a channel's name.
    """
    stem, folder, pattern = formats.stem(path), path.absolute().parent, names_pattern(channels)
    if LABEL_ENDING.search(stem):
        return None
    words = {word.lower() for word in pattern.findall(stem)}
    if len(words) == 1 and not (by_number and NUMBER.search(stem)):
        name, channel = without(pattern, NUMBER.sub("", stem)), words.pop()
    elif (number := NUMBER.search(stem)) and numbered.get(int(number[1])) in channels:
        name, channel = stem[: number.start()], numbered[int(number[1])]
    elif folder.name.lower() in channels:
        name, channel = stem, folder.name.lower()
    else:
        return None
    folder = folder.parent if folder.name.lower() in channels else folder
    return folder, name or folder.name, channel


def _joined(
    name: str, files: dict[str, list[Path]], channels: Sequence[str], loose: bool
) -> Joined:
    present = [channel for channel in channels if channel in files]
    path, problem = files[present[0]][0], ""
    if len(present) == 1 and formats.PICTURE_SUFFIX.search(path.name) and not loose:
        return Joined(Found(name, path), {})  # nnU-Net keeps a picture's colours in `_0000`
    if twice := [paths for paths in files.values() if len(paths) > 1]:
        problem = f"{twice[0][0]} and {twice[0][1]} are the same channel. Move one of them away."
    elif not loose and (lacking := [channel for channel in channels if channel not in files]):
        problem = (
            f"{path}: the model also needs this scan's {lacking[0]!r} channel. Put it beside this "
            f"file, as {name}_{lacking[0]}.nii.gz, or list the channels in a manifest."
        )
    name = formats.stem(path) if loose and len(present) == 1 and name != path.parent.name else name
    return Joined(Found(name, path, problem=problem), {each: files[each][0] for each in present})


def _owners(path: Path) -> list[tuple[Path, str]]:
    """Return the scans of which a file would be the label, or a further modality."""
    stem, folder = formats.stem(path), path.absolute().parent
    names = [stem[:end] for end, letter in enumerate(stem) if letter in "_-. "]
    return [(folder, name) for name in (*names, folder.name)]


def rows_of_masks(rows: Sequence[Row], folder: Path, modality: str | None = None) -> list[Row]:
    """Return the rows to score a folder of masks by, where one mask stands for several channels.

    Rows that share a subject and a label are scored once, under the name of their mask: that of
    one of them, or of their scan. With a `modality`, its row is the one that stays.
    """
    files = formats.list_files(folder) if folder.is_dir() else []
    masks = {formats.stem(file).casefold().removesuffix(".seg") for file in files}
    scans: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        scans[row.person, row.phase, row.label or row].append(row)
    chosen: dict[Row, Row] = {}
    for scan in scans.values():
        own = [r for r in scan if {r.case.casefold(), formats.stem(r.image).casefold()} & masks]
        kept = next((r for r in scan if r.modality == str(modality).lower()), (own or scan)[0])
        are_channels = len({row.modality for row in scan}) == len(scan) > 1
        if not are_channels or len(own) > 1:
            chosen |= {row: row for row in scan}
        elif own:
            by_case = own[0].case.casefold() in masks
            chosen[kept] = replace(
                kept, case=own[0].case if by_case else formats.stem(own[0].image)
            )
        else:
            channels = [row.modality for row in scan]
            place = _place(scan[0].image, channels, dict(enumerate(channels)))
            names = [place[1], f"{place[0].name}_{place[1]}"] if place else []
            names = [name for name in (*names[::-1], kept.subject) if name.casefold() in masks]
            chosen[kept] = replace(kept, case=names[0]) if names else kept
    return [chosen[row] for row in rows if row in chosen]
