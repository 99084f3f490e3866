"""The descriptors in `data_manifests/`."""

import yaml
from pydantic import BaseModel, ConfigDict

from medisent.errors import SettingsError, suggest
from medisent.resources import DESCRIPTORS

#: A manifest row's cells, by column. `image` and `label` are paths that can be opened.
Cells = dict[str, str]


class Descriptor(BaseModel):
    """A public data set's layout, classes, citation and terms.

    Attributes:
        layout: The function that walks the folder.
        expects: The layout in words, for messages.
        columns: Cells that all rows share.
        variants: Cells for the subjects that match a pattern.
        splits: The split that each folder's name stands for.
        last_subject: The highest subject number of each split.
        unlabelled: Names of folders whose label files are placeholders.
        domains: The name of each vendor code.
        modalities: Our name for each of the set's own.
        table: The name of the table of subjects, as a glob.
        image: A pattern for images' names, with the groups `subject` and `modality`.
        label: A pattern for the label's name, in which those two are filled in.
        stray_label: A pattern for a label that is named otherwise, in its images' folder.
        visit: A pattern that splits a subject's name into the groups `subject` and `visit`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    title: str
    layout: str
    expects: str
    columns: Cells = {}
    variants: dict[str, Cells] = {}
    splits: dict[str, str] = {}
    last_subject: dict[str, int] = {}
    unlabelled: list[str] = []
    domains: dict[str, str] = {}
    modalities: dict[str, str] = {}
    table: str = ""
    image: str = ""
    label: str = ""
    stray_label: str = ""
    visit: str = ""
    hint: str = ""
    citation: str = ""
    terms: str = ""


def find_descriptor(name: str) -> Descriptor:
    """Return a descriptor by its name."""
    names = sorted(path.stem for path in DESCRIPTORS.glob("*.yaml"))
    if name.lower() not in names:
        raise SettingsError(f"There is no data set {name!r}. {suggest(name, names)}")
    text = (DESCRIPTORS / f"{name.lower()}.yaml").read_text("utf-8")
    return Descriptor.model_validate(yaml.safe_load(text))
