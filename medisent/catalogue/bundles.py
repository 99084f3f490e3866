"""The bundles and recipes that ship with medisent. Importing this does not load torch."""

import copy
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from medisent.errors import ManifestError, SettingsError, suggest
from medisent.io.tables import decode, read_small_file
from medisent.resources import BUNDLES, CONFIGS

SECTIONS = ("model", "data", "training")
#: Beside the sections in a `Layer`: the entries of `train.json` that a run stores, by their ids.
PARTS = "parts"
PREPROCESSING, AUGMENTATION = "train::preprocessing", "train::augmentation"
PART_IDS = (
    "method", "loss", "optimizer", "lr_scheduler", PREPROCESSING, AUGMENTATION,
    "validate::key_metric",
)  # fmt: skip
#: The bundles that ship with weights, and their own metadata. Each has a recipe of its name.
TRAINED: dict[str, dict[str, Any]] = {
    "cardiac_cine": {
        "description": "Trained: the ventricles and the myocardium in short-axis cine MR",
        "copyright": "The medisent developers. The weights are under CC BY-NC-SA 4.0: see LICENSE",
        "data_source": "ACDC, the Automated Cardiac Diagnosis Challenge",
        "references": [
            "Bernard et al., Deep learning techniques for automatic MRI cardiac multi-structures "
            "segmentation and diagnosis: is the problem solved? IEEE Transactions on Medical "
            "Imaging 37(11), 2018"
        ],
    }
}
DEFAULT_MODEL = BUNDLES / "cardiac_cine"
#: Values for some of the settings, by section.
Layer = dict[str, dict[str, Any]]


class Bundle(NamedTuple):
    """An entry of `configs/methods`, the only registry of bundles.

    Attributes:
        method: `module:Class`.
        values: Its defaults.
        wiring: The file of `configs/wiring` with what its configs have of their own, if any.
        options: The ids of its `inference.json`, beside the wiring's, that its writer takes.
        needs: For a loss term of an option, the setting that turns it on, as `name` or as
            `name: choice choice`.
    """

    name: str
    method: str
    description: str
    references: list[str]
    values: Layer
    wiring: str
    options: list[str]
    needs: dict[str, str]

    @property
    def folder(self) -> Path:
        """The rendered bundle."""
        return BUNDLES / self.name


class _TextLoader(yaml.BaseLoader):
    """Leaves values as text, since YAML would read the subject `010` as 8 and `NO` as false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{twice[0]!r} is given twice")
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, source: object) -> Any:
    """Parse YAML into dicts, lists and text. The settings give the text its type."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise SettingsError(f"{source}: not valid YAML ({cause}). Correct it.") from error


def read_yaml(path: Path) -> Any:
    """Read a user's YAML file, in whichever encoding."""
    try:
        return parse_yaml(decode(read_small_file(path), path), path)
    except ManifestError as error:
        raise SettingsError(str(error)) from error


def named_or_file(given: str | Path, kind: str, folder: Path) -> Path:
    """Return the YAML file of this name in a shipped folder, or else the user's own file."""
    names = [path.stem for path in folder.glob("*.yaml")]
    path = folder / f"{given}.yaml" if given in names else Path(given).expanduser()
    if not path.is_file():
        raise SettingsError(f"There is no {kind} or file {str(given)!r}. {suggest(given, names)}")
    return path


@cache
def _wiring(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONFIGS / "wiring" / f"{name}.yaml").read_text("utf-8"))


def wiring(name: str) -> dict[str, Any]:
    """Return the content of a file of `configs/wiring`. With no name, it is empty."""
    return copy.deepcopy(_wiring(name)) if name else {}


def bundle_names() -> list[str]:
    """Return the names of the bundles that are methods to train."""
    return sorted(path.stem for path in (CONFIGS / "methods").glob("*.yaml"))


def find_bundle(name: str) -> Bundle:
    """Return a bundle by its name."""
    if name not in (names := bundle_names()):
        raise SettingsError(f"There is no bundle {name!r}. {suggest(name, [*names, *TRAINED])}")
    path = CONFIGS / "methods" / f"{name}.yaml"
    entry = parse_yaml(path.read_text("utf-8"), path)
    method = {"_target_": entry["method"].replace(":", "."), "network": "@network"}
    parts = {"method": method | {"model": "$@plan.model", "data": "$@plan.data"}}
    parts |= wiring("parts") | wiring(own := entry.get("wiring", "")).get(PARTS, {})
    values = {name: entry.get(name, {}) for name in SECTIONS} | {
        PARTS: parts | entry.get(PARTS, {})
    }
    about = entry["method"], entry["description"], entry["references"]
    return Bundle(name, *about, values, own, entry.get("options", []), entry.get("needs", {}))


def find_run(run: str | os.PathLike[str]) -> Path:
    """Return a run's folder, given its path or the name of a trained bundle. A path wins."""
    path = Path(run).expanduser()
    return BUNDLES / path if str(path) in TRAINED and not (path / "configs").is_dir() else path


def recipe_names() -> list[str]:
    """Return the names of all recipes."""
    return sorted(path.stem for path in (CONFIGS / "recipes").glob("*.yaml"))


def read_recipe(recipe: str | Path) -> Layer:
    """Return the values of a recipe, given by its name or as a YAML file."""
    path = named_or_file(recipe, "recipe", CONFIGS / "recipes")
    if not isinstance(content := read_yaml(path), dict):
        raise SettingsError(f"{path}: a recipe needs one of the sections {', '.join(SECTIONS)}.")
    for name, section in content.items():
        if name not in SECTIONS:
            raise SettingsError(f"{path}: unknown section {name!r}. {suggest(name, SECTIONS)}")
        if section and not isinstance(section, dict):
            raise SettingsError(f"{path}: {name} must hold indented lines of `key: value`.")
    return {name: section or {} for name, section in content.items()}
