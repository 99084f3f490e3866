"""The errors and warnings that medisent raises on purpose."""

import difflib
import functools
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class MedisentError(ValueError):
    """Bad input or usage. The message names the place, the cause and the remedy."""


class ImageError(MedisentError):
    """A scan or label that cannot be read without guessing."""


class ManifestError(MedisentError):
    """A manifest that is malformed, or that contradicts itself or its files."""


class SettingsError(MedisentError):
    """An unknown setting, recipe or bundle, or a value out of range."""


class RunError(MedisentError):
    """A run folder that cannot be loaded, resumed or trained any further."""


class OutputError(MedisentError):
    """An output that exists already or cannot be written."""


class MedisentWarning(UserWarning):
    """Input was repaired, or an assumption was made, in a way that the user should know of."""


def require_extra(what: str, extra: str, *modules: str) -> None:
    """Refuse, unless these modules of an optional extra are installed."""
    if not all(map(find_spec, modules)):
        raise SettingsError(
            f"{what} needs packages that are not installed. In medisent's folder, run: "
            f"pip install -c constraints.txt '.[{extra}]'"
        )


def unwrapped(error: BaseException) -> BaseException:
    """Return the medisent error that MONAI has wrapped, or else the given error."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, MedisentError):
        cause = cause.__cause__
    return cause or error


def is_monai_command() -> bool:
    """Return whether this process is `python -m monai.bundle`."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec is not None and spec.name == "monai.bundle.__main__"


def as_one_message(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under `python -m monai.bundle`, end with one message in place of MONAI's tracebacks."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except MedisentError as error:
            if not is_monai_command():
                raise
            sys.stderr.write(f"Error: {error}\n")
            raise SystemExit(2) from None

    return guarded


def suggest(name: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice nearest to a misspelt name, or lists them all.

    Example:
        >>> suggest("minuts", ["minutes", "steps"])
        "Did you mean 'minutes'?"
    """
    options = sorted(choices)
    nearest = difflib.get_close_matches(str(name).lower(), options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(options)}."
