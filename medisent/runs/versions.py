"""Training a bundle in its own folder, as MONAI Label does, while keeping earlier versions."""

import shutil
from pathlib import Path

from medisent.io.atomic import write_bytes
from medisent.runs import folder as runs

VERSIONS = "versions"
#: What makes up a bundle's model. The weights come last, since other programs watch them.
FILES = (
    "LICENSE", "docs/README.md", "provenance.json", "history.csv", "report.html", *runs.FITTED,
    "models/model.ts", runs.WEIGHTS,
)  # fmt: skip


def next_version(root: Path) -> Path:
    """Return the folder for the bundle's next run. Version 0 keeps the bundle's first content."""
    numbers = [int(path.name) for path in root.glob(f"{VERSIONS}/*") if path.name.isdigit()]
    return root / VERSIONS / str(max(numbers, default=0) + 1)


def make_current(run: Path) -> None:
    """Put a finished version's files in the place of its bundle's, which keeps its edited ids."""
    root = run.parents[1]
    if not (first := run.with_name("0")).exists():
        shutil.copytree(root, first, ignore=shutil.ignore_patterns(VERSIONS))
    shutil.rmtree(root / "state", ignore_errors=True)  # it belongs to the first weights
    runs.write_configs(runs.trained_settings(run), root, keeps_edits=True)
    for name in FILES:
        if (run / name).exists():
            write_bytes(root / name, (run / name).read_bytes())
        else:
            (root / name).unlink(missing_ok=True)
