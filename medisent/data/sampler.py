"""The interface between the trainer and a source of batches."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch


class Sampler(ABC):
    """Draws a method's batches from the random generators' states alone, so runs can resume."""

    @abstractmethod
    def draw(self, random: np.random.Generator, device: torch.device) -> Any:
        """Return one batch, a tuple of the method's own type, using torch's generator too."""

    def state_dict(self, *, finished: bool = False) -> dict[str, Any]:
        """Return plain values for a checkpoint. A `finished` run's must show no patient."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the sampler from `state_dict`."""
