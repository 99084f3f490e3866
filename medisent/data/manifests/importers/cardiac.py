"""The layouts of ACDC, M&Ms and M&Ms-2."""

import re
from collections.abc import Iterator

from medisent.data.manifests.importers.descriptor import Cells, Descriptor
from medisent.data.manifests.importers.tree import Tree
from medisent.errors import ManifestError
from medisent.io import formats
from medisent.io.tables import decode, read_small_file, read_table

PHASES = ("ED", "ES")


def _whole(text: str, what: str, source: object) -> int:
    if not (number := re.fullmatch(r"(\d+)([.,]0*)?", text.strip())):
        raise ManifestError(f"{source}: {what} is {text!r}, not a whole number. Correct it.")
    return int(number[1])


def acdc(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """Yield ACDC's rows. Each patient's Info.cfg names the two labelled frames, counted from 1."""
    for file in tree.named("info.cfg"):
        lines = (line.partition(":") for line in decode(read_small_file(file), file).splitlines())
        info, folder = {key.strip().lower(): value.strip() for key, _, value in lines}, file.parent
        split = next((about.splits[n] for n in tree.folders_above(folder) if n in about.splits), "")
        for phase in PHASES:
            frame = _whole(info.get(phase.lower(), ""), phase, file)
            name = f"{formats.stem(folder)}_frame{frame:02d}"
            yield {
                "subject": formats.stem(folder),
                "image": str(tree.required(name, below=folder)),
                "label": str(tree.volume(f"{name}_gt", below=folder) or ""),
                "phase": phase,
                "split": split,
                "group": info.get("group", ""),
                "height_cm": info.get("height", ""),
                "weight_kg": info.get("weight", ""),
            }


def _subjects(tree: Tree, about: Descriptor, *required: str) -> tuple[str, list[Cells]]:
    tables = [file for ending in (".csv", ".xlsx") for file in tree.named(about.table + ending)]
    if not tables:
        raise ManifestError(
            f"{tree.root}: the table {about.table}.csv or .xlsx was not found. Give the folder "
            f"that holds {about.expects}."
        )
    return str(tables[0]), list(read_table(tables[0], required=required).rows.values())


def mnms(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """Return the rows of M&Ms, whose table gives each 4D cine's two labelled frames, from 0."""
    table, entries = _subjects(tree, about, "external code", "vendor", "centre", "ed", "es")
    by_code = {entry["external code"].lower(): entry for entry in entries}
    for name in sorted(name for name in tree.volumes if name.endswith("_sa")):
        image = tree.required(name, below=tree.root)
        if (entry := by_code.get(name[:-3])) is None:
            raise ManifestError(
                f"{table} has no row for {image}. Use the table that came with this download of "
                "the data set."
            )
        above, vendor = tree.folders_above(image), entry["vendor"].upper()
        if not (splits := [about.splits[folder] for folder in above if folder in about.splits]):
            raise ManifestError(
                f"{image} is in no split's folder. Keep the layout: {about.expects}."
            )
        label = None if set(above) & set(about.unlabelled) else tree.volume(f"{name}_gt")
        for phase in PHASES:
            frame = _whole(entry[phase.lower()], f"{phase} of {entry['external code']}", table)
            yield {
                "subject": entry["external code"],
                "image": str(image),
                "case": f"{entry['external code']}_{phase}",
                "label": str(label or ""),
                "domain": vendor,
                "phase": phase,
                "frame": str(frame),
                "split": splits[0],
                "vendor": entry.get("vendorname") or about.domains.get(vendor, vendor),
                "centre": entry["centre"],
                "pathology": entry.get("pathology", ""),
            }


def mnms2(tree: Tree, about: Descriptor) -> Iterator[Cells]:
    """Yield the rows of M&Ms-2. Each phase is a file, and the subject's number gives the split."""
    table, entries = _subjects(tree, about, "subject_code", "vendor")
    by_number = {
        _whole(e["subject_code"], "a code", table): e for e in entries if e["subject_code"]
    }
    for subject in sorted(
        {name[:-6] for name in tree.volumes if re.fullmatch(r"\d+_sa_e[ds]", name)}
    ):
        splits = [split for split, last in about.last_subject.items() if int(subject) <= last]
        if (entry := by_number.get(int(subject))) is None or not splits:
            raise ManifestError(
                f"{table} has no subject {subject}. Use the table that came with this download "
                "of the data set."
            )
        for phase in PHASES:
            yield {
                "subject": subject,
                "image": str(tree.required(f"{subject}_SA_{phase}", below=tree.root)),
                "label": str(tree.volume(f"{subject}_SA_{phase}_gt") or ""),
                "domain": entry["vendor"],
                "phase": phase,
                "split": splits[0],
                **{key: entry.get(key, "") for key in ("disease", "scanner", "field")},
            }
