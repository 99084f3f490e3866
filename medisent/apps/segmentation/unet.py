"""The baseline: SDNet's encoder, with no content-style split."""

from collections.abc import Iterator

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.apps.segmentation.settings import DeepSettings
from medisent.engine.method import ClassAxis, Update
from medisent.networks.blocks import main_output
from medisent.networks.unet import Encoded, UNet


class UNetMethod(SegmentationMethod):
    """Trains a plain U-Net, by default on the labelled scans alone."""

    Settings = DeepSettings
    BFLOAT16_ON_CPU = True

    def class_axes(self) -> dict[str, ClassAxis]:
        """Return the class axes of the network's output layer, where the background is first."""
        return self.encoder_axes(self.network, first=1)

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Yield the segmentation losses of a batch."""
        images = batch.all_images()
        if isinstance(self.network, UNet):
            encoded = self.network.with_features(images)
        else:
            encoded = Encoded(logits := main_output(self.network(images), images), [logits])
        masks = encoded.logits.float().softmax(1)
        terms = {"segmentation": self.supervised_loss(batch, batch.of_patches(masks))}
        terms |= self.deep_terms(self.network, encoded.rows(batch.patches), batch)
        yield Update(
            "network", terms | self.shared_terms(batch, masks, encoded.bottleneck, progress)
        )
