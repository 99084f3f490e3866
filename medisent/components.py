"""Building a config's entries without MONAI's parser, which is slow to import and runs any code.

An entry is MONAI's: `{_target_: monai.losses.DiceLoss, squared_pred: true}`. Within a section of
settings it is a description, whose key is `class`, so that MONAI's parser does not build it.
"""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from medisent.errors import MedisentError, SettingsError
from medisent.settings import is_plain

Entry = dict[str, Any]
TARGET, CLASS = "_target_", "class"
#: Where a name with no module is looked for.
HOMES = "networks.nets", "losses", "transforms", "inferers", "optimizers", "handlers", "metrics"
#: The packages whose classes of these kinds are built without `--trust`.
TRUSTED = "monai.", "torch.nn.", "torch.optim.", "torchio.", "medisent."
KINDS = {"Module", "Transform", "Inferer", "Optimizer", "LRScheduler", "Metric", "Section"}
#: Those of their classes that read or write files, or run other code by its name.
NEED_TRUST = re.compile(
    r"monai\.(apps|bundle|transforms\.io)\.|.*(TorchVision|CuCIM|TorchIO|Lambda)"
)
#: Arguments by which a network would download or unpickle weights.
FETCHING = re.compile(r"pre_?train|download|path$|url$")
#: The expressions that need no `--trust`: they only read attributes, or make a constant.
HARMLESS_EXPRESSION = re.compile(
    r"\$(@[\w:]+(\.[a-z]\w*)*(\.parameters\(\))?|torch\.tensor\(\[[-\d., e]*\]\)"
    r"|monai\.handlers\.from_engine\(\[[\w'\", ]*\]\))"
)
#: What MONAI's networks call the number of their outputs.
OUTPUTS = "out_channels", "out_classes", "num_classes"
#: A network's arguments that are filled in from the data.
FILLED = "spatial_dims", "in_channels", "img_size", *OUTPUTS
WORDS = {"true": True, "false": False, "null": None, "none": None}


