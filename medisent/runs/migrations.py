"""Reading the files of run format 1 as those of today's format. No other module knows format 1."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from medisent.catalogue import ids
from medisent.catalogue.bundles import SECTIONS, Layer, find_bundle
from medisent.catalogue.configs import FORMAT_VERSION, prediction_config, train_config
from medisent.catalogue.settings import Settings, check_settings, merge, method_class
from medisent.components import TARGET, flattened, mapped, name_of
from medisent.optimizers import Muon, is_wide

logger = logging.getLogger(__name__)

#: What a setting was before a run stored it.
ABSENT: Layer = {
    "model": {
        "local_contrast": 0, "mixstyle": 0, "pseudo_labels": 0, "real_styles": 0, "consistency": 0,
        "organs": [], "each_class": False, "fast": False,
        "protected": False, "read_tied": False, "tissues": False, "matched": "anatomy",
        "blended": False, "refills": 0, "start": "headers",
    },
    "data": {
        "class_values": {}, "stacked": False, "channel_windows": {}, "masked": False, "suv": False,
        "warp": 1, "elastic": 0, "gin": 0,
    },
    "training": {},
}  # fmt: skip
#: The options of training that are gone, with the values at which they were off.
REMOVED = {"ends": 0, "cutmix": 0, "fused_steps": 1, "rebuilding": 1}
OUR_TRANSFORMS = re.compile(r"medisent\.tasks\.(transforms|hosted)\.")
A_SETTING = re.compile(r'\$@(model|data)\.get\("(\w+)"\)')


def is_current(content: Mapping[str, Any]) -> bool:
    """Return whether a config, or `state/run.json`, is of today's format."""
    return content.get("format_version") == FORMAT_VERSION


def settings_of(name: str, sections: Mapping[str, Any]) -> Settings:
    """Return today's settings for the sections of a config or a state of format 1."""
    bundle = find_bundle(name)
    fields = method_class(bundle).Settings.model_fields
    absent = {key: value for key, value in ABSENT["model"].items() if key in fields}
    if "deformed" in fields:
        absent["deformed"] = {} if name == "counterfactual" else False
    if "cardiac" in fields and (classes := sections["data"].get("classes")):
        absent["cardiac"] = "lv" in classes
    values = merge(ABSENT | {"model": absent}, {n: sections[n] for n in SECTIONS if n in sections})
    for section in values.values():
        for key in REMOVED.keys() & section.keys():
            del section[key]
    if values["model"].get("precision") == "float32":  # the default, before there was `auto`
        values["model"]["precision"] = "auto"
    if values["training"].get("optimizer") == "adamw":
        del values["training"]["muon_rate"]
    if name in ("harmonisation", "registration"):  # they took these settings, and read none
        unread = ["noise", "gamma", "gain", "gin", "curve", "fourier", "dct"] * (name[0] == "h")
        values["data"] = {k: v for k, v in values["data"].items() if k not in unread}
        values["data"]["artefacts"] = {}
    return check_settings(bundle, values)


def config_of(file: str, old: Mapping[str, Any]) -> dict[str, Any]:
    """Return `train`, `inference` or `evaluate` in today's format, with its owner's edits."""
    settings = settings_of(old["bundle"], old)
    if file == "train":
        config = train_config(settings, is_planned=not settings.data.is_open("normalisation"))
    else:
        config = prediction_config(settings, scores=file == "evaluate")
        config |= _edited_entries(old, config)
    options = config.keys() & old.keys() - {"device", "format_version", "loss", "network"}
    return config | {id_: old[id_] for id_ in options if not isinstance(old[id_], dict | list)}


def _edited_entries(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    def renamed(leaf: Any) -> Any:
        if setting := A_SETTING.fullmatch(str(leaf)):
            return f"@{setting[1]}::{setting[2]}"
        is_ours = isinstance(leaf, str) and OUR_TRANSFORMS.match(leaf)
        return OUR_TRANSFORMS.sub("medisent.inference.transforms.", leaf) if is_ours else leaf

    edits = {
        id_: old[id_]
        for id_ in ("network_def", "inferer")
        if not name_of(old[id_]).startswith("medisent.wiring")
    }
    for id_ in ("preprocessing", "postprocessing"):
        steps, usual = flattened(mapped(old[id_], renamed)), flattened(new[id_])
        if id_ == "preprocessing":  # the run's `data.transforms` came right after medisent's own
            steps[2:2] = usual[2:]
        for step in steps:
            if name_of(step).endswith(".ToMaskd"):  # it gains the arguments that did not yet exist
                step |= {k: v for k, v in usual[0].items() if k not in old["model"]}
        if steps != usual:
            edits[id_] = {TARGET: "Compose", "map_items": False, "transforms": steps}
    further = {id_.split("::")[0] for id_ in ids.reached_from(old, ids.referred_to(edits))}
    imports = [line for line in old["imports"] if "medisent.wiring" not in line]
    edits |= {id_: old[id_] for id_ in further - new.keys() if id_ in old}
    return edits | {"imports": [*new["imports"], *imports]}


def state_of(old: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state/run.json` in today's format."""
    for section in old["settings"].values():
        for key, off in REMOVED.items():
            if section.get(key, off) != off:
                logger.warning("The option `%s` is gone, so training goes on without it.", key)
    values = settings_of(old["bundle"], old["settings"]).values()
    return {**old, "format_version": FORMAT_VERSION, "settings": values}


def checkpoint_of(old: dict[str, Any], learner: Any) -> dict[str, Any]:
    """Return a checkpoint with one optimizer's state, in place of two for each group of modules."""
    if "optimizers" not in old:
        return old
    merged, moments = learner.optimizer.state_dict(), dict[Any, Any]()
    for group, stored in old["optimizers"].items():
        weights = learner.parameters[group]
        has_muon = isinstance(learner.optimizer, Muon)
        wide = [weight for weight in weights if has_muon and is_wide(weight)]
        rest = [weight for weight in weights if not (has_muon and is_wide(weight))]
        for owned, state in zip(filter(None, (rest, wide)), stored, strict=True):
            moments |= {owned[index]: values for index, values in state["state"].items()}
    order = [weight for group in learner.optimizer.param_groups for weight in group["params"]]
    merged["state"] = {n: moments[weight] for n, weight in enumerate(order) if weight in moments}
    return old | {"optimizer": merged, "scheduler": None}
