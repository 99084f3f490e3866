"""Merging and checking a run's settings: the bundle's, then a recipe's, then the user's."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from medisent.catalogue import shorthands
from medisent.catalogue.bundles import PARTS, PREPROCESSING, SECTIONS, TRAINED, Bundle, Layer
from medisent.components import TARGET, Entry, build, flattened, is_description, require_trust
from medisent.data.settings import DataSettings
from medisent.engine.method import Method
from medisent.engine.model_settings import ModelSettings
from medisent.engine.settings import TrainingSettings
from medisent.errors import SettingsError, suggest
from medisent.io.names import name_key, relative_path
from medisent.settings import check_section

BUDGET = ("minutes", "steps")
#: The settings that hold a path.
PATHS = (("data", "cache_dir"), ("training", "start_from"), ("model", "translator"))
#: The settings that name a class, and take its arguments as further keys.
COMPONENTS = "network", "loss", "optimizer", "schedule"


class Settings(NamedTuple):
    """A bundle with checked values for all of its settings.

    Attributes:
        parts: The entries of `train.json` that a user may change, by their ids.
    """

    bundle: Bundle
    model: ModelSettings
    data: DataSettings
    training: TrainingSettings
    parts: Entry

    def values(self) -> Layer:
        """Return the sections and the parts as plain values."""
        sections = {name: getattr(self, name).model_dump(mode="json") for name in SECTIONS}
        return sections | {PARTS: self.parts}

    def network_def(self) -> Entry:
        """Return the network's entry, with plain values."""
        return self.model.with_values(self.model.network_def(self.data))

    def has_term(self, term: str) -> bool:
        """Return whether the options that a loss needs are on, or are still to be planned."""
        name, _, choices = self.bundle.needs.get(term, "").partition(": ")
        if not name or self.model.is_open(name):
            return True
        value = getattr(self.model, name)
        return value in choices.split() if choices else bool(value)

    def own_parts(self) -> Entry:
        """Return the parts that differ from the bundle's."""
        usual = self.bundle.values[PARTS]
        return {id_: entry for id_, entry in self.parts.items() if entry != usual.get(id_)}

    def require_trust(self, *, trust: bool, home: Path | None = None) -> None:
        """Refuse an entry that could run a stranger's code."""
        network = {"model.network": getattr(self.model, "network", None)}
        require_trust(network | self.own_parts(), trust=trust, home=home)

    def build(self) -> Method:
        """Return the method, with first weights that depend on the seed alone."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.training.seed)
            network = build(self.network_def(), "network_def")
            method = method_class(self.bundle)(self.model, self.data, network)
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
            if parent in COMPONENTS and isinstance(node.get(parent), str):
                node[parent] = {TARGET: node[parent]}
            if not isinstance(node := node.setdefault(parent, {}), dict):
                raise SettingsError(f"{dotted!r} clashes with another override. Give one of them.")
        node[key] = dict(value) if isinstance(value, Mapping) else value
    return layer


def merge(*layers: Mapping[str, Any]) -> Layer:
    """Merge layers of settings. Later layers win, and a later budget replaces an earlier one.

    Loss weights merge by term, and arguments with no class are for the earlier class.
    """
    merged: Layer = {name: {} for name in SECTIONS}
    for layer in layers:
        for name, section in layer.items():
            if not isinstance(section, Mapping):
                raise SettingsError(f"{name} is a section. Set its keys, such as {name}.KEY=VALUE.")
            earlier = merged.get(name, {})
            if name == "training" and any(section.get(key) for key in BUDGET):
                earlier = earlier | dict.fromkeys(BUDGET)
            merged[name] = earlier | dict(section)
            if isinstance(section.get("weights"), Mapping):
                merged[name]["weights"] = {**earlier.get("weights", {}), **section["weights"]}
            for key in COMPONENTS * (name != PARTS):
                if isinstance(section.get(key), Mapping) and not is_description(section[key]):
                    before = earlier.get(key) or {}
                    before = {TARGET: before} if isinstance(before, str) else before
                    merged[name][key] = {**before, **section[key]}
    return merged


def check_settings(bundle: Bundle, *layers: Mapping[str, Any]) -> Settings:
    """Merge layers of settings over the bundle's defaults, and refuse unknown or invalid values."""
    values, kind = merge({PARTS: {}}), method_class(bundle).Settings
    for layer in (bundle.values, *layers):
        values = shorthands.expanded(merge(values, layer))
    parts = shorthands.normalised(values[PARTS])
    _refuse_foreign_parts(bundle, values["model"].get("network"), parts)
    model = check_section(kind, "model", values["model"])
    data = check_section(DataSettings, "data", values["data"], shorthands.NAMES["data"])
    if model.is_open("spatial_dims") and (dims := _implied_dims(model, data)):
        model = check_section(type(model), "model", values["model"] | {"spatial_dims": dims})
    training = check_section(
        TrainingSettings, "training", values["training"], shorthands.NAMES["training"]
    )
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
        raise SettingsError(
            "data.loose_channels must be on for dafnet, and off for every other bundle. Leave "
            "it unset."
        )
    for name in ("spacing_mm", "patch_size"):
        if (sizes := getattr(data, name)) is not None and len(sizes) not in (1, model.spatial_dims):
            raise SettingsError(
                f"data.{name} has {len(sizes)} numbers, but model.spatial_dims is "
                f"{model.spatial_dims}. Give one for each axis, or one for all."
            )
    return Settings(bundle, model, data, training, parts)


def _refuse_foreign_parts(bundle: Bundle, network: Any, parts: Entry) -> None:
    """Refuse a network, a loss or a preprocessing step that the bundle's method cannot take."""
    kind, able = method_class(bundle).Settings, "unet, sdnet, dgnet or vmfnet"
    if network and not kind.CUSTOMISABLE:
        refused = "model.network (network_def)"
    elif "loss" in parts and kind.OUTPUT != "mask":
        refused, able = "training.loss", "a bundle that makes masks"
    elif flattened(parts[PREPROCESSING])[2:] and not kind.PREPROCESSES:
        refused, able = "non-random transform", f"dafnet, {able}"
    else:
        return
    raise SettingsError(
        f"{bundle.name} takes no {refused} of your own. Leave it out, or train {able}."
    )


def _implied_dims(model: ModelSettings, data: DataSettings) -> int | None:
    """Return the number of spatial axes that a per-axis spacing or patch size implies."""
    sizes = data.patch_size, data.spacing_mm, getattr(model, "window", None)
    counts = [len(size) for size in sizes if size and len(size) in (2, 3)]
    if dims := (getattr(model, "network", None) or {}).get("spatial_dims"):
        return dims
    return 2 if getattr(model, "fast", False) else next(iter(counts), None)


def differences(a: Layer, b: Layer) -> list[str]:
    """Return the dotted names of the settings of `a` that have a different value in `b`."""
    return [
        f"{name}.{key}".removeprefix(f"{PARTS}.")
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
