"""Finding the changed ids of a config that nothing would read, so that they are refused."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from medisent.catalogue.bundles import SECTIONS, Bundle, wiring
from medisent.components import find_class, is_compose, is_description, lookup, name_of, nested
from medisent.errors import SettingsError, suggest

#: Ids that MONAI itself, or every host of bundles, reads or sets.
OF_MONAI = (
    "_meta_", "imports", "bundle_root", "device", "run_name", "tracking_uri", "experiment_name",
    "save_execute_config", "is_not_rank0", "validate::evaluator::val_handlers",
    "train::trainer::max_epochs", "train::trainer::train_handlers", "train::dataloader::batch_size",
)  # fmt: skip
#: Ids that only connect the others. A run does not store them, so it could not resume with them.
FIXED = (
    "plan", "network", "train::inferer", "train::dataloader", "train::trainer",
    "train::dataset::transform", "train::dataset::_target_", "validate::preprocessing",
    "validate::dataset::transform", "validate::dataset::_target_", "validate::dataloader",
    "validate::evaluator", "dataset::transform", "evaluator::options", "evaluator::network",
    "evaluator::inferer", "evaluator::postprocessing", "evaluator::dataset", "evaluator::sections",
)  # fmt: skip
#: What to give in place of the ids that other bundles have.
INSTEAD = {
    "epochs": "Set training::steps or training::minutes.",
    "val_interval": "Set training::validations.",
    "amp": "Set training::precision.",
    "lr": "Set optimizer::lr.",
    "learning_rate": "Set optimizer::lr.",
    "network": "Give the network as network_def.",
    "loss_function": "Give the loss as the id `loss`.",
    "optimizer": "Give the optimizer as the id `optimizer` of train.json.",
    "key_val_metric": "Give the metric as validate::key_metric.",
    "dataset": "Only a dataset's `data` can change, since the dataloader caches the scans.",
    "dataloader": "Only the dataloader's batch_size can change.",
    "inferer": "Only the inference.json of a run that makes masks can change this id.",
    "postprocessing": "Only the inference.json of a run that makes masks can change this id.",
    "transform": "Give transforms as train::preprocessing, or at inference as preprocessing.",
}


def usual_ids(bundle: Bundle) -> set[str]:
    """Return the top-level ids of a bundle's own configs, without any that a user has added."""
    own = ("bundle", "format_version", *wiring(bundle.wiring).get("options", ()), *bundle.options)
    return {*wiring("common"), *wiring("train"), *wiring("prediction"), *own}


def shipped(bundle: Bundle, config: Mapping[str, Any], folder: Any = None) -> dict[str, Any]:
    """Return a config's files from `folder`, or from the bundle if no folder is given."""
    names = ["train"] * ("plan" in config) + ["evaluate"] * ("tolerance_mm" in config)
    content: dict[str, Any] = {}
    for name in (f"{name}.json" for name in names or ["inference"]):
        is_there = folder and (folder / name).is_file()
        content |= json.loads(
            ((folder if is_there else bundle.folder / "configs") / name).read_bytes()
        )
    return content


def referred_to(value: Any) -> Iterator[str]:
    """Yield the ids that a raw value names by `@`."""
    for text in nested(value):
        if isinstance(text, str) and text.startswith(("@", "$")):
            yield from re.findall(r"@(\w+(?:::\w+)*)", text.replace("#", "::"))


def reached_from(config: Mapping[str, Any], roots: Iterable[str]) -> set[str]:
    """Return the given ids, and every id that they refer to, directly or not."""
    reached, waiting = set[str](), list(roots)
    while waiting:
        if (id_ := waiting.pop()) not in reached:
            reached.add(id_)
            waiting += referred_to(lookup(config, id_))
    return reached


def changed_ids(config: Mapping[str, Any], reference: Mapping[str, Any]) -> Iterator[str]:
    """Yield the innermost ids that `reference` lacks, or gives a different value."""
    for key, value in config.items():
        before = reference.get(key, ...)
        if isinstance(value, Mapping) and isinstance(before, Mapping):
            yield from (f"{key}::{inner}" for inner in changed_ids(value, before))
        elif not isinstance(value, type(before)) or value != before:
            yield key


def is_within(id_: str, others: Iterable[str]) -> bool:
    """Return whether an id is one of these, or lies inside one."""
    return any(id_ == other or id_.startswith(f"{other}::") for other in others)


def refuse_unread(bundle: Bundle, config: Mapping[str, Any], roots: Iterable[str]) -> None:
    """Refuse the first changed id that running the `roots` would never read."""
    read, fixed = reached_from(config, roots), list(FIXED)
    if not bundle.wiring:  # its own code prepares scans, and applies the network
        fixed += ["preprocessing", "inferer", "postprocessing", "tolerance_mm"]
    for id_ in sorted(
        changed_ids(config, shipped(bundle, config)), key=lambda i: not is_within(i, fixed)
    ):
        is_read = is_within(id_, read) or any(is_within(other, [id_]) for other in read)
        if not is_within(id_, OF_MONAI) and (is_within(id_, fixed) or not is_read):
            fault = "cannot be changed" if is_read else "would have no effect here"
            raise SettingsError(f"--{id_} {fault}. {_remedy(config, id_)}")


def refuse_unknown_arguments(entry: Any, id_: str) -> None:
    """Refuse an argument that its class does not take, which MONAI reports by a traceback."""
    for part in filter(is_description, nested(entry)):
        if name_of(part).startswith(("$", "@")) or is_compose(part):
            continue
        known = inspect.signature(find_class(part, id_)).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
        if not takes_any and (unknown := [k for k in part if k[0] != "_" and k not in known]):
            raise SettingsError(
                f"{id_}: {name_of(part)} has no argument {unknown[0]!r}. "
                f"{suggest(unknown[0], known)}"
            )


def _remedy(config: Mapping[str, Any], id_: str) -> str:
    if id_.split(".")[0] in SECTIONS:
        return f"Did you mean --{id_.replace('.', '::')}?"
    if id_.startswith("evaluator::") and id_.split("::")[1] in config:
        return f"Change the top-level id {id_.split('::')[1]} instead."
    if known := [INSTEAD[part] for part in id_.split("::") if part in INSTEAD]:
        return known[-1]
    if "::" in id_ and is_within(id_, FIXED):
        return "Leave this id as the bundle has it."
    parent, _, name = id_.rpartition("::")
    return suggest(name, set(lookup(config, parent, config)) - {name, "format_version"})
