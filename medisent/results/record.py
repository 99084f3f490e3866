"""`records/<case>.json`: the facts that a results folder stores about a case, beside its mask.

An editor drops all that a mask's header held, and a spreadsheet rewrites cells. So nothing is
read back from either but voxels and the user's own cells.
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from medisent.io.names import relative_path
from medisent.io.volume import PICTURE, Doubt, Volume

#: Raise it, and add to `migration.py`, whenever a record's fields change their meaning.
FORMAT_VERSION = 2
RECORDS, IMAGES = "records", "images"
#: In `WrittenFile.shows`: the file fits the model's own mask, whatever its hash may be.
AS_MEASURED = "as measured"
#: The cells of a table's row, by their columns.
Cells = dict[str, str | int | float | None]


class Source(BaseModel):
    """Where one channel of a scan was read. `path` is relative to the results folder.

    Attributes:
        to_suv: The factor that the model took a PET from DICOM to SUV with. The copy lacks it.
    """

    path: str
    series: str | None = None
    frame: int | None = None
    modality: str = ""
    to_suv: float | None = None


class Prediction(BaseModel):
    """The hashes, flags and checks of a mask as the model made it, before any correction.

    Attributes:
        origin: A hash of the model, its settings and the scan.
        digests: A hash of each frame of the mask; an empty text where that is unknown.
        flags: None if the model's flags were turned off.
        voxels: Of each class in each frame of a cine, to tell what a correction has changed.
    """

    model: str
    origin: str
    digests: list[str]
    flags: list[str] | None = []
    checks: dict[str, float] = {}
    doubts: list[Doubt] = []
    voxels: dict[str, list[int]] = {}


class Replaced(BaseModel):
    """An export that was renewed. An editor may still have it open, and save it later.

    Attributes:
        shows: A hash of the frame as the file had it.
        differences: For some voxels that the next version changed: the flat index, the value in
            this version, and the value in the next.
    """

    frame: int
    shows: str
    differences: list[tuple[int, int, int]]


class WrittenFile(BaseModel):
    """A file that medisent wrote. If the file's hash differs from `sha256`, a person changed it.

    Attributes:
        frame: For an export of the mask, the frame that it holds.
        shows: A hash of what the file was made from, to tell when it is stale.
    """

    sha256: str
    frame: int | None = None
    shows: str = ""


class Measurement(BaseModel):
    """A case's measures when its mask was last read. The tables and the index are built from these.

    Attributes:
        state: A hash of the files and facts that were measured.
        relation: A hash of what the case took from other cases, such as an ED frame from its ES.
        problem: Why the mask could not be measured.
        rows: The measured cells of each row, by the table's file name.
        phases: The frames that exports name, such as `ED`.
        figures: The numbers for the index, by their headings.
        thumbnail: A data URL.
    """

    state: str = ""
    relation: str = ""
    problem: str = ""
    is_corrected: bool = False
    flags: list[str] = []
    expected_dice: float | None = None
    is_uncalibrated: bool = False
    rows: dict[str, list[Cells]] = {}
    phases: dict[str, int] = {}
    figures: dict[str, float] = {}
    thumbnail: str = ""


class Record(BaseModel):
    """All that a results folder stores about one case.

    Attributes:
        name: Names its files. It never changes, and never passes to another scan.
        case_id: Finds its rows in a table whose names a spreadsheet has turned into numbers.
        scan: A hash of each channel's voxels. With `affine`, the case's identity.
        frame: Of the 4D scan that this 3D scan was taken from.
        mask: The path of a mask that is no file of this case's own, relative to the folder; or an
            empty text if that path is unknown.
        label_values: For such a mask, the values of each class that `--classes` gave.
        regions: The unions of `classes` that are measured too.
        attributes: Its subject and its other cells of the manifest, by their headings.
        listed_attributes: The attributes as the tables last had them.
        app: The folder in `apps/` whose `results.py` adds to the measures, such as `cardiac`.
        earlier_apps: Those of the masks that `--overwrite` has replaced, whose tables remain.
        details: What that app keeps of the case.
        exports: For each file ending that was asked for, the choices of `--phases`.
        files: By their paths below the folder.
        replaced: The earlier versions of each export, from the first.
        ignored: Files named like corrections that were there before the case was.
        user_cells: What a person typed: by table, row and column heading.
        erased_cells: The row, the heading and the text of each such cell that was later emptied.
    """

    format_version: int = FORMAT_VERSION
    name: str
    case_id: str
    scan: list[str] = []
    shape: tuple[int, ...]
    affine: list[list[float]]
    frame: int | None = None
    is_picture: bool = False
    classes: dict[str, int]
    regions: dict[str, list[str]] = {}
    sources: list[Source] = []
    mask: str | None = None
    label_values: dict[str, list[int]] = {}
    prediction: Prediction | None = None
    attributes: dict[str, str] = {}
    listed_attributes: dict[str, str] = {}
    app: str = ""
    earlier_apps: list[str] = []
    details: dict[str, Any] = {}
    exports: dict[str, list[str]] = {}
    files: dict[str, WrittenFile] = {}
    replaced: dict[str, list[Replaced]] = {}
    ignored: list[str] = []
    user_cells: dict[str, dict[str, dict[str, str]]] = {}
    erased_cells: list[tuple[str, str, str]] = []
    measured: Measurement = Measurement()

    @classmethod
    def of(cls, name: str, mask: Volume, /, **fields: Any) -> "Record":
        """Return a new case's record, with the grid and the classes of its mask."""
        return cls(
            name=name,
            case_id=case_id(name, fields.get("scan"), fields.get("mask")),
            shape=mask.array.shape,
            affine=mask.affine.tolist(),
            frame=mask.frame,
            is_picture=mask.header is PICTURE,
            classes=mask.classes,
            **fields,
        )

    @property
    def grid(self) -> Volume:
        """An empty scan with the case's shape and place."""
        array, header = np.broadcast_to(np.uint8(0), self.shape), PICTURE * self.is_picture or None
        return Volume(array, np.array(self.affine), frame=self.frame, header=header)

    @property
    def mask_file(self) -> str:
        """The path of the mask, relative to the folder."""
        return f"{self.name}.nii.gz" if self.mask is None else self.mask

    @property
    def page_file(self) -> str:
        """The name of the case's page. `index.html` is the cohort's."""
        return f"{self.name}{'.case' * (self.name.casefold() == 'index')}.html"

    def image_file(self, channel: int = 0) -> str:
        """Return the path of the copy of a channel, which an editor opens beneath the mask."""
        return f"{IMAGES}/{self.name}_image{channel + 1 if channel else ''}.nii.gz"

    def attribute(self, column: str) -> str:
        """Return one of `attributes`, given its heading in lower case."""
        return next((t for h, t in self.attributes.items() if h.lower() == column), "")

    def lies_on(self, volume: Volume) -> bool:
        """Return whether a volume has the case's grid, but for a file format's rounding."""
        return self.shape == volume.array.shape and np.allclose(self.affine, volume.affine, 0, 2e-3)


class Attempt(BaseModel):
    """One attempt to segment a scan. A failed scan is known by its source, not by its voxels.

    Attributes:
        subject: From a manifest; empty for a scan that was found in a folder.
        cause: Why the scan gave no mask.
        shares_path: Whether other scans of its batch came from the same file or folder.
    """

    name: str
    subject: str
    source: Source
    shares_path: bool
    cause: str = ""


def case_id(*parts: object) -> str:
    """Return an id that starts with two letters, so that no spreadsheet takes it for a number."""
    return f"id{digest(*parts)[:10]}"


def digest(*parts: object) -> str:
    """Return a hash of plain values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def series_of(scan: Volume) -> str | None:
    """Return the `--series` that chooses a DICOM scan again."""
    if (chosen := getattr(scan.header, "scan", None)) is None:
        return None
    numbers = sorted({frame.series_number for frame in chosen.frames})
    return chosen.key if "." in chosen.key else ",".join(map(str, numbers))


def source_at(path: Path, folder: Path, **fields: Any) -> Source:
    """Return the source of a file or folder, for a record in a results folder."""
    return Source(path=relative_path(path, folder), **fields)
