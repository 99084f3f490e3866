"""Merging and checking the three sections: bundle, then recipe, then command line."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from pydantic import ValidationError

from medisent.bundle.catalogue import SECTIONS, TRAINED, Bundle, Layer
from medisent.components import is_description, require_trust
from medisent.data.settings import DataSettings
from medisent.engine.method import Method
from medisent.engine.model_settings import ModelSettings
from medisent.engine.settings import TrainingSettings
from medisent.errors import SettingsError, suggest
from medisent.io.names import name_key, relative_path
from medisent.settings import Section

AnySection = TypeVar("AnySection", bound=Section)

BUDGET = ("minutes", "steps")
#: The settings that hold a path.
PATHS = (("data", "cache_dir"), ("training", "start_from"), ("model", "translator"))
#: The settings that name a class.
COMPONENTS = (("model", "network"), ("training", "loss"), ("data", "transforms"))
#: The usual ids of the same, in a bundle's configs.
CONFIG_IDS = {"network": "network_def", "loss": "loss", "transforms": "train::preprocessing"}


class Settings(NamedTuple):
    """A bundle with checked values for all of its settings."""

    bundle: Bundle
    model: ModelSettings
    data: DataSettings
    training: TrainingSettings

    def values(self) -> Layer:
        """Return the sections as they stand in a config."""
        return {name: getattr(self, name).model_dump(mode="json") for name in SECTIONS}

    def require_trust(self, *, trust: bool, home: Path | None = None) -> None:
        """Refuse a network, loss or transform that could run a stranger's code."""
        values = self.values()
        named = {f"{section}.{key}": values[section].get(key) for section, key in COMPONENTS}
        require_trust(named, trust=trust, home=home)

    def build(self) -> Method:
        """Return the method, with first weights that depend on the seed alone."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.training.seed)
            method = method_class(self.bundle)(self.model, self.data)
            if self.training.loss:
                method.use_loss(self.training.loss)
        method.weights = self.training.weights
        return method


def method_class(bundle: Bundle) -> type[Method]:
    """Import the class that a bundle's entry names."""
    return pkgutil.resolve_name(bundle.method)


def nest(overrides: Mapping[str, Any]) -> Layer:
    """Turn dotted names into sections.

    Example:
        >>> nest({"training.weights.kl": 0.1})
        {'training': {'weights': {'kl': 0.1}}}
    """
    layer: dict[str, Any] = {}
    for dotted, value in overrides.items():
        *parents, key = dotted.replace("::", ".").replace("#", ".").split(".")
        if (parents or [key])[0] not in SECTIONS or not (parents or isinstance(value, Mapping)):
            raise SettingsError(
                f"{dotted!r} is no setting. Start it with {', '.join(SECTIONS)}, as in "
                "training.minutes."
            )
        node = layer
        for parent in parents:
            if not isinstance(node := node.setdefault(parent, {}), dict):
                raise SettingsError(f"{dotted!r} clashes with another override. Give one of them.")
        node[key] = dict(value) if isinstance(value, Mapping) else value
    return layer


def merge(*layers: Mapping[str, Any]) -> Layer:
    """Later layers win, and a later budget replaces an earlier one.

    Loss weights merge by term, and arguments with no class are for the earlier network or loss.
    """
    merged: Layer = {name: {} for name in SECTIONS}
    for layer in layers:
        for name, section in layer.items():
            if not isinstance(section, Mapping):
                raise SettingsError(f"{name} is a section. Set its keys, such as {name}.KEY=VALUE.")
            earlier = merged[name]
            if name == "training" and any(section.get(key) for key in BUDGET):
                earlier = earlier | dict.fromkeys(BUDGET)
            merged[name] = earlier | dict(section)
            if isinstance(section.get("weights"), Mapping):
                merged[name]["weights"] = {**earlier.get("weights", {}), **section["weights"]}
            for key in ("network", "loss"):
                if isinstance(section.get(key), Mapping) and not is_description(section[key]):
                    merged[name][key] = {**(earlier.get(key) or {}), **section[key]}
    return merged


