"""The run folder, which is itself a bundle. `docs/reference/run-folder.md` lists its files."""

import json
import platform
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from medisent.catalogue.bundles import AUGMENTATION, PARTS, PREPROCESSING, bundle_names, find_bundle
from medisent.catalogue.configs import FORMAT_VERSION, all_configs, config_files, layer_of
from medisent.catalogue.settings import Settings, check_settings, merge
from medisent.components import without_sizes
from medisent.data.planning.plan import Plan
from medisent.data.planning.profile import Profile
from medisent.engine.record import Record
from medisent.engine.weights import save_tensors
from medisent.errors import RunError
from medisent.io.atomic import write_json, write_text
from medisent.io.tables import write_csv
from medisent.reports.page import fill
from medisent.runs import migrations

CONFIGS = "train", "inference", "evaluate"
TRAIN = "configs/train.json"
WEIGHTS = "models/model.pt"
STYLES, CALIBRATION = FITTED = "models/styles.json", "models/calibration.json"
#: In place of all these, a run with folds has a list of their runs.
ENSEMBLE = "ensemble.json"
CHECKPOINT = "state/checkpoint.pt"
#: The settings and data that the checkpoint belongs to.
STATE = "state/run.json"
PACKAGES = ("medisent", "torch", "monai", "numpy", "torchio")

Fitted = TypeVar("Fitted")


def read_run_file(path: Path) -> dict[str, Any]:
    """Read one of a run's JSON files, and refuse one from a later format."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise RunError(
            f"{path}: missing or damaged. Copy the run's folder again from its source, or train "
            "the run again."
        ) from error
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise RunError(f"{path}: written by a later version of medisent. Upgrade medisent.")
    return content


def write_fitted(path: Path, content: Mapping[str, Any], weights_digest: str) -> None:
    """Write one of `FITTED`, which hold only for the weights that they were fitted to."""
    write_json(path, {**content, "weights_sha256": weights_digest})


def read_fitted(path: Path, kind: Callable[..., Fitted], weights_digest: str) -> Fitted | None:
    """Return one of `FITTED`, if the run has it for these weights."""
    if not path.exists():
        return None
    content = read_run_file(path)
    try:
        return kind(**content) if content.pop("weights_sha256") == weights_digest else None
    except (KeyError, TypeError, ValueError) as error:
        raise RunError(
            f"{path}: damaged. Copy the run's folder again from its source, or train the run again."
        ) from error


def read_provenance(folder: Path) -> dict[str, Any]:
    """Return a run's `provenance.json`, or an empty dict if the file is missing."""
    return read_run_file(path) if (path := folder / "provenance.json").exists() else {}


def read_profile(folder: Path) -> Profile | None:
    """Return the profile of a run's training data, if the run has one."""
    content = read_provenance(folder).get("profile")
    try:
        return None if content is None else Profile.model_validate(content)
    except ValueError as error:
        raise RunError(
            f"{folder / 'provenance.json'}: damaged. Copy the run's folder again from its "
            "source, or train the run again."
        ) from error


def unfinished(provenance: Mapping[str, Any]) -> str:
    """Return why a run is unfinished, or an empty text if it is finished."""
    if not provenance.get("finished", True):
        return f"its training stopped at step {provenance['steps']}, before the end of its budget"
    if (federation := provenance.get("federation")) and not federation["joined"]:
        return "its federation stopped before it had the common weights"
    return ""


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """Return one of a run's `CONFIGS`, in today's format."""
    config = _stored_config(folder, name)
    return config if migrations.is_current(config) else migrations.config_of(name, config)


def _stored_config(folder: Path, name: str) -> dict[str, Any]:
    if (folder / ENSEMBLE).exists():
        raise RunError(
            f"{folder} is an ensemble of folds, but this needs one network. Give one fold, such "
            f"as {folder / read_run_file(folder / ENSEMBLE)['members'][0]}."
        )
    if not (path := folder / f"configs/{name}.json").is_file():
        bundled = " That bundle has no weights until it is trained."
        raise RunError(
            f"{folder} is not a run: it has no configs/{name}.json."
            f"{bundled * (str(folder) in bundle_names())} Give the folder that training wrote, "
            "also as --bundle_root under monai.bundle run."
        )
    read_provenance(folder)  # refuses a later format
    if not {"bundle", "model", "data"} <= set(config := read_run_file(path)):
        raise RunError(f"{path} is not from medisent. Give a folder that its training wrote.")
    return config


