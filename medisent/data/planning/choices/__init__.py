"""Settings that are worked out from the training scans and labels, each with its reason."""

from typing import Any, NamedTuple


class Choice(NamedTuple):
    """The value for a setting that the user left open, and why.

    A choice is `provisional` if the scans allow another value too, so that a longer budget or a
    pretrained run may change the choice.
    """

    value: Any
    reason: str
    provisional: bool = False


#: By the settings' dotted names.
Choices = dict[str, Choice]
