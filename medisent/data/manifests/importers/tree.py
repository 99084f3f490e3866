"""A download's files, found by name wherever unpacking has put them."""

from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

from medisent.errors import ManifestError
from medisent.io import formats


class Tree:
    """The files in and below `root`. `volumes` lists the images by lower-case name, unsuffixed."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise ManifestError(
                f"{root}: no such folder. Give the folder of the unpacked data set."
            )
        self.root, self.files = root, formats.list_files(root)
        self.volumes: dict[str, list[Path]] = defaultdict(list)
        for file in self.files:
            if formats.VOLUME_SUFFIX.search(file.name):
                self.volumes[formats.stem(file).lower()].append(file)

    def volume(self, name: str, *, below: Path | None = None) -> Path | None:
        """Return the one image or label of this name, if there is any."""
        found = [
            p for p in self.volumes.get(name.lower(), ()) if p.is_relative_to(below or self.root)
        ]
        if len(found) > 1:
            raise ManifestError(
                f"{found[0]} and {found[1]} have the same name. Remove one, or give a folder that "
                "holds a single copy of the data set."
            )
        return found[0] if found else None

    def required(self, name: str, *, below: Path) -> Path:
        """Return the one image or label of this name."""
        if not (found := self.volume(name, below=below)):
            raise ManifestError(f"{below / name}.nii.gz is missing. Unpack the download again.")
        return found

    def named(self, pattern: str) -> list[Path]:
        """Return the files that match a glob in any letter case, but for Office's lock files."""
        return [f for f in self.files if fnmatch(f.name.lower(), pattern) and f.name[:2] != "~$"]

    def folders_above(self, path: Path) -> list[str]:
        """Return the lower-case names of the folders from `path` up to the root's own."""
        return [
            part.lower() for part in (self.root.resolve().name, *path.relative_to(self.root).parts)
        ][::-1]
