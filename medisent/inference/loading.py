"""Loading a run's folder as the `Model` subclass of its bundle."""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from medisent.catalogue import ids
from medisent.catalogue.bundles import Layer, find_run
from medisent.catalogue.configs import prediction_config
from medisent.catalogue.settings import Settings, check_settings, differences, merge, nest
from medisent.components import (
    build,
    flattened,
    is_compose,
    name_of,
    nested,
    require_trust,
    with_references,
)
from medisent.errors import RunError, SettingsError
from medisent.inference.model import Model, model_class
from medisent.inference.transforms import Steps
from medisent.io.volume import PathLike
from medisent.runs import folder as runs

#: The ids of `inference.json` that make up a model, each with the argument of `Model` that it is.
IDS = {
    "network_def": "network",
    "preprocessing": "preprocessing",
    "inferer": "inferer",
    "postprocessing": "postprocessing",
}


def settings_for_inference(folder: Path, config: Mapping[str, Any], changes: Layer) -> Settings:
    """Return a run's settings, and refuse a change that its weights or its config cannot follow."""
    trained = runs.trained_settings(folder)
    if config["bundle"] != (name := trained.bundle.name):
        raise RunError(
            f"{folder} holds {name} weights, which do not fit a {config['bundle']} config."
        )
    settings = check_settings(trained.bundle, trained.values(), changes)
    free = [f"model.{key}" for key in trained.model.AT_INFERENCE]
    changed = differences(settings.values(), trained.values())
    if fixed := [key for key in changed if key not in (*free, "model.allow_unfinished")]:
        raise RunError(
            f"The weights in {folder} do not fit these settings: they were trained with a "
            f"different {', '.join(fixed)}. Use the run's own configs; at inference only "
            f"{', '.join(free) or 'the device'} may change."
        )
    if changed:
        usual = prediction_config(settings, scores=False)
        unread = ids.reached_from(usual, IDS) - ids.reached_from(config, IDS)
        if lost := [key for key in changed if key.replace(".", "::") in unread]:
            raise SettingsError(
                f"{lost[0]} would have no effect, since the config's inferer or postprocessing no "
                "longer refers to it. Change that entry instead."
            )
    return settings


def assemble(folder: Path, config: Mapping[str, Any], changes: Layer, **parts: Any) -> Model:
    """Return the bundle's kind of model, from the run's weights and a config's built entries."""
    settings = settings_for_inference(folder, config, changes)
    return model_class(settings.bundle)(folder, settings, edits=_foreign(config), **parts)


def _foreign(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config's transforms and inferer that come from other libraries, by their ids."""
    steps = {id_: flattened(with_references(config[id_], config)) for id_ in [*IDS][1:]}
    foreign = {
        id_: [step for step in found if not name_of(step).startswith(("medisent.", "Identity"))]
        for id_, found in steps.items()
    }
    return {id_: found for id_, found in foreign.items() if found}


def load(
    run: PathLike | Sequence[PathLike],
    device: str = "auto",
    *,
    overrides: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Model:
    """Load a run's folder, building the entries of its inference.json as MONAI does.

    Args:
        run: The folder that training wrote, or `cardiac_cine`. A list of runs that segment, or a
            run with folds, gives their ensemble.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        overrides: Inference settings to change, such as `{"model.flips": False}`.
        trust: Whether the run may name any code. Otherwise only the networks, transforms and
            inferers of MONAI, TorchIO, `torch.nn` and medisent are built.
    """
    folders = list(map(find_run, [run] if isinstance(run, str | os.PathLike) else run))
    if len({folder.resolve() for folder in folders}) != max(len(folders), 1):
        raise RunError("Give at least one run, and each only once.")
    changes = nest(overrides or {})
    models = [_load_folder(folder, device, changes, trust=trust) for folder in folders]
    return _ensemble(models) if models[1:] else models[0]


def _load_folder(folder: Path, device: str, changes: Layer, *, trust: bool) -> Model:
    if not (folder / runs.ENSEMBLE).exists():
        return load_run(folder, device, changes, trust=trust)
    about = runs.read_run_file(folder / runs.ENSEMBLE)
    if not about["finished"]:
        raise RunError(f"{folder} is not finished. Repeat its training command with --resume.")
    changes = merge({"model": about["model"]}, changes)
    folds = [load_run(folder / name, device, changes, trust=trust) for name in about["members"]]
    return _ensemble(folds, folder.resolve().name, of_folds=True)


def _ensemble(members: Sequence[Model], name: str = "", *, of_folds: bool = False) -> Model:
    if (kind := members[0].ENSEMBLE) is None:
        raise RunError(f"Only runs that segment form an ensemble. Give {members[0].name} alone.")
    return pkgutil.resolve_name(kind)(members, name, of_folds=of_folds)


def load_run(folder: Path, device: str, changes: Layer, *, trust: bool) -> Model:
    """Load a run of one network, with changes to its settings."""
    config = runs.read_config(folder, "inference")
    entries = {id_: with_references(config[id_], config) for id_ in IDS}
    require_trust({f"The run's {id_}": e for id_, e in entries.items()}, trust=trust, home=folder)
    settings = settings_for_inference(folder, config, changes)
    ids.refuse_unread(settings.bundle, config, ["run", "initialize"])
    values = settings.values()
    config |= {name: {key: values[name][key] for key in config[name]} for name in ("model", "data")}
    parts = {name: _built(config, id_, folder) for id_, name in IDS.items()}
    return model_class(settings.bundle)(
        folder, settings, device=device, edits=_foreign(config), **parts
    )


def _built(config: Mapping[str, Any], id_: str, folder: Path) -> Any:
    """Build an id as MONAI does. Only an expression needs MONAI's own parser."""
    entry = with_references(config[id_], config)
    if any(isinstance(leaf, str) and leaf.startswith(("$", "@", "%")) for leaf in nested(entry)):
        from monai.bundle import ConfigParser

        return ConfigParser(dict(config) | {"bundle_root": str(folder)}).get_parsed_content(id_)
    if name_of(entry) == "Identity":
        return dict
    with torch.random.fork_rng([]):
        return Steps(build(flattened(entry), id_)) if is_compose(entry) else build(entry, id_)


def loaded(
    run: PathLike | Sequence[PathLike] | Model, device: str, *, trust: bool = False
) -> Model:
    """Return a loaded model as it is, or load a run's folder."""
    return run if isinstance(run, Model) else load(run, device, trust=trust)
