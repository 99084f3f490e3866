"""`state/run.json`: what resuming needs beside the checkpoint, with no id and no absolute path."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medisent.catalogue.bundles import Layer
from medisent.catalogue.settings import Settings, relative_paths, shareable
from medisent.data.manifests.manifest import Row
from medisent.io.atomic import write_json
from medisent.runs import folder as runs
from medisent.runs import migrations
from medisent.runs.subjects import salted

#: The facts of `provenance.json` that a later sitting cannot work out again.
CARRIED = ("recipe", "started_from", "cohorts", "planned", "reasons")


def write_state(folder: Path, settings: Settings, digest: str, facts: Mapping[str, Any]) -> None:
    """Write the file. `digest` is that of the run's data."""
    named = settings.data.labelled if isinstance(settings.data.labelled, list) else ()
    state = {
        "format_version": runs.FORMAT_VERSION,
        "bundle": settings.bundle.name,
        **{key: facts[key] for key in CARRIED},
        "data_sha256": digest,
        "settings": shareable(settings.values()),
        "paths": relative_paths(settings.values(), folder),
        "labelled": sorted({salted(digest, subject) for subject in named}),
    }
    write_json(folder / runs.STATE, state)


def stored_settings(folder: Path, state: Mapping[str, Any], rows: Sequence[Row]) -> Layer:
    """Return the settings as they were given, finding the labelled subjects among the rows."""
    state = state if migrations.is_current(state) else migrations.state_of(state)
    values = copy.deepcopy(state["settings"])
    for dotted, path in state.get("paths", {}).items():
        section, key = dotted.split(".")
        values[section][key] = str((folder / path).resolve())
    if hashes := set(state.get("labelled", ())):
        named = {row.subject for row in rows if salted(state["data_sha256"], row.subject) in hashes}
        values["data"]["labelled"] = sorted(named) or values["data"]["labelled"]
    return values
