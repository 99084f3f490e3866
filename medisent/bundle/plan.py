"""The `plan` of `train.json`, and the configs' `initialize` and `run`."""

import json
from typing import Any

from monai.bundle import ConfigParser

from medisent.bundle.overrides import (
    WRITTEN,
    Overrides,
    evaluated,
    literal,
    restore_network,
    take_over_schedule_handlers,
)
from medisent.bundle.running import running_config
from medisent.catalogue import ids
from medisent.catalogue.bundles import PARTS, SECTIONS, find_bundle
from medisent.catalogue.configs import PLANNED, layer_of, leaves
from medisent.catalogue.settings import check_settings
from medisent.components import TARGET, as_description, lookup, plain
from medisent.engine.trainer import Trainer
from medisent.errors import SettingsError, as_one_message
from medisent.runs.session import Session


class Plan(Session):
    """Checks the data, and chooses the settings that are left open. Without data, uses defaults."""

    @as_one_message
    def __init__(self, **arguments: Any) -> None:
        (running := running_config()).check()  # a config may have an `initialize` of its own
        super().__init__(**Overrides(running, **arguments).for_session())
        config, settings = running.parser.get(), self.request.settings
        if settings.parts != layer_of(settings.bundle, config)[PARTS]:
            raise SettingsError(
                "This config's entries are not complete. Add $bundle.initialize() to `initialize`."
            )
        for id_, entry in settings.own_parts().items():
            ids.refuse_unknown_arguments(entry, id_)
        self.prepare()
        planned = self.settings.network_def()
        for id_, value in leaves(evaluated(config, "network_def")):
            needed = lookup(planned, id_, ...)
            is_named = id_.endswith(TARGET) and str(needed).endswith(f".{value}")
            if not (str(value).startswith(PLANNED) or is_named or plain(value) == needed):
                lacks = "no such argument" if needed is ... else needed
                raise SettingsError(
                    f"network_def::{id_} is {value}, but the data and the settings need {lacks}. "
                    "Leave it as the bundle has it, and change the settings of `model` or `data`."
                )


@as_one_message
def initialize() -> None:
    """Check the config that is being run, and complete its entries. It reads no scan.

    MONAI builds every entry. What a recipe, a shorthand, or a run to resume or to fine-tune means
    for the entries is written into the config here, before MONAI builds them.
    """
    (running := running_config()).check()
    config = running.parser.get()
    config |= {name: as_description(config[name]) for name in SECTIONS if name in config}
    bundle = find_bundle(config["bundle"])
    if "plan" in config and WRITTEN not in vars(running.parser):
        take_over_schedule_handlers(config)
        arguments = {key: value for key, value in config["plan"].items() if key[0] != "_"}
        parsed = ConfigParser(config | {"plan": arguments}).get_parsed_content("plan")
        overrides = Overrides(running, **json.loads(json.dumps(parsed, default=_as_json)))
        overrides.write(Session(**overrides.for_session()).request.settings)
        vars(running.parser)[WRITTEN] = True
    elif "plan" not in config:
        check_settings(bundle, literal({name: config[name] for name in ("model", "data")}))
        restore_network(running)
    read = {id_.split("::")[0] for id_ in ids.reached_from(config, running.roots())}
    for id_ in config.keys() - read - ids.usual_ids(bundle) - set(ids.OF_MONAI):
        del config[id_]  # its value now stands in the entries that referred to it
    running.parser.parse(reset=True)
    if not (config.get("output_dir") or lookup(config, "train::dataset::data")):
        running.parser.get_parsed_content("network_def").eval()  # for `monai.bundle.load`


def _as_json(value: Any) -> Any:
    return dict(value.items()) if hasattr(value, "items") else str(value)


@as_one_message
def train(plan: Session, trainer: Trainer) -> None:
    """Train to the end of the budget, and write the run's report."""
    plan.run(trainer)
