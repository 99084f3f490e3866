"""`medisent manifest results`: a results folder as a manifest, with corrected masks as labels."""

import itertools
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from medisent.data.loading import is_absent
from medisent.data.manifests.classes import classes_text
from medisent.data.manifests.importers.descriptor import Cells
from medisent.data.manifests.manifest import COLUMNS
from medisent.data.manifests.splits import SPLITS
from medisent.errors import ManifestError
from medisent.io.atomic import refuse_existing
from medisent.io.names import name_key
from medisent.io.tables import write_csv
from medisent.io.volume import Volume
from medisent.progress import track
from medisent.results.case import Case, load_case
from medisent.results.cohort import layouts_of
from medisent.results.files import CaseFiles
from medisent.results.folder import ResultsFolder
from medisent.results.intake import DESCRIBING
from medisent.results.record import Source
from medisent.results.sheet import column_id, read_sheet
from medisent.results.tables import take_user_cells, typed_attributes

logger = logging.getLogger(__name__)

#: With fewer corrected subjects, all of them train. With more, training may draw some to validate.
FEWEST_TO_VALIDATE = 10


def write_results_manifest(
    folder: Path, output: Path, columns: Cells, *, overwrite: bool
) -> list[Cells]:
    """Write the manifest, with `columns` in every row, and return its rows."""
    refuse_existing(output, overwrite=overwrite)
    if "classes" in columns:
        raise ManifestError("A results folder knows the classes of its masks. Leave --classes out.")
    rows = [row | columns for row in _manifest_rows(folder)]
    filled = dict.fromkeys(key for row in rows for key, text in row.items() if text)
    further = [key for key in filled if key not in COLUMNS]
    # With all of its columns there, no column of the user's is refused as a misspelling of one.
    header = [key for key in COLUMNS if further or key in filled or key == "label"] + further
    start = Path(os.path.abspath(output.parent))
    for row, key in itertools.product(rows, ("image", "label")):
        if Path(row[key]).is_relative_to(start):  # so that both can move together
            row[key] = Path(row[key]).relative_to(start).as_posix()
    write_csv(output, header, ([row.get(key, "") for key in header] for row in rows))
    return rows


def _manifest_rows(folder: Path) -> list[Cells]:
    """Return a row for each scan and channel, and for each corrected frame of a cine."""
    if not folder.is_dir():
        raise ManifestError(f"{folder}: no such folder. Give the folder that `segment` wrote.")
    results = ResultsFolder(folder)
    for layout in layouts_of(results):
        take_user_cells(read_sheet(folder / layout.file), layout, results.records)
    records = [record for record in results.records.values() if record.prediction]
    if not records:
        raise ManifestError(
            f"{folder} holds no mask that `medisent segment` made. For a folder of scans and "
            "labels, use `medisent manifest folders`."
        )
    rows = [row for r in track(records, "Reading cases") for row in _rows(load_case(results, r))]
    corrected = {name_key(row["subject"]) for row in rows if row["label"]}
    splits = {name_key(row["subject"]): row["split"] for row in rows if row.get("split")}
    held_out = {s for s in corrected if SPLITS.get(splits.get(s, "").lower()) == "test"}
    if held_out:
        logger.warning(
            "%d of the corrected subjects are in the test split, so training will not see them. "
            "To train on them instead of testing, change their `split` to train.",
            len(held_out),
        )
    if not corrected:
        logger.warning("No mask in %s has been corrected, so the manifest has no label.", folder)
    for row in rows if len(corrected) < FEWEST_TO_VALIDATE else ():
        if (subject := name_key(row["subject"])) in corrected and subject not in splits:
            row["split"] = "train"
    return rows


def _rows(case: Case) -> Iterator[Cells]:
    record, folder = case.record, case.home.folder
    common: Cells = {"subject": record.name}
    for heading, text in typed_attributes(record).items():
        column = column_id(heading)
        if column in DESCRIBING or column not in COLUMNS:
            common[column if column in DESCRIBING else heading] = text
    classes = classes_text({n: (v,) for n, v in record.classes.items()}, regions=record.regions)
    sources = _sources(case)
    for frame, file in sorted(case.corrected.items()) or [(0, "")]:
        of_cine = bool(file) and case.mask.frames > 1
        for index, source in enumerate(sources):
            row = common | {"image": source.path, "series": source.series or ""}
            row["case"] = record.name + f"_frame{frame:02d}" * of_cine
            shown = frame if of_cine else source.frame
            row["frame"] = "" if shown is None else str(shown)
            row["label"] = os.path.abspath(folder / file) if file else ""
            row["classes"] = classes if row["label"] else ""
            if len(sources) > 1:  # channels are paired by their subject and phase
                row |= {
                    "modality": source.modality,
                    "case": row["case"] + f"_{index + 1}" * bool(index),
                }
                row["phase"] = row.get("phase", "") + f"frame{frame}" * of_cine
            elif source.modality and not row.get("modality"):
                row["modality"] = source.modality
            yield row


def _sources(case: Case) -> list[Source]:
    """Return the scan's own files if they still hold it, with their headers; or else its copies."""
    record, folder = case.record, case.home.folder
    if case.original:
        paths = (os.path.normpath(folder.resolve() / source.path) for source in record.sources)
        return [
            s.model_copy(update={"path": p}) for s, p in zip(record.sources, paths, strict=True)
        ]
    if not case.channels:
        raise ManifestError(
            f"{folder} does not know where the scan of {record.name} is. Run `medisent segment` on "
            "that scan into this folder again, which keeps its mask, and then repeat this command."
        )
    sources = record.sources or [Source(path="")]
    return [
        _copy(case.home, index, channel, sources[index])
        for index, channel in enumerate(case.channels)
        if not is_absent(channel)
    ]


def _copy(files: CaseFiles, index: int, channel: Volume, source: Source) -> Source:
    """Return the source of a scan's copy. A PET's copy lacks headers, so it is saved in SUV too."""
    path = files.folder / files.record.image_file(index)
    if source.to_suv not in (None, 1):
        path = path.with_name(path.name.replace(".nii.gz", "_suv.nii.gz"))
        if not path.exists():
            replace(channel, array=(channel.array * source.to_suv).astype("f4")).save(path)
    modality = source.modality or "pet" * (source.to_suv is not None)
    return Source(path=os.path.abspath(path), modality=modality)