def mapped(value: Any, change: Callable[[Any], Any], keys: Mapping[str, str] = {}) -> Any:
    """Return a copy of nested dicts and lists, with each leaf changed and some keys renamed."""
    if isinstance(value, Mapping):
        return {keys.get(key, key): mapped(item, change, keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(item, change, keys) for item in value]
    return change(value)


def nested(value: Any) -> Iterator[Any]:
    """Yield a value, and every value in its dicts and lists."""
    yield value
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from nested(item)


def as_entry(value: Any) -> Any:
    """Return descriptions as the entries that MONAI's parser builds."""
    return mapped(value, lambda leaf: leaf, {CLASS: TARGET})


def as_description(value: Any) -> Any:
    """Return entries as descriptions, which MONAI's parser leaves alone."""
    return mapped(value, lambda leaf: leaf, {TARGET: CLASS})


def lookup(config: Any, id_: str, default: Any = None) -> Any:
    """Return the raw value of an id such as `train::dataset`, if the config has it."""
    for part in id_.replace("#", "::").split("::"):
        if isinstance(config, list):
            config = dict(zip(map(str, range(len(config))), config, strict=True))
        if not isinstance(config, Mapping) or part not in config:
            return default
        config = config[part]
    return config


def with_references(value: Any, config: Mapping[str, Any], depth: int = 0) -> Any:
    """Return a value in which each `@id` is replaced by the config's value for that id."""
    if depth > 30:
        raise SettingsError(f"The config's references to {value} go in a circle. Correct them.")

    def resolved(leaf: Any) -> Any:
        found = lookup(config, leaf[1:], ...) if str(leaf).startswith("@") else ...
        return leaf if found is ... else with_references(found, config, depth + 1)

    return mapped(value, resolved)


def described(value: Any) -> dict[str, Any]:
    """Return a checked `_target_` entry, with numeric text converted to numbers."""
    value = {CLASS: value} if isinstance(value, str) else value
    if not is_description(value):
        raise ValueError(
            "describe it by a `_target_`, such as monai.losses.DiceLoss, and arguments"
        )
    arguments = {key: item for key, item in value.items() if key not in (TARGET, CLASS, "_desc_")}
    if special := [key for key in arguments if not re.fullmatch(r"[A-Za-z]\w*", str(key))]:
        raise ValueError(f"{special[0]!r} is no argument. Remove it")
    return {CLASS: _full_name(name_of(value))} | {k: plain(v) for k, v in arguments.items()}


Component = Annotated[dict[str, Any], BeforeValidator(described)]


def without_sizes(network: Mapping[str, Any]) -> dict[str, Any]:
    """Return a network's description without the arguments that the data decide."""
    return {name: value for name, value in network.items() if name not in FILLED}


def is_description(value: Any) -> bool:
    """Return whether a value names a class, as an entry or as a description."""
    return isinstance(value, Mapping) and (TARGET in value or CLASS in value)


def name_of(value: Any) -> str:
    """Return the name of the class of an entry or a description, or else an empty text."""
    return str(value.get(TARGET, value.get(CLASS))).strip() if is_description(value) else ""


def is_compose(value: Any) -> bool:
    """Return whether an entry is a `Compose` that only calls its transforms in turn."""
    is_named = name_of(value).rpartition(".")[2] == "Compose"
    return is_named and set(value) <= {TARGET, CLASS, "transforms", "map_items"}


def flattened(value: Any) -> list[Any]:
    """Return the steps of a transform's entry, however its lists and `Compose`s are nested."""
    if is_compose(value):
        return flattened(value.get("transforms", []))
    if isinstance(value, list):
        return [step for item in value for step in flattened(item)]
    return [] if value is None or lookup(value, "_disabled_") else [value]


def _full_name(name: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*", name):
        raise ValueError(f"{name!r} is not the name of a class")
    if "." in name:
        return name
    for home in HOMES:
        if hasattr(import_module(f"monai.{home}"), name):
            return f"monai.{home}.{name}"
    raise ValueError(f"MONAI has no {name!r}. Correct the name, or give it with its module")


def plain(value: Any) -> Any:
    """Return an argument as JSON can store it, with numeric text converted to numbers."""
    if is_description(value):
        return described(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, str) or (value and not is_plain(value)):
        raise ValueError(f"a run cannot store the argument {value!r}. Give numbers, text or lists")
    if re.fullmatch(r"[-+]?\d+", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return float(value)
    # `none` is also a value that MONAI's arguments take as text.
    return value if value == "none" else WORDS.get(value.lower(), value)


def find_class(description: Mapping[str, Any], place: str) -> Any:
    """Import the class that an entry names. `place` is the entry's id or setting, for messages."""
    try:
        return pkgutil.resolve_name(_full_name(name_of(description)))
    except (AttributeError, ImportError, ValueError) as error:
        raise SettingsError(
            f"{place}: {name_of(description)} cannot be imported ({error}). Correct the name, or "
            "install its package."
        ) from error


def parameters_of(description: Mapping[str, Any], place: str) -> set[str]:
    """Return the names of the arguments that an entry's class takes."""
    return set(inspect.signature(find_class(description, place)).parameters)


def build(entry: Any, place: str) -> Any:
    """Return an entry's object, with any entries among its arguments built first."""
    if isinstance(entry, list):
        return [build(item, place) for item in entry]
    if not is_description(entry):
        return entry
    kind, special = find_class(entry, place), (TARGET, CLASS, "_desc_", "_disabled_")
    arguments = {key: build(item, place) for key, item in entry.items() if key not in special}
    try:
        return kind(**arguments)
    except MedisentError:
        raise
    except Exception as error:  # another library's constructor raises many kinds
        raise SettingsError(
            f"{place}: {name_of(entry)} cannot be built ({error}). Correct its arguments."
        ) from error


def require_trust(values: Mapping[str, Any], *, trust: bool, home: Path | None = None) -> None:
    """Refuse entries that could run untrusted code, before any of them is imported.

    With `trust`, such classes are also looked for in the working directory and in `home`.
    """
    for place, value in values.items():
        for part in nested(value):
            if not _is_harmless(part, place):
                if not trust:
                    raise SettingsError(
                        f"{place} names {name_of(part) or part}, which may run other code or open "
                        "files. If you trust where it comes from, add --trust (in Python, "
                        "trust=True)."
                    )
                folders = {os.getcwd(), os.path.abspath(home or ".")}
                sys.path.extend(folder for folder in folders if folder not in sys.path)


def _is_harmless(value: Any, place: str) -> bool:
    if isinstance(value, str):
        return not value.startswith(("$", "%")) or bool(HARMLESS_EXPRESSION.fullmatch(value))
    if not is_description(value) or is_compose(value):
        return True
    name = name_of(value) if "." in name_of(value) else f"monai.{name_of(value)}"
    if not name.startswith(TRUSTED) or "._" in name or NEED_TRUST.match(name) or "_mode_" in value:
        return False
    kind = find_class(value, place)
    home = f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
    if not home.startswith(TRUSTED) or NEED_TRUST.match(home):
        return False
    signature = inspect.signature(kind)
    defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
    if any(given and FETCHING.search(key) for key, given in (defaults | dict(value)).items()):
        return False
    is_own_function = inspect.isfunction(kind) and home.startswith("medisent.")
    made = signature.return_annotation if is_own_function else kind
    return bool(KINDS & {base.__name__ for base in getattr(made, "__mro__", ())})
