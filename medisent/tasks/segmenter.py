"""A trained run, ready to segment scans."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medisent.errors import ImageError
from medisent.io.volume import Volume
from medisent.methods.settings import SegmentationSettings
from medisent.networks.munit import TARGET
from medisent.progress import track
from medisent.tasks.model import Model
from medisent.tasks.transforms import Scan, load_channels


class Segmenter(Model):
    """A model whose network gives class logits."""

    DOES = "segment", "a run of another bundle"

    @property
    def options(self) -> SegmentationSettings:
        """The `model` section."""
        assert isinstance(self.settings.model, SegmentationSettings)
        return self.settings.model

    def segment(
        self,
        scan: Scan | Sequence[Scan],
        *,
        series: str | int | None = None,
        modality: str | None = None,
    ) -> Volume:
        """Return the mask of a 3D or 4D scan, with the scan's shape, order and grid.

        Args:
            scan: A path or a volume. For a model with several `channels`, a list in their order.
            series: Which scan of a DICOM folder, as for `read_volume`.
            modality: The scan's, for a model with an encoder for each. By default the target.
        """
        model, volumes = self.expecting(modality, TARGET), load_channels(scan, series)
        source = volumes[0]
        if len(volumes) != len(self.channels or [0]):
            raise ImageError(
                f"This model takes {' and '.join(self.channels or ['one image'])}, but was given "
                f"{len(volumes)}. Give several channels as a list, or as rows of a manifest."
            )
        if source.array.min() == source.array.max():
            raise ImageError("The scan is blank: all of its voxels are equal. Export it again.")
        mask = np.empty((*source.array.shape[:3], source.frames), np.uint8, order="F")
        for frame in track(range(source.frames), "Segmenting frames"):
            mask[..., frame] = model.predict([volume.at(frame) for volume in volumes]).array
        array = mask if source.array.ndim == 4 else mask[..., 0]
        return replace(source, array=array, classes=dict(self.classes), flags=())
