"""A bundle's configs from its settings, and its settings from a config."""

import json
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import medisent
from medisent.catalogue import ids
from medisent.catalogue.bundles import (
    PART_IDS,
    PARTS,
    PREPROCESSING,
    SECTIONS,
    Bundle,
    Layer,
    wiring,
)
from medisent.catalogue.settings import Settings, check_settings, shareable
from medisent.components import (
    FILLED,
    TARGET,
    Entry,
    as_description,
    is_description,
    lookup,
    mapped,
    name_of,
    nested,
    with_references,
)
from medisent.engine.view_method import ViewSettings
from medisent.resources import CONFIGS
from medisent.settings import per_axis

#: Raise it, and add to `runs/migrations.py`, whenever a run's files change their meaning.
FORMAT_VERSION = 2
SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/"
    "meta_schema_20240725.json"
)
#: The versions that the bundles are tested with; a run's own are in its provenance.json.
TESTED = {"monai_version": "1.6.2", "pytorch_version": "2.13.0", "numpy_version": "2.4.6"}
#: The settings of `data` that only training reads.
TRAINING_DATA = "stacked", "labelled", "validation", "foreground", "cache_dir"
#: The options of `evaluate.json`, and the ids that its evaluator reads beside them.
SCORING: dict[str, Any] = {"tolerance_mm": 2.0, "judge": None}
SETTING, PLANNED = "@model::", "$@plan."


