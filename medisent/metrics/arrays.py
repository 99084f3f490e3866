"""Taking arrays and tensors alike as a metric's input."""

from typing import Any

import numpy as np

from medisent.errors import MedisentError


def as_array(values: Any) -> np.ndarray:
    """Return a NumPy array of an array, a list, or a tensor on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def paired_samples(a: Any, b: Any, *, least: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two finite `(n, ...)` arrays with the same n, which is at least `least`."""
    a, b = np.atleast_1d(as_array(a)), np.atleast_1d(as_array(b))
    if len(a) != len(b) or len(a) < least:
        raise MedisentError(
            f"The two inputs have {len(a)} and {len(b)} samples along their first axes. "
            f"They need the same number, and at least {least}."
        )
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise MedisentError("An input holds NaN or infinite values. Remove those samples.")
    return a, b
