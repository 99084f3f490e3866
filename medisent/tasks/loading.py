"""Loading a run as the kind of model that its bundle is."""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from medisent.bundle import runs
from medisent.bundle.catalogue import Layer, find_run
from medisent.bundle.edits import build_edited, edited_ids
from medisent.bundle.ids import refuse_unread
from medisent.bundle.settings import Settings, check_settings, differences, merge, nest
from medisent.errors import RunError
from medisent.io.volume import PathLike
from medisent.tasks.model import Model, model_class


def settings_for_inference(folder: Path, overrides: Layer, *, bundle: str = "") -> Settings:
    """Return a run's settings, and refuse a change that its weights were not trained for."""
    trained = runs.trained_settings(folder)
    if bundle not in ("", name := trained.bundle.name):
        raise RunError(f"{folder} holds {name} weights, which do not fit a {bundle} config.")
    settings = check_settings(trained.bundle, trained.values(), overrides)
    free = [f"model.{key}" for key in trained.model.AT_INFERENCE]
    changed = differences(settings.values(), trained.values())
    if fixed := [key for key in changed if key not in (*free, "model.allow_unfinished")]:
        raise RunError(
            f"The weights in {folder} do not fit these settings: they were trained with another "
            f"{', '.join(fixed)}. Use the run's own configs; at inference only "
            f"{', '.join(free) or 'the device'} may change."
        )
    return settings


def assemble(folder: Path, settings: Settings, **parts: Any) -> Model:
    """Return the bundle's kind of model, made of these parts and the run's weights."""
    return model_class(settings.bundle)(folder, settings, **parts)


def load(
    run: PathLike | Sequence[PathLike],
    device: str = "auto",
    *,
    overrides: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Model:
    """Load a run's folder, with any transforms and inferer that were edited in its inference.json.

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
    settings = settings_for_inference(folder, changes)
    settings.require_trust(trust=trust, home=folder)
    config = runs.read_run_file(folder / "configs/inference.json") | settings.values()
    before, after = model_class(settings.bundle).transforms(settings)
    parts = {
        "network": settings.build().network,
        "preprocessing": lambda item: reduce(lambda result, step: step(result), before, item),
        "inferer": settings.model.inferer(),
        "postprocessing": after,
    }
    edits = edited_ids(config)
    refuse_unread(settings.bundle, config, edits, edits)
    parts |= build_edited(config, folder, trust=trust)
    return assemble(folder, settings, device=device, edits=edits, **parts)


def loaded(
    run: PathLike | Sequence[PathLike] | Model, device: str, *, trust: bool = False
) -> Model:
    """Return a model that is given either as its folder or as itself."""
    return run if isinstance(run, Model) else load(run, device, trust=trust)
