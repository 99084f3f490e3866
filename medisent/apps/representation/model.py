"""A trained `vae` or `infogan` run, ready to encode scans."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medisent.data.views import ScanViews
from medisent.errors import RunError
from medisent.inference.transforms import Scan
from medisent.inference.view_model import ViewModel
from medisent.metrics.arrays import as_array


class RepresentationModel(ViewModel):
    """A `vae` or an `infogan` run."""

    DOES = "encode"
    WRITER = "medisent.apps.representation.writer:CodeWriter"
    EVALUATION = "medisent.apps.representation.evaluation:evaluate"
    EXPLANATION = "medisent.apps.representation.explanation:explain"
    #: The function that gives the findings of both.
    ASSESSMENT = "medisent.apps.representation.evaluation:assess"

    def encode(
        self, scan: Any, *, label: Scan | None = None, series: str | int | None = None
    ) -> np.ndarray:
        """Return `(views, dimensions)`: a code for each slice and frame, or for a 3D view."""
        return self.codes_of(self.views(scan, label, series))

    def codes_of(self, frames: Sequence[ScanViews]) -> np.ndarray:
        """Return the same, given the views of each frame."""
        return self.apply(torch.cat([frame.images for frame in frames])).numpy()

    @property
    def has_decoder(self) -> bool:
        """Whether it can draw an image of a code."""
        return hasattr(self.network, "decode")

    def needs_decoder(self) -> None:
        """Refuse a run that cannot."""
        if not self.has_decoder:
            raise RunError("An ip_irm run has no decoder. Train with another model.objective.")

    @torch.inference_mode()
    def decode(self, codes: Any) -> np.ndarray:
        """Return the normalised views `(n, C, *size)` of codes `(n, dimensions)`."""
        self.needs_decoder()
        return self._network.decode(self._codes(codes)).cpu().numpy()

    @torch.inference_mode()
    def intervene(self, codes: Any, concept: str, value: float) -> np.ndarray:
        """Set a supervised concept, in deviations from its mean, and let its effects follow."""
        if concept not in (concepts := self.outputs[: len(self.options.names())]):
            raise RunError(
                f"This run's concepts are {', '.join(concepts) or 'none'}, not {concept!r}."
            )
        changed = self._network.intervene(self._codes(codes), concepts.index(concept), value)
        return changed.cpu().numpy()

    def progression(self, codes: Any) -> np.ndarray:
        """Return how far along the direction of change over time each code lies."""
        if not hasattr(self.network, "direction"):
            raise RunError(
                "This run has learnt no direction of change over time. Train a run with "
                "model.time set."
            )
        direction = self._network.direction
        return (
            (self._codes(codes)[:, : len(direction)] @ direction / direction.norm()).cpu().numpy()
        )

    @property
    def _network(self) -> Any:
        return self.network

    def _codes(self, codes: Any) -> Tensor:
        if (array := np.atleast_2d(as_array(codes))).shape[1:] != (count := len(self.outputs),):
            raise RunError(f"This run's codes have the shape (n, {count}), not {array.shape}.")
        return torch.tensor(array, dtype=torch.float32, device=self.device)
