"""Settings that are worked out from the training scans and labels, each with its reason."""

from typing import Any, NamedTuple


class Choice(NamedTuple):
    """The value for a setting that the user left open, and why."""

    value: Any
    reason: str


#: By the settings' dotted names.
Choices = dict[str, Choice]
