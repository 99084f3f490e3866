"""`medisent measure`: renewing the tables and pages of masks, whichever program made them."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from medisent.data.manifests.classes import parse_classes, parse_regions
from medisent.data.manifests.manifest import Row
from medisent.errors import ImageError, SettingsError
from medisent.inference.batch import Failures, noting_failure, refuse_if_all_failed
from medisent.io import formats
from medisent.io.discovery import LABEL_ENDING
from medisent.io.names import relative_path, telling_name
from medisent.io.nifti import read_note
from medisent.io.volume import Volume
from medisent.progress import track
from medisent.results.analysis import Analysis
from medisent.results.cohort import conclude, open_for_writing
from medisent.results.corrections import editable_files
from medisent.results.folder import ResultsFolder
from medisent.results.other_masks import read_other_mask
from medisent.results.record import Record

logger = logging.getLogger(__name__)

#: A case of a results folder, or the file of any other mask.
Asked = tuple[ResultsFolder, Record] | Path


@dataclass
class Measuring:
    """The options of `medisent measure`.

    Attributes:
        output: The results folder. By default each mask's own folder.
        classes: What the values of other programs' masks mean.
        analysis_for: Chooses how such a mask is measured.
        adjust: Applies an app's options to the records of all the masks that were asked for.
    """

    output: Path | None = None
    classes: str | None = None
    report: bool = True
    analysis_for: Callable[[Volume], Analysis] = lambda mask: Analysis()
    adjust: Callable[[Sequence[Record]], None] = lambda records: None
    _folders: dict[Path, ResultsFolder] = field(default_factory=dict)

    def run(self, paths: Sequence[Path]) -> Failures:
        """Measure the masks in the given folders and files, and return the failures."""
        self.values = {n: list(v) for n, v in parse_classes(self.classes or "").items()}
        self.regions = {n: list(v) for n, v in parse_regions(self.classes or "").items()}
        paths = [path.expanduser() for path in paths]
        asked = [each for path in paths for each in self._masks(path)]
        targets = {self._target(path): list[Record]() for path in paths}
        failures: Failures = {}
        for each in track(asked, "Reading masks"):
            path = each if isinstance(each, Path) else each[0].path / each[1].mask_file
            results = self._target(each if isinstance(each, Path) else each[0].path)
            with noting_failure(str(path), failures):
                targets[results].append(self._record(results, each))
        if failures:
            refuse_if_all_failed(failures, len(asked))
        self.adjust(list({id(r): r for records in targets.values() for r in records}.values()))
        for results, records in targets.items():
            with results.exclusive():
                results.save_changed()
            failures |= conclude(results, [record.name for record in records], report=self.report)
        if failures:
            refuse_if_all_failed(failures, len(asked))
        return failures

    def _target(self, path: Path) -> ResultsFolder:
        """Return the results folder that lists the masks at a path."""
        folder = self.output or (path if path.is_dir() else path.parent)
        if folder.resolve() not in self._folders:
            self._folders[folder.resolve()] = open_for_writing(folder)
        return self._folders[folder.resolve()]

    def _masks(self, path: Path) -> list[Asked]:
        if not path.exists():
            raise ImageError(f"{path}: no such file or folder. Check the path.")
        home = self._target(path).other(path if path.is_dir() else path.parent)
        owners = {
            name: record
            for record in home.records.values()
            for name in ([record.mask] if record.mask else editable_files(home.files(record)))
            if record.prediction or record.mask
        }
        if not path.is_dir():
            return [(home, owners[path.name]) if path.name in owners else path]
        written = {name for record in home.records.values() for name in record.files}
        others = [
            path / name
            for name in sorted(set(os.listdir(path)) - owners.keys() - written)
            if formats.VOLUME_SUFFIX.search(name) and not name.startswith(".")
            if not {"copy", "map"} & set(read_note(path / name))
        ]
        cases: list[Asked] = [(home, record) for record in home.records.values()]
        if any(record.prediction for record in home.records.values()) or home.failures():
            for other in others:
                logger.warning(
                    "%s is not the mask of any case, and was skipped. Save a correction as "
                    "<case>.nii.gz; to measure another mask, name its file.",
                    other,
                )
            return cases
        stems = {
            LABEL_ENDING.sub("", stem)
            for f in others
            if LABEL_ENDING.search(stem := formats.stem(f))
        }
        masks = [file for file in others if formats.stem(file) not in stems]  # `x` beside `x_gt`
        if not cases and not masks:
            raise ImageError(f"{path} holds no mask. Give a folder of masks, or a mask's file.")
        return [*cases, *masks]

    def _record(self, results: ResultsFolder, asked: Asked) -> Record:
        """Return a mask's record in the folder that is to list it, made or changed as needed."""
        if isinstance(asked, Path):
            return self._of_other_mask(results, asked)
        home, record = asked
        if not record.prediction:
            is_there = record.mask and (path := home.path / record.mask).is_file()
            return self._of_other_mask(results, path) if is_there else record
        if self.values and self.values != {name: [v] for name, v in record.classes.items()}:
            raise SettingsError(f"The mask has the classes {record.classes}. Leave --classes out.")
        record.regions = self.regions or record.regions
        if home is results:
            return record
        path = home.path / record.mask_file
        listed = self._listed(results, path, replace(record.grid, classes=record.classes))
        listed.attributes, listed.app, listed.regions = (
            record.attributes,
            record.app,
            record.regions,
        )
        listed.details = listed.details or dict(record.details)
        return listed

    def _of_other_mask(self, results: ResultsFolder, path: Path) -> Record:
        place = relative_path(path, results.path)
        earlier = [record for record in results.records.values() if record.mask == place]
        values = self.values or (earlier[-1].label_values if earlier else {})
        mask = read_other_mask(path, values)
        record, analysis = self._listed(results, path, mask), self.analysis_for(mask)
        record.label_values, record.classes, record.app = values, mask.classes, analysis.APP
        record.regions = self.regions if self.values or not earlier else earlier[-1].regions
        analysis.describe(record, mask, Row("", record.name, path, record.name))
        return record

    def _listed(self, results: ResultsFolder, path: Path, mask: Volume) -> Record:
        """Return the record of the mask at a path. A mask on another grid is another case."""
        place, stem = relative_path(path, results.path), formats.stem(path).removesuffix(".seg")
        for record in results.records.values():
            is_meant = record.mask == place or (record.mask == "" and record.name == stem)
            if is_meant and record.lies_on(mask):
                record.mask = place
                return record
        for record in results.records.values():
            if record.mask == place:
                record.mask = ""
        is_beside = path.parent.resolve() == results.path.resolve()
        name = results.free_name(stem if is_beside else telling_name(stem, path), path)
        record = Record.of(name, mask, mask=place)
        record.attributes = record.listed_attributes = {"subject": name}
        results.add(record)
        return record
