"""`medisent.train`: training one run, or the folds of a cross-validation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medisent.bundle.launch import train_run
from medisent.data.manifests.manifest import Manifests
from medisent.engine.ranks import world_size
from medisent.errors import SettingsError
from medisent.io.volume import PathLike


def train(
    bundle: PathLike,
    manifest: Manifests,
    output_dir: PathLike,
    recipe: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    folds: int | None = None,
    splits: PathLike | None = None,
    slurm: bool = False,
    dataset_dir: PathLike | None = None,
    device: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    trust: bool = False,
) -> Path:
    """Train a bundle, and return the run's folder.

    Args:
        bundle: One that `medisent bundles` lists, such as `sdnet`. A trained one, or a run's
            folder, is fine-tuned.
        manifest: A table's path, a `DataFrame`, or the folder of an nnU-Net or Decathlon data set;
            or a list of them.
        output_dir: The run's folder.
        recipe: A recipe's name, or a YAML file with `model`, `data` and `training` sections.
        overrides: Settings that beat the recipe's, such as `{"training.minutes": 20}`.
        folds: The number of folds to cross-validate over, each with the whole budget. The folder
            then has out-of-fold scores, and loads as their ensemble.
        splits: An nnU-Net `splits_final.json`, whose folds to follow.
        slurm: Whether each fold is a task of a Slurm job array.
        dataset_dir: Where the manifest's relative paths start, if not at the manifest.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        resume: Go on from the folder's last checkpoint, if it has one.
        overwrite: Start afresh in a folder that holds a run.
        trust: Whether the settings, or a run to fine-tune, may name any code.
    """
    given = str(bundle), manifest, Path(output_dir).expanduser(), recipe, overrides or {}
    options: dict[str, Any] = {"dataset_dir": dataset_dir, "device": device, "trust": trust}
    options |= {"resume": resume, "overwrite": overwrite}
    if folds is None and splits is None:
        if slurm:
            raise SettingsError("--slurm submits folds. Add --folds, or run this in a job script.")
        return train_run(*given, **options)
    if world_size() > 1:
        raise SettingsError("Folds start their own processes. Run this without torchrun.")
    from medisent.studies.crossvalidation import cross_validate  # a single run needs none of it

    return cross_validate(*given, folds=folds, splits=splits, slurm=slurm, **options)
