"""A results folder's records: finding a scan's case, naming a new one, and noting failures."""

import itertools
import json
import os
import threading
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from medisent.errors import OutputError
from medisent.io.atomic import locked, make_folder, write_text
from medisent.io.names import longer_names, name_key
from medisent.io.volume import Volume
from medisent.results import migration
from medisent.results.files import CaseFiles
from medisent.results.record import FORMAT_VERSION, RECORDS, Attempt, Record, digest

FAILED = f"{RECORDS}/failed"


class ResultsFolder:
    """The cases of a results folder. Opening a folder writes nothing, whichever release made it.

    Attributes:
        records: By their cases' names.
        migrated: The records that were converted from an earlier format, and are not yet saved.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.records = path, dict[str, Record]()
        self._names: set[str] = set()
        self._by_scan: dict[str, set[str]] = defaultdict(set)
        self._others: dict[Path, ResultsFolder] = {}
        self._thread_lock = threading.RLock()
        self.migrated = migration.convert(path, self._read_records(), set(self.records))
        for record in self.migrated:
            self.add(record)

    def _read_records(self, skipped: Container[str] = ()) -> dict[str, migration.CardiacRecord]:
        """Read the records on disk, and return the content of any that have an earlier format."""
        earlier = {}
        for file in sorted(os.listdir(folder) if (folder := self.path / RECORDS).is_dir() else ()):
            name = file.removesuffix(".json")
            if name == file or name.startswith(".") or name in skipped:
                continue
            with _reading(folder / file):
                content = json.loads((folder / file).read_bytes())
                if "format_version" not in content:
                    earlier[name] = migration.CardiacRecord.model_validate(content)
                elif content["format_version"] > FORMAT_VERSION:
                    raise OutputError(f"{folder / file} is from a later release. Upgrade medisent.")
                elif content["name"] != name:
                    raise OutputError(
                        f"{folder / file} is the record of the case {content['name']}. A case "
                        "keeps its name: rename its files back, or remove this copy."
                    )
                else:
                    self.add(Record.model_validate(content))
        return earlier

    def reload(self) -> None:
        """Read all records again, since other processes may have changed some."""
        self.records.clear()
        self._names.clear()
        self._by_scan.clear()
        self._read_records()

    def add(self, record: Record) -> None:
        """Add a record in memory, replacing any record of the same name. Nothing is saved."""
        self.records[record.name] = record
        self._names.add(name_key(record.name))
        if record.scan:
            self._by_scan[record.scan[0]].add(record.name)

    def save(self, record: Record) -> None:
        """Write a record."""
        write_text(self._file(record), record.model_dump_json())

    def save_changed(self) -> None:
        """Write the records that differ from their files."""
        for record in self.records.values():
            file = self._file(record)
            if not file.exists() or file.read_bytes() != record.model_dump_json().encode():
                self.save(record)

    def _file(self, record: Record) -> Path:
        return self.path / RECORDS / f"{record.name}.json"

    def files(self, record: Record) -> CaseFiles:
        """Return the object that writes and removes a case's files."""
        return CaseFiles(self.path, record)

    def other(self, path: Path) -> "ResultsFolder":
        """Return the folder at a path, opening each only once."""
        if (path := path.resolve()) == self.path.resolve():
            return self
        if path not in self._others:
            self._others[path] = ResultsFolder(path)
        return self._others[path]

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other threads and processes from naming cases and from writing the tables."""
        make_folder(self.path)
        with self._thread_lock, locked(self.path / RECORDS):
            self._read_records(skipped=self.records)
            yield

    def cases_of(self, first_channel: str, grid: Volume) -> list[Record]:
        """Return the cases of a scan, given the hash of its first channel's voxels and its grid."""
        records = (self.records[name] for name in sorted(self._by_scan.get(first_channel, ())))
        return [record for record in records if record.lies_on(grid)]

    def free_name(self, wanted: str, source: Path, subject: str = "") -> str:
        """Return the wanted name, or else one with the subject or the source's folders in front."""
        with_subject = [f"{subject}_{wanted}"] * (subject.isalnum() and subject not in wanted)
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        names = itertools.chain([wanted], with_subject, longer_names(wanted, source), numbered)
        return next(name for name in names if name_key(name) not in self._names)

    def failures(self) -> dict[Path, Attempt]:
        """Return the scans that have given no mask so far, by their records' files."""
        found = {}
        for file in sorted((self.path / FAILED).glob("[!.]*.json")):
            with _reading(file):
                found[file] = Attempt.model_validate_json(file.read_bytes())
        return found

    def note_outcomes(self, succeeded: Sequence[Attempt], failed: Sequence[Attempt]) -> None:
        """Keep a batch's failures, in place of the earlier failures of all of its scans."""
        for file, earlier in self.failures().items():
            if any(self._is_retry(scan, earlier) for scan in (*succeeded, *failed)):
                file.unlink(missing_ok=True)
        for scan in failed:
            file = self.path / FAILED / f"{scan.name}-{digest(scan.source)[:6]}.json"
            write_text(file, scan.model_dump_json())

    def _is_retry(self, scan: Attempt, earlier: Attempt) -> bool:
        """Return whether an attempt repeats a failed one, as a new export or a sub-folder may."""
        new, old = scan.source.path, earlier.source.path
        if scan.name == earlier.name:
            is_same_person = scan.subject and scan.subject == earlier.subject
            if is_same_person or os.path.dirname(new) == os.path.dirname(old):
                return True
        if earlier.shares_path:
            return scan.source == earlier.source and not scan.shares_path
        is_nested = new.startswith(old + os.sep) or old.startswith(new + os.sep)
        is_same_place = new == old or (is_nested and not (self.path / new).is_file())
        return is_same_place and scan.source.frame == earlier.source.frame


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except (ValueError, TypeError, KeyError):
        raise OutputError(
            f"{path} is damaged. Restore it from a backup, or move it out of the folder."
        ) from None
