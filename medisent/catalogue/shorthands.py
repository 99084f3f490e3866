"""The settings that are short forms of an entry of `train.json`, or of one of its arguments.

With them, `--set` and recipes reach the optimizer, the loss and the augmentation by short names.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from medisent.catalogue.bundles import AUGMENTATION, PARTS, PREPROCESSING, Layer, wiring
from medisent.components import (
    TARGET,
    Component,
    Entry,
    as_entry,
    find_class,
    flattened,
    is_description,
    lookup,
    mapped,
    name_of,
    parameters_of,
    plain,
)
from medisent.data import augmentation
from medisent.data.augmentation.adapter import has_base
from medisent.data.planning.choices import Choices
from medisent.errors import SettingsError, suggest
from medisent.settings import NonNegative, Positive, Section, Share, Text, check_section, is_null

OURS = "medisent.data.augmentation."
WARPS = "rotation_degrees", "zoom", "elastic", "swell", "resolution", "resolution_mm"
#: Each setting of `data` with its class and argument, in the order that the entries apply in.
ARGUMENTS = {
    **{name: ("RandWarp", name) for name in WARPS},
    "warp": ("RandWarp", "prob"), "stains": ("RandStain", "prob"), "curve": ("RandCurve", "prob"),
    "fourier": ("RandFourier", "prob"), "dct": ("RandDCT", "prob"),
    "dct_bands": ("RandDCT", "bands"), "noise": ("RandNoise", "deviation"),
    "gamma": ("RandGamma", "gamma"), "gain": ("RandGain", "gain"),
    "bigaug": ("RandBigAug", "prob"), "gin": ("RandGIN", "prob"),
}  # fmt: skip
ORDER = list(dict.fromkeys(kind for kind, _ in ARGUMENTS.values()))
#: The value at which an entry with this argument changes nothing.
NEUTRAL = {"prob": 0, "deviation": 0, "gamma": 1, "gain": 1}
#: What `$@plan.chosen.NAME` gives until a manifest is read.
UNPLANNED = dict.fromkeys(("warp", "gamma", "gain"), 1.0) | dict.fromkeys(
    ("rotation_degrees", "elastic", "noise", "gin", "bias_field", "ghosting", "motion", "spike"),
    0.0,
)
CHOSEN = "$@plan.chosen."
#: Each setting of `training` with the optimizer's argument.
RATES = {"learning_rate": "lr", "muon_rate": "muon_lr", "weight_decay": "weight_decay"}


def _listed(value: Any) -> Any:
    return [value] if is_description(value) or isinstance(value, str) else value or []


class DataShorthands(Section):
    """The settings of `data` that stand for whole entries."""

    artefacts: dict[Text, Share] | None = Field(
        None,
        description="The chance per patch of `bias_field`, `ghosting`, `motion`, `spike` or any "
        "TorchIO transform by name. These replace the augmentation's entries before `RandWarp`",
    )
    transforms: Annotated[list[Component], BeforeValidator(_listed)] = Field(
        [],
        description="Further transforms of MONAI or TorchIO. Random transforms go after "
        "`RandWarp`, and the others into `train::preprocessing`",
    )


class TrainingShorthands(Section):
    """The settings of `training` that stand for the optimizer, its schedule and the loss."""

    optimizer: Literal["muon", "adamw"] | Component | None = Field(
        None,
        description="The optimizer: `muon`, `adamw`, or any optimizer's `_target_` with its "
        "arguments",
    )
    learning_rate: Positive | None = Field(
        None, description="The optimizer's peak learning rate, `lr`"
    )
    muon_rate: Positive | None = Field(
        None, description="Muon's peak learning rate, for convolutions with 16 channels or more"
    )
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = Field(
        None, description="The optimizer's `momentum`, or its first beta"
    )
    weight_decay: NonNegative | None = Field(None, description="The optimizer's `weight_decay`")
    schedule: Literal["decay", "constant"] | Component | None = Field(
        None,
        description="The learning-rate schedule: `decay`, `constant`, or a scheduler's `_target_`",
    )
    loss: Component | None = Field(
        None, description="The segmentation loss, as a `_target_` with its arguments"
    )


NAMES = {
    "data": [*ARGUMENTS, *DataShorthands.model_fields],
    "training": [*TrainingShorthands.model_fields],
}


def checked(section: str, name: str, value: Any) -> Any:
    """Return a shorthand's value as JSON has it, or refuse the value."""
    if name not in ARGUMENTS:
        kind: type[Section] = DataShorthands if section == "data" else TrainingShorthands
        return check_section(kind, section, {name: value}).model_dump(mode="json")[name]
    if is_null(value):
        return None
    kind, argument = getattr(augmentation, ARGUMENTS[name][0]), ARGUMENTS[name][1]
    given = {argument: value}
    try:
        made = check_section(kind, section, ({"prob": 0} if name == "dct_bands" else {}) | given)
    except SettingsError as error:
        raise SettingsError(str(error).replace(f"data.{argument}", f"data.{name}")) from None
    return made.model_dump(mode="json")[argument]


