"""The Caret label table, in which TotalSegmentator names the values of a NIfTI label."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from medisent.errors import ImageError
from medisent.io.nifti import read_extensions, read_note


def read_classes(path: Path) -> dict[str, int]:
    """Return the value of each name in a NIfTI header: medisent's own, or a label table's.

    A name that several values share gets each value added, as in `node 1` and `node 2`.
    """
    if classes := read_note(path).get("classes"):
        return dict(classes)
    tables = [content for content in read_extensions(path) if b"<CaretExtension" in content]
    if not tables:
        return {}
    try:
        # A program that keeps its input's header adds its own table after the earlier one.
        labels = ElementTree.fromstring(tables[-1].strip(b"\0 \n")).iterfind(".//LabelTable/Label")
        names = {
            int(label.get("Key") or label.attrib["Index"]): (label.text or "").strip()
            for label in labels
        }
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ImageError(
            f"{path}: the label table in its header is damaged, so the names of its values are "
            "unknown. Export the file again, or save it without the header's extensions."
        ) from error
    names = {value: name or f"label {value}" for value, name in sorted(names.items()) if value > 0}
    uses = Counter(names.values())
    return {name if uses[name] == 1 else f"{name} {value}": value for value, name in names.items()}
