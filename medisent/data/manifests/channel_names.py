"""The words in files' names that tell a subject's modalities and visits apart."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from medisent.data.manifests.datalist import plain_name

MODALITY = r"t[12](?:w|c|n|f|ce|gd|star)?|flair|dwi|adc|cine|lge|ct|pet|suv|mri?"
VISIT = (
    r"ed|es|(?:end[_-]?)?(?:dia|sy)stole|4d|sa|la|sax|lax|baseline|follow[_-]?up|pre|post"
    r"|(?:frame|phase|visit|session|tp|timepoint|run)[_-]?\d+|ses-[a-z0-9]+"
    r"|(?<=brats-[a-z]{3}-\d{5}-)\d{3}"
)
#: nnU-Net's number of a channel, at the end of a name.
NUMBER = re.compile(r"_(00\d\d)$")


def words_pattern(words: str) -> re.Pattern[str]:
    """Compile a pattern that finds one of the words in a name, with the mark before it."""
    return re.compile(rf"(?:^|[_. -]|(?<=\d))({words})(?=$|[_. -])", re.IGNORECASE)


#: A word of a name that gives a phase or a visit.
OF_A_VISIT = words_pattern(VISIT)


def names_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Compile a `words_pattern` for these names, in which the longest that fits wins."""
    return words_pattern("|".join(map(re.escape, sorted(names, key=len, reverse=True))))


def without(pattern: re.Pattern[str], name: str) -> str:
    """Return a name without the words of a pattern.

    Example:
        >>> without(words_pattern(MODALITY), "p01_T1ce_v2")
        'p01_v2'
    """
    return pattern.sub("", name).strip("_-. ")


def nnunet_channels(content: Mapping[str, Any]) -> dict[int, str]:
    """Return the name of each channel of an nnU-Net `dataset.json`, in the order of its numbers."""
    channels = content.get("channel_names") or content.get("modality")
    if not isinstance(channels, dict) or not all(str(number).isdigit() for number in channels):
        return {}
    names = dict(sorted((int(number), plain_name(str(name))) for number, name in channels.items()))
    if len(set(names.values())) < len(names):  # nnU-Net also names channels by their normalisation
        return {number: f"{name}_{number}" for number, name in names.items()}
    return names
