"""A trained `midnet` run, ready to classify scans."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from medisent.data.grid import NetworkGrid
from medisent.data.views import Framing, ScanViews
from medisent.inference.transforms import Scan
from medisent.inference.view_model import ViewModel
from medisent.io.volume import Volume


class Classification(NamedTuple):
    """The predicted class of a scan and of its slices.

    Attributes:
        name: Of the likeliest class.
        probabilities: Of each class. For a labelled class, those of the slice that is likeliest
            to show it; for an attribute, the mean over slices.
        slices: The index of each classified slice, along the scan's own slice axis.
        by_slice: `(slices, classes)`: their probabilities. A 4D scan's frames follow each other.
    """

    name: str
    probabilities: dict[str, float]
    slices: np.ndarray
    by_slice: np.ndarray


class ClassificationModel(ViewModel):
    """A trained `midnet` classifier."""

    DOES = "classify"
    WRITER = "medisent.apps.classification.writer:ClassificationWriter"
    EVALUATION = "medisent.apps.classification.evaluation:evaluate"

    @property
    def detects(self) -> bool:
        """Whether the model detects a labelled structure, as opposed to predicting an attribute."""
        return any(attribute.kind == "presence" for attribute in self.options.attributes or ())

    def framing(self, volume: Volume) -> Framing:
        """Return where to crop a scan. A detector's crops hold whole slices."""
        framing = super().framing(volume)
        if not self.detects or framing.on_label:
            return framing
        shape = NetworkGrid.of(volume, self.settings.data.spacing_mm or ()).shape
        return framing._replace(size=tuple(map(max, framing.size, shape)), slices=None)

    def classify(
        self, scan: Any, *, label: Scan | None = None, series: str | int | None = None
    ) -> Classification:
        """Classify a scan and each of its slices. `label` is only for `model.centred: label`."""
        return self.classified(self.views(scan, label, series))

    def classified(self, frames: Sequence[ScanViews]) -> Classification:
        """Classify a scan from the crops of each of its frames."""
        chances = torch.cat([self.apply(frame.images) for frame in frames]).softmax(1).numpy()
        whole = chances[chances[:, 1].argmax()] if self.detects else chances.mean(0)
        named = dict(zip(self.outputs, whole.tolist(), strict=True))
        slices = np.concatenate([frame.slices() for frame in frames])
        return Classification(self.outputs[whole.argmax()], named, slices, chances)
