"""Matching the segments that label files name with a manifest's classes.

Editors renumber segments, so names count for more than values. A file alone cannot show whether it
was renumbered or the manifest is wrong, so all files with the same `classes` are judged together.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from medisent.data.manifests.classes import (
    BACKGROUND,
    ClassValues,
    Naming,
    class_names,
    classes_text,
)
from medisent.errors import MedisentError
from medisent.io import formats
from medisent.io.labels import segments_of
from medisent.io.segments import Segment

Files = Mapping[Path, list[Segment]]
#: Names that an editor gives by itself, and that say nothing.
GENERIC = re.compile(r"(?:segment|label|class|region|roi)_?(\d+)")
#: Other spellings of a word, and the long forms of the heart's short names.
SAME_AS = {
    "tumor": "tumour", "lv": "left ventricle", "rv": "right ventricle", "myo": "myocardium",
    "l": "left", "r": "right", "lt": "left", "rt": "right",
}  # fmt: skip


def named_segments(path: Path) -> list[Segment]:
    """Return a label file's named segments. An unreadable file has none, and fails when used."""
    try:
        return segments_of(path)
    except (MedisentError, OSError):
        return []


def from_names(files: Files, *, whole: bool = False) -> dict[Path, tuple[ClassValues, Naming]]:
    """Return the classes of labels whose rows have no `classes`: every segment that any names.

    If `whole`, what a file does not name is absent even from an RTSTRUCT.
    """
    named = {path: segments for path, segments in files.items() if not _is_generic(segments)}
    if 0 < len(named) < len(files):
        numbers = {(s.key, s.number) for segments in named.values() for s in segments}
        keys, used = (set(part) for part in zip(*numbers, strict=True))
        if None not in used and len(keys) == len(used) == len(numbers):
            return {}  # they all number alike, and count by value as the others do
        fault = f"names no segments, but {min(named)} does. Say in `classes` what its values mean."
        return {path: ({}, Naming(fault=f"{path} {fault}")) for path in files if path not in named}
    names = dict.fromkeys(_class_name(s) for segments in named.values() for s in segments)
    values = {key: value for value, key in enumerate((n for n in names if n != BACKGROUND), 1)}
    found = {}
    for path, segments in named.items():
        drawn = set(map(_class_name, segments))
        # A planner draws only the organs that matter to one plan. The rest are there, unlabelled.
        is_partial = not whole and path.is_file() and formats.sniff(path) == "rtstruct"
        known = {key: value for key, value in values.items() if key in drawn or not is_partial}
        classes: ClassValues = {key: (value,) for key, value in known.items()}
        by_key = {segment.key: known.get(_class_name(segment), 0) for segment in segments}
        found[path] = classes, Naming(by_key, is_numbered=False)
    return found


def match_names(files: Files, classes: ClassValues, given: Naming) -> dict[Path, Naming]:
    """Return the value of each segment of the labels that share these `classes`."""
    unsigned = _unsigned_keys(files)
    labels = {path: _Label(path, found, classes, given, unsigned) for path, found in files.items()}
    agreeing = [label for label in labels.values() if label.agrees]
    # Where the numbers can be trusted, they tell what the names mean that no class has.
    learnt: dict[str, dict[str, _Label]] = {}
    for label in agreeing:
        for key, name in label.by_number().items():
            learnt.setdefault(key, {}).setdefault(name, label)
    for label in labels.values():
        label.complete(learnt)
    others = {key for label in labels.values() if not label.lacking for key in label.unmatched}
    return {
        path: label.naming(learnt, others, trusted=bool(agreeing)) for path, label in labels.items()
    }


def _unsigned_keys(files: Files) -> dict[str, str]:
    """Return the segment names that `classes` may write without a sign, being unambiguous."""
    keys = {s.key: s.unsigned_key for segments in files.values() for s in segments}
    uses = Counter(keys.values())
    return {key: unsigned for key, unsigned in keys.items() if uses[unsigned] == 1}