def leaves(entry: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield the id and the value of each argument of an entry, and of the entries within it."""
    for key, value in entry.items() if isinstance(entry, Mapping) else ():
        if is_description(value):
            yield from leaves(value, (*path, key))
        else:
            yield "::".join((*path, key)), value


def put(config: dict[str, Any], id_: str, value: Any) -> None:
    """Set the value of an id such as `train::augmentation`."""
    *parents, key = id_.split("::")
    reduce(lambda node, parent: node.setdefault(parent, {}), parents, config)[key] = value


def planned_network(settings: Settings, *, shows_settings: bool = False) -> Entry:
    """Return `network_def` with its planned arguments as references to the config's `plan`."""
    entry, model = settings.model.network_def(settings.data), settings.model
    for id_, value in list(leaves(entry)):
        name = value.removeprefix(SETTING) if str(value).startswith(SETTING) else ""
        is_users = not name_of(lookup(entry, id_.rpartition("::")[0], entry)).startswith("medisent")
        if shows_settings and name and not model.is_open(name):
            put(entry, id_, model.model_dump(mode="json")[name])
        elif not id_.endswith(TARGET) and (not is_users or id_.split("::")[-1] in FILLED):
            put(entry, id_, PLANNED + id_.replace("::", "."))
    return entry


def network_settings(bundle: Bundle, entry: Any) -> dict[str, Any]:
    """Return the settings of `model` that a `network_def` states."""
    default = check_settings(bundle)
    usual, found = default.model.network_def(default.data), dict[str, Any]()
    own = entry if name_of(entry) != name_of(usual) else None
    if own is None and name_of(encoder := entry.get("encoder")) not in (
        "",
        "medisent.networks.UNet",
    ):
        own = encoder.get("network") if name_of(encoder).endswith("WrappedEncoder") else encoder
    for id_, value in leaves(usual) if own is not entry else ():
        stated, name = lookup(entry, id_, PLANNED), str(value).removeprefix(SETTING)
        is_setting = str(value).startswith(SETTING) and not str(stated).startswith(PLANNED)
        if is_setting and not (own and id_.startswith("encoder")):
            # Of two arguments for one setting, the one that a user has changed counts.
            is_default = stated == default.values()["model"][name]
            found[name] = found.get(name, stated) if is_default else stated
    if isinstance(own, Mapping):
        own = as_description({k: v for k, v in own.items() if not str(v).startswith(PLANNED)})
        found |= {"spatial_dims": own["spatial_dims"]} if "spatial_dims" in own else {}
    return found | ({"network": own} if own or default.model.CUSTOMISABLE else {})


def layer_of(bundle: Bundle, config: Mapping[str, Any]) -> Layer:
    """Return the settings in a config's sections, its `network_def` and its other entries."""
    layer = {name: dict(config[name]) for name in SECTIONS if name in config}
    extra = {id_: config[id_] for id_ in config.keys() - ids.usual_ids(bundle)}
    network = with_references(config["network_def"], extra)
    layer["model"] = network_settings(bundle, network) | layer["model"]
    stated = {id_: lookup(config, id_, ...) for id_ in PART_IDS if "plan" in config}
    parts = with_references({id_: v for id_, v in stated.items() if v is not ...}, extra)
    needed = {id_.split("::")[0] for id_ in ids.reached_from(extra, ids.referred_to(parts))}
    imports = {"imports": config["imports"]} if config["imports"][1:] and parts else {}
    return layer | {PARTS: parts | imports | {id_: extra[id_] for id_ in extra if id_ in needed}}


def _sections(settings: Settings) -> Layer:
    """Return the settings that a bundle reads, except the arguments of `network_def`."""
    values, model = shareable(settings.values()), settings.model
    template = model.network_def(settings.data)
    stated = [leaf for leaf in nested(template) if str(leaf).startswith(SETTING)]
    left_out = {
        "model": [*(leaf.removeprefix(SETTING) for leaf in stated), "network"],
        "data": [*model.UNUSED_DATA, *["loose_channels"] * (not model.FUSES)],
        "training": [],
    }
    sections = {n: {k: v for k, v in values[n].items() if k not in left_out[n]} for n in SECTIONS}
    training = sections["training"]
    used = [term for term in training["weights"] if settings.has_term(term)]
    training["weights"] = {term: training["weights"][term] for term in used}
    return sections


def train_config(settings: Settings, *, is_planned: bool) -> dict[str, Any]:
    """Return the content of `train.json`. Settings that are still open refer to its `plan`."""
    network = (
        settings.network_def() if is_planned else planned_network(settings, shows_settings=True)
    )
    config = _header(settings) | wiring("train") | _sections(settings)
    for id_, entry in ({"network_def": network} | settings.parts).items():
        put(config, id_, entry)
    if "loss" not in settings.parts:
        del config["loss"], config["train"]["trainer"]["loss_function"]
    return config


def _header(settings: Settings) -> dict[str, Any]:
    return {"bundle": settings.bundle.name, "format_version": FORMAT_VERSION} | wiring("common")


def prediction_config(settings: Settings, *, scores: bool) -> dict[str, Any]:
    """Return the content of `evaluate.json` if `scores` is true, or else of `inference.json`."""
    bundle, model, own = settings.bundle, settings.model, wiring(settings.bundle.wiring)
    sections, network = _sections(settings), settings.network_def()
    if model.CUSTOMISABLE:  # its other settings are all of training
        read = *model.AT_INFERENCE, "allow_unfinished", "spatial_dims"
        sections["model"] = {key: value for key, value in sections["model"].items() if key in read}
        unread = (
            "mirror",
            "patch_size",
            *(k for k in ("source", "target", "regions") if not sections["data"][k]),
        )
        sections["data"] = {key: v for key, v in sections["data"].items() if key not in unread}
        if name_of(network).startswith("medisent"):  # where None is each argument's default
            network = {key: value for key, value in network.items() if value is not None}
    options = SCORING if scores else own.get("options", {}) | dict.fromkeys(bundle.options)
    preprocessing = settings.parts[PREPROCESSING]
    config = _header(settings) | options | wiring("prediction") | {
        "model": sections["model"],
        "data": {key: v for key, v in sections["data"].items() if key not in TRAINING_DATA},
        "network_def": network,
        "preprocessing": mapped(preprocessing, lambda v: "@data" if v == "$@plan.data" else v),
        "inferer": model.inferer_def(),
    } | own.get("prediction", {})  # fmt: skip
    extra = ids.reached_from(settings.parts, ids.referred_to(config["preprocessing"]))
    config |= {id_: v for id_, v in settings.parts.items() if id_ in extra or id_ == "imports"}
    config["evaluator"][TARGET] = f"medisent.bundle.{'Scorer' if scores else 'Writer'}"
    passed = (f"{name}=@{name}" for name in (*options, *["manifest", "dataset_dir"] * scores))
    config["evaluator"]["options"] = f"$dict({', '.join(passed)})"
    return config


def all_configs(settings: Settings, *, is_planned: bool = True) -> dict[str, dict[str, Any]]:
    """Return the content of each JSON file of `configs/`, by the file's stem."""
    return {
        "metadata": metadata(settings),
        "train": train_config(settings, is_planned=is_planned),
        "inference": prediction_config(settings, scores=False),
        "evaluate": prediction_config(settings, scores=True),
    }


def config_files(configs: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each file of `configs/`, by its path below the bundle."""
    files = {f"configs/{name}.json": _json(config) + "\n" for name, config in configs.items()}
    return files | {"configs/logging.conf": Path(CONFIGS, "wiring/logging.conf").read_text("utf-8")}


def _json(value: Any, indent: int = 0) -> str:
    """Return JSON in which a short entry, or the list of classes, takes one line."""
    if len(line := json.dumps(value)) + indent <= 110 or not isinstance(value, dict | list):
        return line
    items = value.values() if isinstance(value, dict) else value
    if {type(item) for item in items} == ({int} if isinstance(value, dict) else {str}):
        return line
    keys = [f"{json.dumps(key)}: " if isinstance(value, dict) else "" for key in value]
    lines = (f"{' ' * indent}  {k}{_json(v, indent + 2)}" for k, v in zip(keys, items, strict=True))
    return f"{line[0]}\n" + ",\n".join(lines) + f"\n{' ' * indent}{line[-1]}"


def metadata(settings: Settings) -> dict[str, Any]:
    """Return `metadata.json`."""
    bundle, data = settings.bundle, settings.data
    views = isinstance(settings.model, ViewSettings)

    def tensor(channels: list[str], **details: Any) -> dict[str, Any]:
        return {
            "type": "image",
            **details,
            "num_channels": len(channels),
            "spatial_shape": per_axis(data.patch_size or [64], settings.model.spatial_dims),
            "dtype": "float32",
            "is_patch_data": not views,
            "channel_def": {str(index): name for index, name in enumerate(channels)},
        }

    image = tensor(
        settings.model.inputs(data),
        format="magnitude",
        modality="CT" if data.of_channel(0).normalisation == "window" and not views else "MR",
        value_range=[] if data.normalisation == "zscore" else [0, 1],
    )
    kind = "segmentation" if settings.model.OUTPUT == "mask" else "raw"
    output = tensor(settings.model.outputs(data), format=kind, value_range=[])
    if settings.model.OUTPUT == "mask" and data.classes:  # hosts name a mask's values by this
        values = {"background": 0} | data.mask_values()
        output["channel_def"] = {str(value): name for name, value in values.items()}
    if settings.model.OUTPUT == "vector":
        output |= {"type": "tuples", "spatial_shape": []}
    return {
        "schema": SCHEMA,
        "version": medisent.__version__,
        "changelog": {medisent.__version__: "See medisent's CHANGELOG.md"},
        **TESTED,
        "required_packages_version": {"medisent": medisent.__version__},
        "name": bundle.name,
        "task": f"Medical image {settings.model.TASK}",
        "description": bundle.description,
        "authors": "The medisent developers",
        "copyright": "The medisent developers",
        "intended_use": "Research only. Not a medical device.",
        "references": bundle.references,
        "network_data_format": {
            "inputs": {"image": image},
            "outputs": {"pred": output},
        },
    }
