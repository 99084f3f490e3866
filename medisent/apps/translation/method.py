"""Segmenting a modality that has no labels, through a translator from one that has."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.apps.translation.critics import Critics
from medisent.apps.translation.sampler import MUNITBatch, MUNITSampler
from medisent.apps.translation.settings import MUNITSettings
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.method import Update
from medisent.networks.munit import MUNIT, SOURCE, TARGET


def _sides_of(batch: Batch) -> Tensor:
    """Return the side of each of `all_images`. Patches with no true label are of the target."""
    numbers = torch.arange(len(batch.image), device=batch.image.device)
    sides = torch.where(numbers < batch.unlabelled + batch.pseudo_labelled, TARGET, SOURCE)
    return torch.cat([sides[: len(batch.restyled)], sides])


class MUNITMethod(SegmentationMethod):
    """Trains the translator and the segmentor in one step, so labels hold translations true."""

    Settings = MUNITSettings
    MODEL = "medisent.apps.translation.model:MUNITModel"
    STYLE = (
        "translator.style_encoders", "translator.decoders", "translator.style_means",
        "translator.style_squares",
    )  # fmt: skip
    model: MUNITSettings
    network: MUNIT

    def __init__(self, model: MUNITSettings, data: DataSettings, network: MUNIT) -> None:
        super().__init__(model, data, network)
        self.critics = Critics(model)

    @property
    def reads_unlabelled(self) -> bool:
        """Return True, since the translator learns from the unlabelled target scans."""
        return True

    def sampler(self, plan: Plan, cache: Path, batch_size: int) -> MUNITSampler:
        """Return the sampler of training patches."""
        return MUNITSampler(
            self.training_cases(plan, cache),
            self.augmentation,
            translated=self.model.translated,
            batch_size=batch_size,
            streams=self.streams,
        )

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules of each optimizer update; the critics have their own update."""
        return super().groups() | {"critics": [self.critics]}

    def segmentor(self, *, labelled: bool) -> Callable[[Tensor], Tensor]:
        """Return the function that segments source scans if `labelled`, and else target scans."""
        return self.network.of_side(SOURCE if labelled else TARGET)

    def step(self, batch: MUNITBatch, progress: float) -> Iterator[Update]:
        """Fit the labels on source patches and on their translations, and then the critics."""
        patches, unpaired = batch
        translation = self.critics.translate(self.network.translator, unpaired)
        source_count = len(unpaired.label)
        translations = self.augmentation.stain(translation.images[:source_count], unpaired.label)
        sides = torch.cat([_sides_of(patches), unpaired.side.new_full([source_count], TARGET)])
        images = torch.cat([patches.all_images(), translations])
        logits, bottleneck = self.network.with_bottleneck(images, sides)
        masks, translated_masks = logits.float().softmax(1).tensor_split([-source_count])
        terms = {
            "segmentation": self.supervised_loss(patches, patches.of_patches(masks)),
            "task": self.mask_loss(translated_masks, unpaired.label, unpaired.annotated),
        }
        terms |= translation.terms | self.shared_terms(patches, masks, bottleneck, progress)
        yield Update("network", terms)
        yield self.critics.update(unpaired, translation)
