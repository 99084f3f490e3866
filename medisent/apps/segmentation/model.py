"""A trained run, ready to segment scans."""

import itertools
import os
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.doubt import EXPECTED, mean_dice, signs_of
from medisent.apps.segmentation.review import REMOVED, Review
from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.apps.segmentation.soft import SoftMask, stacked
from medisent.bundle.settings import Settings
from medisent.data.loading import first_channel
from medisent.errors import ImageError, SettingsError
from medisent.io.objects import as_frames
from medisent.io.series import Series
from medisent.io.volume import Doubt, Volume
from medisent.networks.inference import Inferer, LogitsInferer, placed
from medisent.progress import track
from medisent.tasks.model import Model, Transform
from medisent.tasks.transforms import Scan, ToMaskd


class Segmenter(Model):
    """A model whose network gives class logits."""

    DOES = "segment"
    EVALUATION = "medisent.apps.segmentation.evaluation:evaluate"
    ENSEMBLE = "medisent.apps.segmentation.ensemble:Ensemble"
    #: What `synthetic_versions` gives, and so `inference.json` writes beside each mask.
    SYNTHETIC: ClassVar[tuple[str, ...]] = ()
    inferer: Inferer

    def __init__(self, folder: Path, settings: Settings, **parts: Any) -> None:
        super().__init__(folder, settings, **parts)
        self.options.check_classes(list(self.classes))
        if not isinstance(self.inferer, Inferer):
            self.inferer = self._giving_probabilities(self.inferer)
        self.review: Review = self.options.review()(folder, self.weights_sha256)

    def _giving_probabilities(self, inferer: Any) -> Inferer:
        """Wrap one of MONAI's inferers, which give logits and know nothing of slices."""
        takes_slices = hasattr(inferer, "spatial_dim")
        if takes_slices and inferer.spatial_dim != 2:
            raise SettingsError("The inferer must cut along the last axis. Give it spatial_dim: 2.")
        return LogitsInferer(inferer, by_slice=self.options.spatial_dims == 2 and not takes_slices)

    @classmethod
    def transforms(cls, settings: Settings) -> tuple[list[Transform], Transform]:
        """The postprocessing turns probabilities into a clean mask on the scan's grid."""
        model = settings.model
        assert isinstance(model, SegmentationSettings)
        cleaning = model.largest_component, model.each_class, model.organs, settings.data.classes
        return super().transforms(settings)[0], ToMaskd(*cleaning)

    def output_settings(self) -> list[object]:
        """Stored masks are known by these, so what is off adds nothing."""
        values = self.settings.values()["model"]
        on = [name for name in ("each_class", "read_tied") if values.get(name)]
        on += ["bfloat16"] * (values["precision"] == "bfloat16")
        return [values["largest_component"], *on, *values["organs"]]

    def writer_class(self) -> type[Any]:
        """The review says what goes beside the masks."""
        return pkgutil.resolve_name(self.review.WRITER)

    def series(self, given: Series = None) -> Series:
        """The review may know which scan of an exam is needed."""
        return self.review.series(given)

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
            scan: A path, a volume, or an image of MONAI, nibabel, SimpleITK or TorchIO. For a model
                with several `channels`, a list in their order.
            series: Which scan of a DICOM folder, as for `read_volume`. A cardiac model finds
                the short-axis cine by itself.
            modality: The scan's, for a model with an encoder for each. By default the target.
        """
        return self._segment(scan, series, modality, soft=None)

    def probabilities(
        self,
        scan: Scan | Sequence[Scan],
        *,
        series: str | int | None = None,
        modality: str | None = None,
    ) -> np.ndarray:
        """Return `(classes + 1, x, y, z[, t])` on the scan's grid, with the background first.

        The mask is the most probable class of each voxel, less what post-processing removes.
        """
        mask, frames = self.segment_softly(scan, series=series, modality=modality)
        return stacked(frames, mask)

    def segment_softly(
        self, scan: Any, *, series: Series = None, modality: str | None = None
    ) -> tuple[Volume, list[SoftMask]]:
        """Return the mask, and what each frame of it was made of."""
        frames: list[SoftMask] = []
        return self._segment(scan, series, modality, soft=frames), frames

    def _segment(
        self, scan: Any, series: Series, modality: str | None, *, soft: list[SoftMask] | None
    ) -> Volume:
        model = self.for_modality(modality)
        volumes = model.channels_of(scan, series)
        if not self.channels and not isinstance(scan, list | tuple | str | os.PathLike):
            volumes = [as_frames(volumes)]  # MONAI and TorchIO hold a cine's frames as channels
        source = first_channel(volumes)
        if len(volumes) != len(self.channels or [0]):
            raise ImageError(
                f"This model takes {' and '.join(self.channels or ['one image'])}, but was given "
                f"{len(volumes)}. Give several channels as a list, or as rows of a manifest."
            )
        if source.array.min() == source.array.max():
            raise ImageError("The scan is blank: all of its voxels are equal. Export it again.")
        array = np.empty((*source.array.shape[:3], source.frames), np.uint8, order="F")
        removed, removed_ml, doubts = [], 0.0, []
        for frame, (item, probabilities) in enumerate(model._segmented(volumes)):
            array[..., frame] = item["mask"].array
            removed.append(item.get("removed", 0.0))
            removed_ml = max(removed_ml, item.get("removed_ml", 0.0))
            if self.options.flags:
                doubts.append(self._doubt(item, probabilities))
            if soft is not None:
                soft.append(SoftMask(item["grid"], probabilities))
        array = array if source.array.ndim == 4 else array[..., 0]
        checks = {REMOVED: removed_ml} if removed_ml else {}
        mask = replace(source, array=array, classes=dict(self.classes), flags=(), checks=checks)
        if not self.options.flags:
            return mask
        mask = replace(mask, checks=checks | {EXPECTED: mean_dice(doubts)}, doubts=tuple(doubts))
        return self.review.flagged(model, volumes, mask, removed)

    def _doubt(self, item: dict[str, Any], probabilities: Tensor) -> Doubt:
        mask = item["grid"].orientation.apply(item["mask"].array)
        signs = signs_of(probabilities.numpy(), mask, self.classes)
        organs = self.classes if self.options.each_class else self.options.organs
        return self.review.calibration.doubt(signs, item["grid"], list(organs))

    def synthetic_versions(self, volume: Volume, modality: str) -> Sequence[Volume]:
        """Return what else the bundle makes of a scan, in the order of `SYNTHETIC`."""
        return ()

    def finish(self, item: dict[str, Any], output: Tensor) -> dict[str, Any]:
        """Run the postprocessing. Whatever it leaves in `pred` becomes the item's `mask`."""
        item = super().finish(item, output)
        if "postprocessing" not in self.edits:
            return item
        with self._running("postprocessing"):
            if "mask" not in item:  # it is still on the network's grid
                return ToMaskd()(item)
            if isinstance(item["pred"], Volume):
                return item
            labels, mask = np.asarray(item["pred"]), item["mask"]
            if labels.shape != (1, *mask.array.shape):
                raise ValueError("after ToMaskd, `pred` must keep its shape")
            if not np.isin(labels, [0, *self.classes.values()]).all():
                raise ValueError(f"`pred` must keep to the values of {self.classes}")
        return item | {"mask": replace(mask, array=labels[0].astype(np.uint8))}

    @torch.inference_mode()
    def _segmented(self, volumes: Sequence[Volume]) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Yield each frame's item after the postprocessing, and its probabilities before."""
        edited = "postprocessing" in self.edits  # another's transform may work in place
        frames = track(range(volumes[0].frames), "Segmenting frames")
        for item, probabilities in self.outputs(volumes, frames):
            finished = self.finish(item, probabilities.clone() if edited else probabilities)
            yield finished, probabilities

    def outputs(
        self, volumes: Sequence[Volume], frames: Iterable[int]
    ) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Yield each frame's item after the preprocessing, and its probabilities on that grid."""
        items, ahead = itertools.tee(self.prepare([v.at(n) for v in volumes]) for n in frames)
        images = (placed(item["image"], self.device) for item in ahead)
        outputs = self.inferer.frames(images, self.network)
        half = self.options.precision == "bfloat16"
        for item in items:
            with self._running("inferer"), torch.autocast(self.device.type, torch.bfloat16, half):
                probabilities = next(outputs).cpu()
            yield item, probabilities
