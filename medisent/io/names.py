"""Names for outputs, such that no two inputs share one."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

#: Words that say what kind of scan or folder something is, and not whose.
_GENERIC_WORD = (
    "cine|sax?|la|lax|lge|short|axis|stack|t1w?|t1ce|t2w?|flair|dwi|adc|pd|ct|pet|pt|mri?|us|4d|3d"
    "|dicom|dcm|nifti|images?|img|imaging|scans?|series|se|study|st|exams?|anat|raw|data|dataset"
    "|cohort|patients|subjects|seg|segmentation|masks?|labels?|gt|pred|prediction"
)
_GENERIC = re.compile(rf"(?:(?:{_GENERIC_WORD})(?:[ _.-]+|\Z)|(?:series|se|st)[ _-]?\d+\Z)+", re.I)
LONGEST_NAME = 200


def is_generic(name: str) -> bool:
    """Return whether a name, such as `cine` or `image`, does not identify a subject.

    Example:
        >>> [is_generic(name) for name in ("cine_SAX", "series3", "P1_cine", "001")]
        [True, True, False, False]
    """
    return bool(_GENERIC.fullmatch(name))


def longer_names(name: str, path: Path) -> Iterator[str]:
    """Yield a name with more and more of its path's folders in front."""
    folders = Path(os.path.abspath(path)).parent.parts[1:]
    for folder in reversed(folders):
        if not name.startswith(f"{folder}_"):
            yield (name := f"{folder.lstrip('.')}_{name}"[-LONGEST_NAME:])


def telling_name(name: str, path: Path, depth: int = 3) -> str:
    """Return a generic name with the nearest folder that tells people apart in front.

    Args:
        name: Of the file or folder at `path`.
        path: Where it lies.
        depth: How many of the folders above it may be looked at.

    Example:
        >>> telling_name("cine", Path("P1/dicom/cine")), telling_name("P1", Path("cohort/P1"))
        ('P1_cine', 'P1')
    """
    folders = Path(os.path.abspath(path)).parent.parts[:0:-1][:depth] if is_generic(name) else ()
    telling = (f"{folder.lstrip('.')}_{name}" for folder in folders if not is_generic(folder))
    return next(telling, name)[-LONGEST_NAME:]


def unique_names(wanted: Sequence[tuple[str, Path]], *, taken: Iterable[str] = ()) -> list[str]:
    """Return each wanted name, with folders of its path in front where it would clash.

    Letter case does not tell names apart, since it does not on every disk.

    Example:
        >>> unique_names([("t1", Path("a/t1.nii")), ("T1", Path("b/T1.nii")), ("x", Path("x"))])
        ['a_t1', 'b_T1', 'x']
    """
    names, reserved = [name for name, _ in wanted], {name.casefold() for name in taken}
    folders = [Path(os.path.abspath(path)).parent.parts[1:] for _, path in wanted]
    clashes: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        clashes.setdefault(name.casefold(), []).append(index)
    for indices in clashes.values():
        if len(distinct := {folders[index] for index in indices}) > 1:
            depth = 1
            while len({parts[-depth:] for parts in distinct}) < len(distinct):
                depth += 1
            for index in indices:
                names[index] = "_".join([*folders[index][-depth:], names[index]])[-LONGEST_NAME:]
    used, counts = reserved | {name.casefold() for name in names}, Counter[str](reserved)
    for index, name in enumerate(names):
        counts[name.casefold()] += 1
        if (number := counts[name.casefold()]) > 1:
            while f"{name}_{number}".casefold() in used:
                number += 1
            names[index] = f"{name}_{number}"
            used.add(names[index].casefold())
    return names


def tidy_name(text: str) -> str:
    """Return text as it looks: with composed accents, plain single spaces and nothing invisible."""
    if not text.isascii():
        visible = (letter for letter in text if unicodedata.category(letter) != "Cf")
        text = unicodedata.normalize("NFC", "".join(visible))
    return " ".join(text.split())


def name_key(text: str) -> str:
    """Return a normalised name, which is equal for all ways of typing the name.

    Example:
        >>> name_key("Zoe" + chr(0x308) + chr(0xA0) + "A") == name_key("ZOË a")
        True
    """
    return unicodedata.normalize("NFKC", tidy_name(text)).casefold()


class PathFinder:
    """Finds paths below a root, written with slashes or backslashes, in any letter case."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, text: str) -> Path:
        """Return the path that exists, or else the one that was typed."""
        path = self.root / os.path.expanduser(text.replace("\\", "/"))
        if os.path.exists(path):
            return path
        found = Path()
        for part in path.parts:
            if not os.path.exists(found / part) and os.path.isdir(found):
                alike = self._listing(found).get(name_key(part), [])
                part = alike[0] if len(alike) == 1 else part
            found /= part
        return found if os.path.exists(found) else path

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self.listings:
            self.listings[folder] = {}
            for name in os.listdir(folder):
                self.listings[folder].setdefault(name_key(name), []).append(name)
        return self.listings[folder]


def relative_path(path: Path, folder: Path) -> str:
    """Return the way from a folder to a file, which holds even where the folder is a link."""
    absolute = Path(os.path.abspath(path))
    return os.path.relpath(absolute.parent.resolve() / absolute.name, folder.resolve())


def without_folders(message: str) -> str:
    """Cut each absolute path in a message down to its last part, for a page that may be shared.

    Example:
        >>> without_folders("/home/A B/scans/a.nii: damaged. See /tmp/log.txt")
        'a.nii: damaged. See log.txt'
    """
    return re.sub(r"(?<!\S)/(?:[^/\n]*[^/\s]/)+", "", message)
