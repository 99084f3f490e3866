"""A user's edits to `train.json`, which override a recipe and a stored run's settings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from monai.bundle import ConfigParser

from medisent.bundle.running import Running, typed_value
from medisent.catalogue import ids, shorthands
from medisent.catalogue.bundles import PARTS, PREPROCESSING, SECTIONS, Layer, find_bundle, find_run
from medisent.catalogue.configs import (
    PLANNED,
    SETTING,
    layer_of,
    leaves,
    network_settings,
    planned_network,
    put,
)
from medisent.catalogue.settings import Settings, check_settings, merge
from medisent.components import (
    TARGET,
    described,
    lookup,
    mapped,
    name_of,
    without_sizes,
)
from medisent.data.manifests.datalist import datalist_rows
from medisent.data.settings import DataSettings
from medisent.engine.trainer import EPOCH_STEPS
from medisent.errors import SettingsError
from medisent.resources import BUNDLES
from medisent.runs import folder as runs
from medisent.runs.versions import make_current, next_version
from medisent.settings import check_section

EPOCHS, BATCH_SIZE = "train::trainer::max_epochs", "train::dataloader::batch_size"
#: Marks a parser whose config's entries `initialize` has completed.
WRITTEN = "has_complete_entries"
SEEDING = re.compile(r"set_determinism\((?:seed\s*=\s*)?(\d+|@\w+)")
#: The ids that a setting stands for too.
TWINS = {
    "network_def::_target_": "model::network", "loss": "training::loss", "train::loss": "loss",
    PREPROCESSING: "data::transforms", "optimizer::lr": "training::learning_rate",
}  # fmt: skip


def evaluated(config: Mapping[str, Any], id_: str) -> Any:
    """Return an id's value with its references and expressions resolved, but nothing built."""

    def resolved(leaf: Any) -> Any:
        if not isinstance(leaf, str) or leaf.startswith(PLANNED):
            return leaf
        if leaf.startswith("@") and lookup(config, leaf[1:], ...) is not ...:
            return evaluated(config, leaf[1:])
        if leaf.startswith(("$", "@")):
            return ConfigParser({**config, "value": leaf}).get_parsed_content("value")
        return leaf

    return mapped(lookup(config, id_), resolved)


def literal(layer: Layer) -> Layer:
    """Return a layer of settings, leaving out values with MONAI references or expressions."""
    return layer | {
        name: {k: v for k, v in layer[name].items() if not str(v).startswith(("$", "@"))}
        for name in SECTIONS
        if name in layer
    }


def restore_network(running: Running) -> None:
    """Fill in the sizes of a user's `network_def` at inference, as training did."""
    config = running.parser.get()
    bundle, file = find_bundle(config["bundle"]), running.file()
    given, stored = (
        network_settings(bundle, evaluated(each, "network_def")).get("network")
        for each in (config, file)
    )
    if given and stored and without_sizes(described(given)) == without_sizes(stored):
        config["network_def"] = file["network_def"]


