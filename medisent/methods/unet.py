"""The baseline: SDNet's encoder, trained on the labels alone."""

from collections.abc import Iterator

from medisent.data.patches import Batch
from medisent.data.settings import DataSettings
from medisent.losses.segmentation import dice_cross_entropy
from medisent.methods.base import Update
from medisent.methods.segmentation import Segmentation, SegmentationSettings


class UNetMethod(Segmentation):
    """Supervised segmentation."""

    def __init__(self, model: SegmentationSettings, data: DataSettings) -> None:
        super().__init__(model, data)
        self.network = self.encoder(1 + len(self.classes))

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Fit the labels."""
        masks = self.network(batch.image).float().softmax(1)
        loss = dice_cross_entropy(masks, batch.label, batch.annotated)
        yield Update("network", {"segmentation": loss})
