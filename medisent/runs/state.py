"""`state/run.json`: what resuming needs beside the checkpoint, with no id and no absolute path."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medisent.catalogue.bundles import Bundle, Layer
from medisent.catalogue.configs import layer_of, train_config
from medisent.catalogue.settings import Settings, check_settings, relative_paths, shareable
from medisent.data.manifests.manifest import Row
from medisent.io.atomic import write_json
from medisent.runs import folder as runs
from medisent.runs import migrations
from medisent.runs.subjects import salted

#: The facts of `provenance.json` that a later sitting cannot work out again.
CARRIED = ("recipe", "started_from", "cohorts", "planned", "reasons")


def write_state(folder: Path, settings: Settings, digest: str, facts: Mapping[str, Any]) -> None:
    """Write a run's `state/run.json`. `digest` is the hash of the run's training data."""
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


def edits_of_config(folder: Path, bundle: Bundle, stored: Layer) -> Layer:
    """Return the values of a run's `train.json` that a person has changed since it was written."""
    if not (folder / runs.TRAIN).exists():
        return {}
    settings = check_settings(bundle, stored)
    written = layer_of(bundle, train_config(settings, is_planned=True))
    return {
        name: {
            key: value
            for key, value in section.items()
            if value != written[name].get(key) and key not in settings.model.AT_INFERENCE
        }
        for name, section in layer_of(bundle, runs.read_config(folder, "train")).items()
    }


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