class Overrides:
    """Separates the user's overrides for this run from the values in the config's file.

    Its arguments are those of the config's `plan`.
    """

    def __init__(
        self,
        running: Running,
        *,
        sections: Layer,
        training_data: Any,
        validation_data: Any,
        bundle_root: Any,
        **options: Any,
    ) -> None:
        self.config, self.typed = running.parser.get(), running.typed or []
        self.bundle, file = find_bundle(self.config["bundle"]), running.file()
        self.is_written = WRITTEN in vars(running.parser)
        self.options, self.lists = options, (training_data, validation_data)
        self.root = Path(bundle_root).expanduser()
        stored = evaluated(file, "network_def")
        self.base = literal(layer_of(self.bundle, file | {"network_def": stored}))
        if own := self.base["model"].get("network"):
            self.base["model"]["network"] = without_sizes(own)
        self.network = self._replanned(evaluated(self.config, "network_def"))
        for id_, twin in TWINS.items():
            if all(lookup(self.config, each) != lookup(file, each) for each in (id_, twin)):
                raise SettingsError(f"Both {id_} and {twin} are given. Give one of them.")
        loss = {"loss": loss} if (loss := lookup(self.config, "train::loss")) else {}
        now = layer_of(self.bundle, self.config | sections | {"network_def": self.network} | loss)
        self.parts = now[PARTS]
        self.given = {name: self._changed(now[name], self.base[name], name) for name in SECTIONS}
        training = self.given["training"]
        if seeding := SEEDING.search(str(self.config.get("initialize"))):
            training["seed"] = evaluated(self.config | {"": seeding[1]}, "")
        if not str(batch_size := evaluated(self.config, BATCH_SIZE)).startswith(PLANNED):
            training["batch_size"] = batch_size
        if running.typed is not None and (epochs := self._epochs(ids.shipped(self.bundle, file))):
            steps = int(training.get("steps") or epochs * EPOCH_STEPS)
            training["steps"] = min(steps, epochs * EPOCH_STEPS)

    def _epochs(self, shipped: Mapping[str, Any]) -> int | None:
        epochs = evaluated(self.config, EPOCHS)
        if not str(epochs).isdigit() or not int(epochs):
            raise SettingsError(f"--{EPOCHS} must be a whole number above 0, not {epochs!r}.")
        return None if epochs == lookup(shipped, EPOCHS) else int(epochs)

    def _replanned(self, network: Any) -> Any:
        """Return `network_def` without the sizes that an earlier plan chose for other data."""
        if not isinstance(network, dict):
            raise SettingsError(
                "network_def cannot be stored in the run's config. Write it as a dict with a "
                "`_target_`."
            )
        before = check_settings(self.bundle, self.base)
        earlier, planned = before.model.network_def(before.data), planned_network(before)
        for id_, value in list(leaves(network)) * (name_of(network) == name_of(earlier)):
            is_size = not str(lookup(earlier, id_, SETTING)).startswith(SETTING)
            if is_size and (value == lookup(earlier, id_) or before.training.start_from):
                put(network, id_, lookup(planned, id_))
        return network

    def _changed(self, now: Any, before: Mapping[str, Any], id_: str) -> Any:
        """Return whether the user has changed an id.

        A value typed on the command line counts as changed even where it equals the file's.
        """
        if not isinstance(now, Mapping):
            raise SettingsError(f"{id_} is a section. Set its keys, such as {id_}::KEY.")
        typed_arguments = {t.split("::")[-1] for t in self.typed if t.startswith("network_def::")}
        changed = {
            key: value
            for key, value in now.items()
            if value != before.get(key, ...)
            or self._is_typed(f"{id_}::{key}")
            or (id_ == "model" and key in typed_arguments)
        }
        if isinstance(weights := changed.get("weights"), Mapping):
            changed["weights"] = self._changed(weights, before["weights"], f"{id_}::weights")
        return changed

    def _is_typed(self, id_: str) -> bool:
        return any(ids.is_within(typed, [id_]) for typed in self.typed)

    def _laid_over(self, below: Any, before: Any, now: Any, id_: str) -> Any:
        """Apply to `below` the edits that have turned the file's entry `before` into `now`."""
        if now == before and not self._is_typed(id_):
            return below
        if id_ in self.typed or f"{id_}::{TARGET}" in self.typed:
            return now
        if isinstance(now, dict) and isinstance(before, dict) and name_of(now) == name_of(before):
            if not isinstance(below, dict):
                if "augmentation" in id_:
                    return now
                raise SettingsError(f"The recipe or the run turns {id_} off. Give all of {id_}.")
            # An argument goes to the class that a recipe has chosen, whichever that is.
            return {key: v for key, v in below.items() if key in now or key not in before} | {
                key: self._laid_over(below.get(key, v), before.get(key, ...), v, f"{id_}::{key}")
                for key, v in now.items()
                if v != before.get(key, ...) or self._is_typed(f"{id_}::{key}")
            }
        if not all(
            isinstance(each, list) and all(map(name_of, each)) for each in (below, before, now)
        ):
            return now
        under, earlier = ({name_of(entry): entry for entry in each} for each in (below, before))
        entries = [
            self._laid_over(under.get(name), earlier.pop(name, ...), entry, f"{id_}::{index}")
            for index, (name, entry) in enumerate(zip(map(name_of, now), now, strict=True))
        ]
        entries = list(filter(None, entries))
        for entry in below:
            if name_of(entry) not in map(name_of, before):
                shorthands.insert(entries, entry)
        return entries

    def edited(self, settings: Settings) -> Settings:
        """Return the settings with the user's changes to the entries, and then the shorthands."""
        if self.is_written:
            return check_settings(self.bundle, settings.values(), self.given, {PARTS: self.parts})
        before = self.base[PARTS]
        parts = {
            id_: self._laid_over(settings.parts.get(id_), before.get(id_, ...), entry, id_)
            for id_, entry in self.parts.items()
        }
        return check_settings(self.bundle, settings.values(), {PARTS: parts}, self.given)

    def for_session(self) -> dict[str, Any]:
        """Return the arguments of a `Session`."""
        options, training = dict(self.options), self.given["training"]
        is_users = self.root.resolve().parent != BUNDLES.resolve()
        if (
            self.lists[0]
            and options["output_dir"] is None
            and is_users
            and (self.root / runs.TRAIN).exists()
        ):
            options |= {"output_dir": next_version(self.root), "when_finished": make_current}
            if (self.root / runs.WEIGHTS).exists():
                training.setdefault("start_from", str(self.root))
        if any(self.lists):
            if options["manifest"] is not None:
                raise SettingsError(
                    "Both --manifest and train::dataset::data or validate::dataset::data are "
                    "given. Give the manifest alone, or the lists."
                )
            options["manifest"] = _datalist(merge(self.base, self.given), *self.lists)
        options |= {key: typed_value(bool, key, options[key]) for key in ("resume", "overwrite")}
        layers = {"base": self.base, "overrides": self.given, "edit": self.edited}
        return {"bundle": self.bundle.name, "trust": True, **layers, **options}  # MONAI runs it all

    def write(self, settings: Settings) -> None:
        """Write the settings' entries into the config that MONAI is about to build."""
        config, network = self.config, planned_network(settings)
        default = check_settings(self.bundle)
        usual = default.model.network_def(default.data)
        own = network_settings(self.bundle, self.network).get("network")
        for id_, value in leaves(self.network) if name_of(self.network) == name_of(usual) else ():
            is_plain = not str(lookup(usual, id_)).startswith(SETTING) and value != lookup(
                usual, id_
            )
            if is_plain and not str(value).startswith(PLANNED) and not (own and "encoder" in id_):
                put(network, id_, value)  # the plan compares it with what the data need
        # Each value stays in one place, since the plan reads the config again.
        moved = {"network", *shorthands.NAMES["data"], *shorthands.NAMES["training"]}
        for name in SECTIONS:
            section = config[name] | {k: v for k, v in self.given[name].items() if k != "weights"}
            config[name] = {key: value for key, value in section.items() if key not in moved}
        config["train"].pop("loss", None)
        entries = {"network_def": network, BATCH_SIZE: f"{PLANNED}training.batch_size"}
        for id_, entry in (entries | settings.parts).items():
            put(config, id_, mapped(entry, lambda leaf: leaf))


