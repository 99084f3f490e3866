"""`medisent upgrade`: rewriting an older run's configs, for MONAI's own programs."""

from pathlib import Path

from medisent.catalogue.configs import FORMAT_VERSION, config_files
from medisent.io.atomic import write_bytes, write_json, write_text
from medisent.runs import folder as runs
from medisent.runs import migrations

#: Where a run keeps the configs that an upgrade has replaced.
EARLIER = "versions/format_1"


def upgrade(folder: Path) -> list[Path]:
    """Upgrade a run, or each of its folds, and return the folders that were not up to date."""
    if (folder / runs.ENSEMBLE).exists():
        members = [folder / name for name in runs.read_run_file(folder / runs.ENSEMBLE)["members"]]
        return [run for each in members if (each / "configs").exists() for run in upgrade(each)]
    configs, files = runs.read_configs(folder), (folder / "configs").glob("*.json")
    old = [
        file
        for file in files
        if file.stem in runs.CONFIGS and not migrations.is_current(runs.read_run_file(file))
    ]
    if not old:
        return []
    for file in old:
        write_bytes(folder / EARLIER / "configs" / file.name, file.read_bytes())
    if provenance := runs.read_provenance(folder):  # so that an older release refuses the run
        write_json(folder / "provenance.json", provenance | {"format_version": FORMAT_VERSION})
    # The inference config goes last, since until then it is what has all of the run's settings.
    for name, text in sorted(config_files(configs).items(), key=lambda pair: "infer" in pair[0]):
        if folder / name in old or not (folder / name).exists():
            write_text(folder / name, text)
    return [folder]