def read_configs(folder: Path) -> dict[str, dict[str, Any]]:
    """Return all of a run's JSON configs in today's format. One that it lacks is made anew."""
    configs, stored = all_configs(trained_settings(folder)), folder / "configs/metadata.json"
    there = [name for name in CONFIGS if (folder / f"configs/{name}.json").exists()]
    configs |= {name: read_config(folder, name) for name in there}
    if not migrations.is_current(_stored_config(folder, "inference")):
        configs["train"]["network_def"] = configs["inference"]["network_def"]
    return configs | ({"metadata": read_run_file(stored)} if stored.exists() else {})


def trained_settings(folder: Path) -> Settings:
    """Return a run's checked settings, from `train.json` overlaid with `inference.json`."""
    inference = _stored_config(folder, "inference")
    bundle, names = find_bundle(inference["bundle"]), ["train"] * (folder / TRAIN).exists()
    layers = [layer_of(bundle, read_config(folder, name)) for name in names]
    if migrations.is_current(inference):
        layers.append(layer_of(bundle, inference))
    else:  # which has all settings but those of `training`
        values = migrations.settings_of(bundle.name, inference).values()
        parts = {id_: values[PARTS][id_] for id_ in (PREPROCESSING, AUGMENTATION)}
        layers.append({"model": values["model"], "data": values["data"], PARTS: parts})
    values = merge(*layers)
    if network := values["model"].get("network"):
        values["model"]["network"] = without_sizes(network)
    return check_settings(bundle, values)


def write_configs(settings: Settings, folder: Path, *, keeps_edits: bool = False) -> None:
    """Write a run's `configs/`. With `keeps_edits`, a user's edits of inference are kept."""
    configs = all_configs(settings)
    for name in ("inference", "evaluate") * keeps_edits:
        if (folder / f"configs/{name}.json").exists():
            renewed = {id_: configs[name][id_] for id_ in ("model", "data", "network_def")}
            configs[name] = read_config(folder, name) | renewed
    for name, text in config_files(configs).items():
        write_text(folder / name, text)


def describe(settings: Settings, plan: Plan, record: Record, **facts: Any) -> dict[str, Any]:
    """Return the content of `provenance.json`."""
    labelled = [row for row in plan.training if row.label]
    parts = {"training": plan.training, "labelled": labelled, "validation": plan.validation}
    # A run from one modality to another is meant for its target, also if it never reads one.
    met = [*plan.training, *(row for row in plan.unread if row.modality == settings.data.target)]
    return {
        "format_version": FORMAT_VERSION,
        "bundle": settings.bundle.name,
        **facts,
        "seed": settings.training.seed,
        "versions": {"python": platform.python_version()} | {n: version(n) for n in PACKAGES},
        "data_sha256": plan.digest,
        "subjects": {name: len({row.person for row in rows}) for name, rows in parts.items()},
        "domains": sorted({row.domain for row in plan.training} - {""}),
        "profile": Profile.of(met, plan.facts, settings.data).model_dump(mode="json"),
        "finished": record.progress >= 1,
        "steps": record.step,
        "minutes": round(record.seconds / 60, 2),
        "data_share_of_step": round(record.data_seconds / (record.step_seconds or 1), 4),
        "kept_step": record.kept_step,
        "validation": record.kept_scores,
    }


def publish(folder: Path, settings: Settings, record: Record, provenance: dict[str, Any]) -> None:
    """Update the run's weights, history, provenance and model card from the checkpoint."""
    if record.kept:
        save_tensors(folder / WEIGHTS, record.kept)
    columns = list(dict.fromkeys(name for row in record.history for name in row))
    rows = ([row.get(name, "") for name in columns] for row in record.history)
    write_csv(folder / "history.csv", columns, rows)
    write_text(folder / "docs/README.md", fill("model_card.md", settings=settings, run=provenance))
    write_json(folder / "provenance.json", provenance)