def expanded(values: Layer) -> Layer:
    """Return a layer of settings with each shorthand written into the entry that it stands for."""
    parts, values = mapped(values[PARTS], lambda leaf: leaf), dict(values)
    for section, names in NAMES.items():
        given, values[section] = values[section], dict(values[section])
        for name in filter(given.__contains__, names):
            value = values[section].pop(name)
            if name in ("loss", "optimizer", "schedule") and _is_arguments(value):
                id_ = "lr_scheduler" if name == "schedule" else name
                parts[id_] = (parts.get(id_) or {}) | _plain(value, f"training.{name}")
            elif section == "data":
                _set_augmentation(parts, name, checked(section, name, value))
            else:
                _set_training(parts, name, checked(section, name, value))
    return values | {PARTS: parts}


def _is_arguments(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_description(value)


def _plain(arguments: Mapping[str, Any], place: str) -> Entry:
    try:
        return as_entry(plain(arguments))
    except ValueError as error:
        raise SettingsError(f"{place}: {error}.") from None


def _set_training(parts: Entry, name: str, value: Any) -> None:
    optimizer, usual = parts["optimizer"], wiring("parts")
    if name == "loss":
        if value or "loss" in parts:
            parts["loss"] = as_entry(value) or wiring("masks")[PARTS]["loss"]
    elif name == "schedule":
        own = isinstance(value, dict) and as_entry(value) | {"optimizer": "@optimizer"}
        parts["lr_scheduler"] = None if value == "constant" else own or usual["lr_scheduler"]
    elif value is None:
        raise SettingsError(f"training.{name} cannot be null. Give it a value, or leave it out.")
    elif name == "optimizer":
        parts["optimizer"] = _other_optimizer(optimizer, value, usual["optimizer"])
    elif name == "momentum" and "betas" in parameters_of(optimizer, "optimizer"):
        optimizer["betas"] = [value, optimizer.get("betas", (0.9, 0.999))[1]]
    elif (argument := RATES.get(name, name)) in parameters_of(optimizer, "optimizer"):
        optimizer[argument] = value
    else:
        raise SettingsError(f"training.{name} has no effect on {name_of(optimizer)}. Leave it out.")


def _other_optimizer(earlier: Entry, wanted: Any, muon: Entry) -> Entry:
    """Return the entry of the wanted optimizer. Muon and AdamW keep the earlier learning rates."""
    if isinstance(wanted, dict):
        return as_entry(wanted) | {"params": muon["params"]}
    kept = {key: earlier.get(key, muon[key]) for key in ("params", "lr", "weight_decay")}
    momentum = earlier.get("momentum", lookup(earlier, "betas::0", muon["momentum"]))
    if wanted == "adamw":
        return {TARGET: "torch.optim.AdamW", **kept, "betas": [momentum, 0.999], "foreach": True}
    return muon | kept | {"muon_lr": earlier.get("muon_lr", muon["muon_lr"]), "momentum": momentum}


def _set_augmentation(parts: Entry, name: str, value: Any) -> None:
    entries = parts[AUGMENTATION]
    if name == "transforms":
        start = _place_of_warp(entries)
        entries[start:] = [entry for entry in entries[start:] if _kind(entry)]
        steps = flattened(parts[PREPROCESSING])[:2] + flattened(as_entry(value))
        parts[PREPROCESSING] = parts[PREPROCESSING] | {"transforms": steps}
        parts |= normalised(parts)
    elif name == "artefacts":
        chances = value if value is not None else {n: CHOSEN + n for n in _presets()}
        before = [_artefact(artefact, chance) for artefact, chance in chances.items()]
        if before:
            insert(entries, {TARGET: f"{OURS}RandWarp"})
        entries[: _place_of_warp(entries)] = before
    elif name == "bigaug":
        _set_argument(entries, "RandWarp", name, value)
        _set_argument(entries, *ARGUMENTS[name], value)
    else:
        planned = CHOSEN + name if name in UNPLANNED else None
        _set_argument(entries, *ARGUMENTS[name], planned if value is None else value)


def _set_argument(entries: list[Any], kind: str, argument: str, value: Any) -> None:
    """Set an augmentation's argument, adding its entry only if the value has an effect."""
    fields = getattr(augmentation, kind).model_fields
    off = {key: NEUTRAL[key] if f.is_required() else f.default for key, f in fields.items()}
    value = off[argument] if value is None else value
    if value != off[argument]:
        required = {key: off[key] for key, field in fields.items() if field.is_required()}
        insert(entries, {TARGET: OURS + kind} | required)
    for entry in entries:
        if _kind(entry) == kind and (argument in entry or value != off[argument]):
            entry[argument] = value


def insert(entries: list[Any], entry: Entry) -> None:
    """Put an entry in its usual place in the augmentation, unless one of its class is there."""
    if name_of(entry) not in map(name_of, entries):
        later = ORDER[ORDER.index(_kind(entry)) + 1 :] if _kind(entry) else ORDER[1:]
        place = next((n for n, other in enumerate(entries) if _kind(other) in later), len(entries))
        entries.insert(0 if _kind(entry) == "RandWarp" else place, entry)


def _kind(entry: Any) -> str:
    """Return the class of one of medisent's own augmentations, or else an empty text."""
    return name_of(entry).rpartition(".")[2] if name_of(entry).startswith(OURS) else ""


def _place_of_warp(entries: list[Any]) -> int:
    return next((n for n, entry in enumerate(entries) if _kind(entry) == "RandWarp"), 0)


def _presets() -> dict[str, Entry]:
    """Return the entries of TorchIO's MR artefacts, by their names in `data.artefacts`."""
    return {e["p"].removeprefix(CHOSEN): e for e in wiring("parts")[AUGMENTATION] if "p" in e}


def _artefact(name: str, chance: Any) -> Entry:
    if name in (presets := _presets()):
        return presets[name] | {"p": chance}
    import torchio

    if not hasattr(torchio.transforms, name):
        known = [kind for kind in dir(torchio.transforms) if kind.startswith("Random")]
        raise SettingsError(
            f"data.artefacts: {name!r} is no artefact and no TorchIO transform. "
            f"{suggest(name, [*presets, *known])}"
        )
    return {TARGET: f"torchio.{name}", "p": chance}


def value_of(parts: Entry, name: str) -> Any:
    """Return the current value of a shorthand of `data`, or None if no entry has it."""
    entries = parts[AUGMENTATION]
    if name == "artefacts":
        names = {name_of(entry): short for short, entry in _presets().items()}
        before = entries[: _place_of_warp(entries)]
        return {names.get(name_of(e), name_of(e)): lookup(e, "p", 1.0) for e in before}
    kind, argument = ARGUMENTS[name]
    return next((entry.get(argument) for entry in entries if _kind(entry) == kind), None)


def chosen_values(choices: Choices) -> dict[str, Any]:
    """Return the plan's choices for the augmentation, which configs read as `$@plan.chosen`."""
    values = {name.removeprefix("data."): choice.value for name, choice in choices.items()}
    values |= values.get("artefacts", {})
    return {name: values.get(name, unplanned) for name, unplanned in UNPLANNED.items()}


def settled(parts: Entry, choices: Choices) -> Entry:
    """Return the parts with the plan's choices written in, and with no entry that is turned off."""
    values = {CHOSEN + name: value for name, value in chosen_values(choices).items()}
    parts = mapped(parts, lambda leaf: values.get(leaf, leaf))

    def is_off(entry: Any) -> bool:
        own = _kind(entry) not in ("", "RandWarp")
        return any(lookup(entry, k) == off for k, off in (NEUTRAL if own else {"p": 0}).items())

    return parts | {AUGMENTATION: [entry for entry in parts[AUGMENTATION] if not is_off(entry)]}


def normalised(parts: Entry) -> Entry:
    """Return a config's entries in the form in which training runs them.

    The preprocessing starts with medisent's own steps, and its random steps move into the
    augmentation, since each scan is preprocessed only once. A loss gets its softmax.
    """
    usual, entries = wiring("parts")[PREPROCESSING], list(parts[AUGMENTATION])
    steps, own = [], list(map(name_of, usual["transforms"]))
    for step in flattened(parts[PREPROCESSING]):
        if not is_description(step):
            raise SettingsError(
                f"{PREPROCESSING} cannot be stored in the run's config, since one of its steps "
                "is no config entry. Write each step as a dict with a `_target_`."
            )
        if name_of(step) in own or step in entries:
            continue
        kind = find_class(step, PREPROCESSING)
        if has_base(kind, "torchio", "Transform"):
            is_random = has_base(kind, "torchio", "RandomTransform") or step.get("p", 1) != 1
            on_image: Entry = {"include": ["image"]}
        else:  # a plain callable may draw numbers of its own
            is_random = has_base(kind, "monai", "RandomizableTrait")
            is_random |= not has_base(kind, "monai", "Transform")
            on_image = {"allow_missing_keys": True} if "label" in step.get("keys", ()) else {}
        if is_random:
            later = (n for n, entry in enumerate(entries) if _kind(entry) in ORDER[1:])
            entries.insert(next(later, len(entries)), step)
        else:
            steps.append(step | on_image)
    preprocessing = usual | {"transforms": usual["transforms"] + steps}
    loss = {"loss": _with_softmax(parts["loss"])} if "loss" in parts else {}
    return parts | {PREPROCESSING: preprocessing, AUGMENTATION: entries} | loss


def _with_softmax(loss: Any) -> Any:
    if not is_description(loss) or re.match(r"medisent\.", name_of(loss)):
        return loss
    softmax = dict.fromkeys(parameters_of(loss, "loss") & {"softmax", "use_softmax"}, True)
    if loss.get("sigmoid") or not all(loss.get(name, True) for name in softmax):
        raise SettingsError(
            "loss: a voxel has one class, so the loss must use a softmax. Leave `sigmoid` and "
            "`softmax` out."
        )
    if isinstance(weight := loss.get("weight"), list):
        return loss | softmax | {"weight": f"$torch.tensor({list(map(float, weight))})"}
    return loss | softmax
