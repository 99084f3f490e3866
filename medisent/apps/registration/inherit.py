"""Taking a trained translator over from another run."""

from pathlib import Path

from torch import nn

from medisent.apps.translation.settings import ARCHITECTURE, TranslatorSettings
from medisent.catalogue.bundles import Layer
from medisent.catalogue.settings import Settings, check_settings
from medisent.data.settings import DataSettings
from medisent.engine.weights import load_tensors, load_weights
from medisent.errors import RunError, SettingsError
from medisent.networks.munit import Translator
from medisent.runs import folder as runs

#: The `data` settings that decide what a translator has seen.
PREPARATION = ("spacing_mm", "normalisation", "percentiles", "window", "channel_windows")
PREFIX = "translator."


def _settings(run: str) -> Settings:
    settings = runs.trained_settings(Path(run).expanduser())
    name = settings.bundle.name
    if not isinstance(settings.model, TranslatorSettings):
        raise RunError(f"{run} is a {name} run, which has no translator. Give a munit run.")
    return settings


def inherited_layer(run: str, given: Settings) -> Layer:
    """Return the settings that the run's translator brings along."""
    values, data = _settings(run).values(), given.data
    trained = [values["data"][key] for key in ("source", "target")]
    if unknown := {data.source, data.target} - {None, *trained}:
        raise SettingsError(
            f"{run} translates between {' and '.join(trained)}, not {unknown.pop()}. Correct "
            "data.source and data.target, or leave model.translator unset to train one."
        )
    defaults = check_settings(given.bundle).values()
    layer: Layer = {"model": {}, "data": {}}
    for name, keys in (("model", ARCHITECTURE), ("data", PREPARATION)):
        for key in keys:
            if given.values()[name][key] not in (defaults[name][key], values[name][key]):
                raise SettingsError(
                    f"The translator in {run} needs {name}.{key} to be {values[name][key]}. "
                    "Leave that unset, or leave model.translator unset to train one."
                )
            layer[name][key] = values[name][key]
    swapped = data.source == trained[1] or data.target == trained[0]
    layer["data"] |= dict(zip(("source", "target"), trained[:: 1 - 2 * swapped], strict=True))
    layer["data"]["patch_size"] = data.patch_size or values["data"]["patch_size"]
    return layer


def load_translator(run: str, network: nn.Module, data: DataSettings) -> None:
    """Put the run's weights into the network's translator, whichever way round it was trained."""
    path, translator = Path(run).expanduser() / runs.WEIGHTS, network.translator
    assert isinstance(translator, Translator)
    weights = {
        k.removeprefix(PREFIX): v for k, v in load_tensors(path).items() if k.startswith(PREFIX)
    }
    load_weights(translator, weights, path)
    if _settings(run).data.source != data.source:
        translator.swap_sides()
