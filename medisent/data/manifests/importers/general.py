"""Layouts that many data sets share."""

import re
from collections.abc import Iterator
from pathlib import Path

from medisent.data.manifests.channel_names import nnunet_channels
from medisent.data.manifests.datalist import classes_cell, read_datalist, read_json
from medisent.data.manifests.importers.descriptor import Cells, Descriptor
from medisent.data.manifests.importers.tree import Tree
from medisent.errors import ManifestError
from medisent.io import formats


def named(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """The file's name gives its subject and modality."""
    strays = [name for name in tree.volumes if re.fullmatch(about.stray_label, name)]
    for name in sorted(tree.volumes):
        if re.fullmatch(about.image, name):
            image = tree.required(name, below=tree.root)
            parts = re.fullmatch(about.image, formats.stem(image), re.IGNORECASE)
            assert parts is not None
            subject, modality = parts["subject"], parts["modality"].lower()
            label = re.compile(
                about.label.format(subject=re.escape(subject.lower()), modality=modality)
            )
            beside = (name for name in strays if tree.volumes[name][0].parent == image.parent)
            found = next(filter(label.fullmatch, tree.volumes), None) or next(beside, None)
            visit = re.fullmatch(about.visit, subject, re.IGNORECASE)
            yield {
                "subject": visit["subject"] if visit else subject,
                "phase": visit["visit"] if visit else "",
                "image": str(image),
                "label": str(tree.volume(found) if found else ""),
                "modality": about.modalities.get(modality, modality),
            }


def _dataset_json(tree: Tree, about: Descriptor) -> Path:
    if len(found := tree.named("dataset.json")) != 1:
        raise ManifestError(
            f"{tree.root} holds {len(found)} files called dataset.json. Give the folder of one "
            f"data set, with {about.expects}."
        )
    return found[0]


def decathlon(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """dataset.json lists the files."""
    path = _dataset_json(tree, about)
    for cells in read_datalist(path, about.columns.get("classes")).rows.values():
        yield cells | {
            key: str(path.parent / cells[key]) for key in ("image", "label") if cells[key]
        }


def nnunet(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """Each channel is a file that ends in its number."""
    path = _dataset_json(tree, about)
    content = read_json(path)
    if not ((names := nnunet_channels(content)) and isinstance(content.get("labels"), dict)):
        raise ManifestError(f"{path}: needs `channel_names` and `labels`, as nnU-Net writes them.")
    classes = about.columns.get("classes") or classes_cell(content["labels"], path)
    for ending, split in about.splits.items():
        folder = path.parent / f"images{ending}"
        images = [file for file in tree.files if file.parent == folder and _is_image(file)]
        labels = {
            formats.stem(file).lower(): file
            for file in tree.files
            if file.parent == path.parent / f"labels{ending}" and _is_image(file)
        }
        # Each of a colour picture's channels has a name, but there is only the file _0000.
        is_colour = len(names) == 3 and all(
            formats.stem(file).endswith("_0000") and formats.PICTURE_SUFFIX.search(file.name)
            for file in images
        )
        for image in images:
            subject, _, number = formats.stem(image).rpartition("_")
            if not (number.isdigit() and int(number) in names):
                raise ManifestError(f"{image}: its name must end in a channel of {path}, as _0000.")
            for channel in names if is_colour else [int(number)]:
                yield {
                    "subject": subject,
                    "image": str(image),
                    "case": subject if len(names) == 1 or channel == 0 else "",
                    "label": str(labels.get(subject.lower(), "")),
                    "classes": classes,
                    "modality": names[channel],
                    "series": str(channel + 1) * is_colour,
                    "split": split,
                }


def _is_image(file: Path) -> bool:
    return bool(formats.VOLUME_SUFFIX.search(file.name) or formats.PICTURE_SUFFIX.search(file.name))
