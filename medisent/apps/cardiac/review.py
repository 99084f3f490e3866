"""Quality control of a cardiac mask, without a reference label."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from medisent.apps.cardiac.appearance import StyleRange, appearance_flags, heart_style, restyled
from medisent.apps.cardiac.checks import RESTYLED, STYLE, removal_flags, shape_flags
from medisent.apps.cardiac.choosing import SHORT_AXIS_WORDS, choose_cine
from medisent.apps.cardiac.coverage import exam_flags
from medisent.apps.cardiac.measures import find_phases, volume_curves
from medisent.apps.cardiac.styles import write_style_range
from medisent.apps.segmentation.doubt import EXPECTED
from medisent.apps.segmentation.model import Segmenter
from medisent.apps.segmentation.review import Review
from medisent.data.cache import Case
from medisent.data.settings import DataSettings
from medisent.io.series import Series
from medisent.io.volume import Volume
from medisent.metrics.segmentation import dice
from medisent.networks.fast import surround
from medisent.networks.sdnet import SDNet
from medisent.runs import folder as runs

#: How many voxels around the heart are segmented again in another style.
CONTEXT = 24


class CardiacReview(Review):
    """Flags a mask that does not look like a heart, and a scan unlike the training scans."""

    WRITER = "medisent.apps.cardiac.writer:CardiacWriter"
    SUPPLEMENTS = ("medisent.apps.cardiac.evaluation:CardiacAgreement",)

    def __init__(self, folder: Path, weights_sha256: str) -> None:
        super().__init__(folder, weights_sha256)
        self.styles = runs.read_fitted(folder / runs.STYLES, StyleRange, weights_sha256)

    @staticmethod
    def prepare(
        folder: Path, network: nn.Module, data: DataSettings, cases: Sequence[Case]
    ) -> None:
        """Store the range of the training scans' styles."""
        write_style_range(folder, network, data, cases)

    @staticmethod
    def series(given: Series) -> Series:
        """Return the chooser of an exam's short-axis cine, unless another series is named."""
        return choose_cine if given is None or str(given).lower() in SHORT_AXIS_WORDS else given

    def flagged(
        self, model: Segmenter, channels: Sequence[Volume], mask: Volume, removed: Sequence[float]
    ) -> Volume:
        """Return the mask with its flags and checks."""
        checks = mask.checks | self._checks(model, channels, mask)
        flags = (
            *mask.flags,
            *exam_flags(mask),
            *shape_flags(mask),
            *removal_flags(removed),
            *appearance_flags(checks),
            *self.calibration.flags(checks[EXPECTED]),
        )
        return replace(mask, flags=flags, checks=checks)

    @torch.inference_mode()
    def _checks(
        self, model: Segmenter, volumes: Sequence[Volume], mask: Volume
    ) -> dict[str, float]:
        """Return the style's distance from the training styles, and the Dice after restyling.

        Both are taken near the heart; in a cine at end systole, where most masks fail.
        """
        frame = (find_phases(volume_curves(mask)) or (0, 0))[1]
        item = model.prepare([volume.at(frame) for volume in volumes])
        first_mask = mask.at(frame).array
        image, heart = item["image"], item["grid"].label((first_mask > 0).astype(np.uint8)) > 0
        if (box := surround(heart, CONTEXT)) is None:
            return {}
        checks, data = {}, model.settings.data
        if self.styles and isinstance(model.network, SDNet):
            style = heart_style(model.network, image.numpy(), heart, data.patch_size or ())
            checks[STYLE] = self.styles.distance(style)

        def segment(images: Tensor) -> Tensor:
            return model.options.windows(flips=False)(images, model.network)

        box = box if model.options.is_local else (slice(None), slice(None))
        part = restyled(image[None, :, *box], segment, mirror=bool(data.mirror))[0].cpu()
        whole = part.new_zeros(len(part), *heart.shape)
        whole[0], whole[:, *box] = 1, part
        other = model.finish(item, whole)["mask"].array
        scores = [dice(first_mask == value, other == value) for value in model.classes.values()]
        return checks | {RESTYLED: float(np.nanmean(scores))}