def check_settings(bundle: Bundle, *layers: Mapping[str, Any]) -> Settings:
    """Lay the layers over the bundle's own values, and refuse anything unknown or out of range."""
    values, kind = merge(bundle.values, *layers), method_class(bundle).Settings
    for section, key in COMPONENTS:
        takes = kind.OUTPUT == "mask" if key == "loss" else kind.CUSTOMISABLE
        if values[section].get(key) and not takes:
            raise SettingsError(
                f"{bundle.name} takes no {section}.{key} of your own ({CONFIG_IDS[key]} in a "
                "config). Leave it out, or train unet, sdnet, dgnet or vmfnet."
            )
    model = check_section(kind, "model", values["model"])
    data = check_section(DataSettings, "data", values["data"])
    if model.is_open("spatial_dims") and (dims := _implied_dims(model, data)):
        model = check_section(type(model), "model", values["model"] | {"spatial_dims": dims})
    training = check_section(TrainingSettings, "training", values["training"])
    terms = bundle.values["training"]["weights"]
    for term in [*training.weights, *training.ramped]:
        if term not in terms:
            raise SettingsError(f"{bundle.name} has no loss term {term!r}. {suggest(term, terms)}")
    if training.compile and not model.COMPILES:
        raise SettingsError(f"{bundle.name} cannot be compiled. Leave training.compile off.")
    if data.stacked and not (kind.CUSTOMISABLE or model.FUSES):
        raise SettingsError(f"{bundle.name} stacks no modalities. Leave data.stacked unset.")
    if data.suv and model.OUTPUT != "mask":
        raise SettingsError(f"{bundle.name} keeps a PET's own units. Leave data.suv unset.")
    if data.loose_channels != model.FUSES:
        raise SettingsError("data.loose_channels is on for dafnet, and off for the rest. Leave it.")
    for name in ("spacing_mm", "patch_size"):
        if (sizes := getattr(data, name)) is not None and len(sizes) not in (1, model.spatial_dims):
            raise SettingsError(
                f"data.{name} has {len(sizes)} numbers, but model.spatial_dims is "
                f"{model.spatial_dims}. Give one for each axis, or one for all."
            )
    return Settings(bundle, model, data, training)


def _implied_dims(model: ModelSettings, data: DataSettings) -> int | None:
    """A size that is given for each axis says how many there are."""
    sizes = data.patch_size, data.spacing_mm, getattr(model, "window", None)
    counts = [len(size) for size in sizes if size and len(size) in (2, 3)]
    if dims := (getattr(model, "network", None) or {}).get("spatial_dims"):
        return dims
    return 2 if getattr(model, "fast", False) else next(iter(counts), None)


def as_stored(bundle: Bundle, values: Mapping[str, Any]) -> Layer:
    """Complete a run's settings. One that it lacks is off, whatever the bundle now makes of it."""
    kinds: dict[str, type[Section]] = {
        "model": method_class(bundle).Settings,
        "data": DataSettings,
    }
    off = {
        name: {key: kind.model_fields[key].default for key in (*bundle.values[name], *kind.PLANNED)}
        for name, kind in kinds.items()
    }
    if "cardiac" in off["model"]:  # before it was a setting, the name `lv` turned it on
        classes = values.get("data", {}).get("classes")
        off["model"]["cardiac"] = "lv" in classes if classes else None
    return merge(off, values)


def check_section(kind: type[AnySection], name: str, values: Mapping[str, Any]) -> AnySection:
    """Validate one section, and put the first fault into plain words."""
    for key in values:
        if key not in kind.model_fields:
            raise SettingsError(f"Unknown setting {name}.{key}. {suggest(key, kind.model_fields)}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise SettingsError(f"In the {name} section, {cause}.") from None
        key = str(fault["loc"][0])
        raise SettingsError(f"{name}.{key} cannot be {values[key]!r}: {cause}.") from None


def differences(a: Layer, b: Layer) -> list[str]:
    """Return the dotted names of the settings of `a` that `b` gives another value."""
    return [
        f"{name}.{key}"
        for name, section in a.items()
        for key, value in section.items()
        if value != b[name].get(key)
    ]


def relative_paths(values: Layer, folder: Path) -> dict[str, str]:
    """Return each setting that holds a path, by its dotted name, as seen from the folder."""
    return {
        f"{name}.{key}": relative_path(Path(path).expanduser(), folder)
        for name, key in PATHS
        if (path := values[name].get(key)) and path not in TRAINED
    }


def shareable(values: Layer) -> Layer:
    """Return the settings with no path, and with a count in place of any subjects' ids."""
    values = merge(values)
    for name, key in PATHS:
        if values[name].get(key) not in (None, *TRAINED):
            values[name][key] = None
    if isinstance(subjects := values["data"].get("labelled"), list):
        values["data"]["labelled"] = len(set(map(name_key, subjects)))
    return values
