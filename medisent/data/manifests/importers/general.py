"""Layouts that many data sets share."""

import re
from collections.abc import Iterator

from medisent.data.manifests.importers.descriptor import Cells, Descriptor
from medisent.data.manifests.importers.nnunet import DESCRIPTION, read_dataset
from medisent.data.manifests.importers.tree import Tree
from medisent.errors import ManifestError
from medisent.io import formats


def named(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """Yield a row for each image whose file name gives its subject and modality."""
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


def described(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """Yield the rows that a dataset.json of nnU-Net or the Decathlon describes."""
    found = tree.named(DESCRIPTION)
    if len(found := [path for path in found if path.parent == tree.root] or found) != 1:
        raise ManifestError(
            f"{tree.root} holds {len(found)} files called dataset.json. Give the folder of one "
            f"data set, with {about.expects}."
        )
    for cells in read_dataset(found[0], about.columns.get("classes")).rows.values():
        paths = {key: str(found[0].parent / cells[key]) for key in ("image", "label") if cells[key]}
        yield cells | paths
