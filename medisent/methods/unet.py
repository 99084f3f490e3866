"""The baseline: SDNet's encoder, with no content-style split."""

from collections.abc import Iterator

import torch

from medisent.data.batch import Batch
from medisent.data.settings import DataSettings
from medisent.losses.segmentation import dice_cross_entropy
from medisent.methods.base import Update
from medisent.methods.segmentation import Segmentation
from medisent.methods.settings import SegmentationSettings
from medisent.networks.unet import UNet


class UNetMethod(Segmentation):
    """Segments the image directly. By default it learns from the labels alone."""

    OUTPUT = "head"
    network: UNet

    def __init__(self, model: SegmentationSettings, data: DataSettings) -> None:
        super().__init__(model, data)
        self.network = self.encoder(1 + len(self.classes))

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Fit the labels."""
        logits, deep = self.network.tapped(torch.cat([batch.restyled, batch.image]))
        masks, first = logits.float().softmax(1), batch.unlabelled
        truth = batch.label[first:], batch.annotated[first:]
        terms = {"segmentation": dice_cross_entropy(masks[len(batch.restyled) + first :], *truth)}
        yield Update("network", terms | self.shared_terms(batch, masks, deep, progress))
