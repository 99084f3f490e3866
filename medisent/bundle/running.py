"""Access to the config that MONAI is running, and checks for faults that MONAI would ignore."""

import inspect
import itertools
import os
import sys
from typing import Any, NamedTuple, TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow
from pydantic import TypeAdapter, ValidationError

from medisent.catalogue import ids
from medisent.catalogue.bundles import find_bundle
from medisent.errors import SettingsError, is_monai_command

Kind = TypeVar("Kind")
PATHS = ("manifest", "dataset_dir", "output_dir", "bundle_root", "recipe", "judge")


class Running(NamedTuple):
    """The config that `monai.bundle run` is executing.

    Attributes:
        workflow: None if a program only parses the config.
        typed: The ids that `monai.bundle run` was given. None if the config is not being run.
    """

    parser: ConfigParser
    workflow: ConfigWorkflow | None
    typed: list[str] | None

    def roots(self) -> list[str]:
        """Return the ids that MONAI resolves by itself, or that other programs ask for."""
        workflow = self.workflow
        named = [workflow.init_id, workflow.run_id, workflow.final_id] if workflow else []
        return [*filter(None, named), *["train::trainer", "train::loss"] * ("plan" in self.parser)]

    def file(self) -> dict[str, Any]:
        """Return the config as its file has it, before any second file or override."""
        config, folder = self.parser.get(), self.workflow and self.workflow.config_root_path
        return ids.shipped(find_bundle(config["bundle"]), config, folder)

    def check(self) -> None:
        """Refuse an id that nothing would read, and a path that MONAI's parser has altered."""
        if self.workflow:
            config = self.parser.get()
            ids.refuse_unread(find_bundle(config["bundle"]), config, self.roots())
            for key in PATHS:
                _check_path(key, config.get(key))


def running_config() -> Running:
    """Find the config on the stack, since MONAI hands its entries no reference to it.

    A run stores the entries that it trained with, and a misspelt id is refused. MONAI itself
    applies every override.
    """
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("monai.bundle"):
            found.setdefault(type(caller := frame.f_locals.get("self")).__name__, caller)
            if frame.f_code.co_name == "run" and "override" in frame.f_locals:
                found["typed"] = [id_.replace("#", "::") for id_ in frame.f_locals["override"]]
    workflow = next((each for each in found.values() if isinstance(each, ConfigWorkflow)), None)
    parser = workflow.parser if workflow else found.get("ConfigParser")
    if parser is None:
        raise SettingsError("This entry must be built from its bundle's whole config, by MONAI.")
    return Running(parser, workflow, found.get("typed"))


def typed_value(kind: type[Kind], name: str, value: Any) -> Kind:
    """Return an id's value. MONAI's command line leaves `false` as text, which counts as true."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise SettingsError(f"--{name} must be a {kind.__name__}, not {value!r}.") from None


def _check_path(key: str, value: Any) -> None:
    paths = value if key == "manifest" and isinstance(value, list | tuple) else [value]
    for path in paths:
        if not isinstance(path, str | os.PathLike | None):
            raise SettingsError(
                f"--{key} was read as {value!r}, not as a path. Start the path with ./"
            )
    # The command line cuts `run#2` to `run`, and the config turns what is left of a `#` into `::`.
    words = [word for arg in sys.argv[1:] * is_monai_command() for word in arg.split("=", 1)]
    typed = [b for a, b in itertools.pairwise(words) if a.replace("-", "_") == f"__{key}"]
    if any(isinstance(path, str) and ("#" in path or "::" in path) for path in [*paths, *typed]):
        raise SettingsError(
            f"--{key} contains '#', which MONAI reads as config syntax. Rename the file or "
            "folder, or use the `medisent` command, which takes any path."
        )