def take_over_schedule_handlers(config: dict[str, Any]) -> None:
    """Make the scheduler of a `LrScheduleHandler` the `lr_scheduler`, which a run stores."""
    for id_ in ("train::handlers", "validate::handlers"):
        handlers = lookup(config, id_) if isinstance(lookup(config, id_), list) else []
        for handler in [each for each in handlers if name_of(each).endswith("LrScheduleHandler")]:
            scheduler = handler.get("lr_scheduler")
            scheduler = lookup(config, scheduler[1:]) if isinstance(scheduler, str) else scheduler
            if not name_of(scheduler).endswith(("WarmupDecay", "ReduceLROnPlateau")):
                if id_ != "train::handlers":
                    raise SettingsError("Move the LrScheduleHandler to train::handlers.")
                if typed_value(bool, "epoch_level", handler.get("epoch_level", True)):
                    every = {TARGET: "medisent.optimizers.Every", "steps": EPOCH_STEPS}
                    scheduler = every | {"scheduler": scheduler}
            config["lr_scheduler"] = scheduler
            handlers.remove(handler)


def _datalist(values: Layer, training: Any, validation: Any) -> pd.DataFrame:
    """Return a MONAI datalist as manifest rows, with the bundle's own label values."""
    known = {key: v for key, v in values["data"].items() if key in DataSettings.model_fields}
    data = check_section(DataSettings, "data", known)
    classes, channels, numbers = data.classes, data.channels, data.class_values
    if pretrained := values["training"].get("start_from"):
        trained = runs.trained_settings(find_run(pretrained)).data
        if classes in (None, trained.classes):
            classes, numbers = trained.classes, trained.class_values | numbers
        channels = channels or trained.channels
    named = data.model_copy(update={"classes": classes, "class_values": numbers}).mask_values()
    cell = {"classes": " ".join(f"{name}={value}" for name, value in named.items())}
    rows = []
    for entries, split, id_ in ((training, "", "train"), (validation, "val", "validate")):
        if isinstance(entries, list | tuple):
            entries = [cell | entry if isinstance(entry, dict) else entry for entry in entries]
        rows += datalist_rows(entries, split, (), channels or (), f"{id_}::dataset::data")
    return pd.DataFrame(rows)
