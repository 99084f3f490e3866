"""Keeping what a header says about the patient out of messages and logs."""

import logging
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()
_DATE_OR_NUMBER = re.compile(r"\d{1,4}[./-]\d{1,2}[./-]\d{1,4}|\d{6,}")


@contextmanager
def silenced() -> Iterator[None]:
    """Mute pydicom and highdicom, whose warnings and logs quote names, dates and UIDs."""
    loggers = [logging.getLogger(name) for name in ("pydicom", "highdicom")]
    with _LOCK, warnings.catch_warnings(action="ignore"):
        levels = [logger.level for logger in loggers]
        for logger in loggers:
            logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def scrub(description: str, identifiers: Iterable[str]) -> str:
    """Remove dates, long numbers and every word of the identifiers from free text.

    Example:
        >>> scrub("cine SA Doe 2021-03-04", ["DOE^JANE"])
        'cine SA * *'
    """
    words = {word for text in identifiers for word in re.findall(r"[^\W_]{2,}", text)}
    description = _DATE_OR_NUMBER.sub("*", description)
    for word in sorted(words, key=len, reverse=True):
        description = re.sub(re.escape(word), "*", description, flags=re.IGNORECASE)
    return "".join(filter(str.isprintable, description))