class _Label:
    """One file's segments, and the values that they have been matched with so far."""

    def __init__(
        self,
        path: Path,
        segments: list[Segment],
        classes: ClassValues,
        given: Naming,
        unsigned: Mapping[str, str],
    ) -> None:
        self.path, self.classes, self.given = path, classes, given
        self.segments = [s._replace(number=s.number or _generic_number(s)) for s in segments]
        self.class_of = {value: name for name, values in classes.items() for value in values}
        by_words = {_words(Segment(name).key): name for name in classes}
        self.values: dict[str, int] = {}
        for segment in self.segments:
            bare = unsigned.get(segment.key, segment.key)
            if segment.key in given.values:
                self.values[segment.key] = given.values[segment.key]
            elif name := by_words.get(_words(segment.key)):
                self._assign(segment, name)
            elif bare in given.values:
                self.values[segment.key] = given.values[bare]
            elif given.is_numbered and (name := by_words.get(_words(bare))):
                self._assign(segment, name)
            elif segment.key == BACKGROUND:
                self.values[segment.key] = 0
        self.moved = [
            s
            for s in self.segments
            if self.values.get(s.key) and s.number not in (None, self.values[s.key])
        ]
        self.is_by_value = not self.values and all(segment.number for segment in segments)
        has_numbers = bool(segments) and all(segment.number for segment in self.segments)
        self.agrees = given.is_numbered and has_numbers and not self.moved

    def _assign(self, segment: Segment, name: str) -> None:
        values = self.classes[name]
        self.values[segment.key] = next((v for v in values if v == segment.number), values[0])

    @property
    def unmatched(self) -> list[str]:
        return [segment.key for segment in self.segments if segment.key not in self.values]

    @property
    def lacking(self) -> list[str]:
        found = {self.class_of.get(value) for value in self.values.values()}
        return [name for name in class_names(self.classes) if name not in found]

    def by_number(self) -> dict[str, str]:
        """Return the class that each informative, unmatched segment name has by its number."""
        uses = Counter(segment.key for segment in self.segments)
        return {
            s.key: self.class_of[s.number]
            for s in self.segments
            if s.key in self.unmatched and s.number in self.class_of
            if uses[s.key] == 1 and not GENERIC.fullmatch(s.key)
        }

    def complete(self, learnt: Mapping[str, Mapping[str, "_Label"]]) -> None:
        """Match the remaining segments by their numbers, here or in the cohort's other files."""
        for segment in self.segments:
            if segment.key in self.values:
                continue
            if self.agrees and segment.number in self.class_of:
                self._assign(segment, self.class_of[segment.number])
            elif len(meanings := learnt.get(segment.key, {})) == 1:
                self._assign(segment, next(iter(meanings)))

    def naming(
        self, learnt: Mapping[str, Mapping[str, "_Label"]], others: set[str], *, trusted: bool
    ) -> Naming:
        """Return the match. `others` are names that files with every class have as well."""
        is_numbered, text = self.given.is_numbered, classes_text(self.classes, self.given)
        listing = ", ".join(
            f"{s.name!r}" + f" ({s.number})" * bool(s.number) for s in self.segments
        )
        has = f"{self.path} has the segments {listing}"
        by_name = (
            "Leave `classes` empty, or give each class its segments, like 'lv=left_ventricle'."
        )
        fault = ""
        if not self.segments and not is_numbered:
            fault = f"{self.path} names no segments. Give `classes` by value, like 'lv=1 myo=2'."
        elif twofold := [s for s in self.segments if len(learnt.get(s.key, ())) > 1]:
            meanings = " and ".join(
                f"{n} in {label.path.name}" for n, label in learnt[twofold[0].key].items()
            )
            fault = f"{has}, so by `classes`, {twofold[0].name!r} would be {meanings}. {by_name}"
        elif self.is_by_value and is_numbered:
            return Naming()
        elif is_numbered and not trusted and self._contradicts():
            fault = f"{has}, which contradicts the classes {text!r}. {by_name}"
        elif doubtful := self._doubtful(others):
            fault = (
                f"{has}, and the classes {text!r} do not say what {doubtful[0]!r} is. Add it to "
                f"one, as in name=other+{doubtful[0]}, or write background={doubtful[0]}."
            )
        note = f"{has}, numbered otherwise than in `classes`. They were matched by name."
        return Naming(self.values, is_numbered, note * bool(self.moved and is_numbered), fault)

    def _contradicts(self) -> bool:
        """Return whether a segment's number contradicts the class that its name gives.

        A DICOM-SEG's numbers close up where a structure is absent, which contradicts nothing.
        """
        taken = {segment.number for segment in self.segments}
        clashes = any(s.number in self.class_of or self.values[s.key] in taken for s in self.moved)
        order = [
            self.values[s.key]
            for s in sorted(self.segments, key=lambda s: s.number or 0)
            if self.values.get(s.key)
        ]
        return clashes and not (self.lacking and order == sorted(order))

    def _doubtful(self, others: set[str]) -> list[str]:
        """Return the unmatched names that may be a class: a missing one, or its second part."""
        alike = set(map(_words, class_names(self.classes)))
        return [
            key
            for key in self.unmatched
            if (self.lacking and key not in others) or _words(re.sub(r"\d+", "", key)) in alike
        ]


def _words(key: str) -> tuple[str, ...]:
    """Return a name's words in a form that is equal for `left_lung`, `lung_l` and `lung-left`.

    A sign stays with the word before it, so that `ER+ PR-` is not `ER- PR+`.
    """
    signed = re.findall(r"[^\W_]+(?:_(?:plus|minus)(?![^\W_]))*", key)
    words = [part for word in signed for part in SAME_AS.get(word, word).split()]
    return (
        *sorted(word for word in words if word.isalpha()),
        *(w for w in words if not w.isalpha()),
    )


def _class_name(segment: Segment) -> str:
    """Return a segment's class name. A name that `classes` could spell is kept unchanged."""
    return (
        segment.name
        if re.fullmatch(r"[a-z][a-z\d]*([.-][a-z\d_]+)+", segment.name)
        else segment.key
    )


def _generic_number(segment: Segment) -> int | None:
    return int(found[1]) if (found := GENERIC.fullmatch(segment.key)) else None


def _is_generic(segments: Iterable[Segment]) -> bool:
    return all(segment.number and GENERIC.fullmatch(segment.key) for segment in segments)
