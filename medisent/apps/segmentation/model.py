"""A trained run, ready to segment scans."""

import copy
import itertools
import logging
import math
import os
import pkgutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from medisent.apps.segmentation.doubt import EXPECTED, SlabSigns, mean_dice, signs_of
from medisent.apps.segmentation.review import REMOVED, UNCALIBRATED, Review
from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.apps.segmentation.soft import SoftMask, stacked
from medisent.catalogue.settings import Settings
from medisent.data.augmentation.adapter import is_geometric
from medisent.data.grid import NetworkGrid
from medisent.data.loading import first_channel, is_absent
from medisent.data.orientation import Orientation
from medisent.data.planning.profile import Profile
from medisent.data.units import units_of
from medisent.engine.devices import autocast, keep_small_maps_in_float32, uses_bfloat16
from medisent.errors import ImageError, SettingsError
from medisent.inference.model import Model
from medisent.inference.transforms import Scan, ToMaskd, removal
from medisent.io.objects import as_frames
from medisent.io.series import Series
from medisent.io.volume import Doubt, Volume, frame_digests, voxel_ml
from medisent.networks.inference import Inferer, LogitsInferer, placed
from medisent.progress import Progress, track
from medisent.runs import folder as runs

logger = logging.getLogger(__name__)

#: A frame with more class probabilities on the network's grid is segmented in slabs.
MOST_PROBABILITIES = 2**26
#: If post-processing removes a larger share of such a mask, the network runs again, for the
#: expected Dice of what is left.
MOST_REMOVED = 0.01


class Segmenter(Model):
    """A trained segmentation model, whose network gives class logits.

    Attributes:
        profile: What it was trained on. A run that has stored none has what its settings tell.
    """

    DOES = "segment"
    EVALUATION = "medisent.apps.segmentation.evaluation:evaluate"
    ENSEMBLE = "medisent.apps.segmentation.ensemble:Ensemble"
    #: What `synthetic_versions` gives, and so `inference.json` writes beside each mask.
    SYNTHETIC: ClassVar[tuple[str, ...]] = ()
    inferer: Inferer

    def __init__(self, folder: Path, settings: Settings, **parts: Any) -> None:
        # What post-processing does is for its entry to say, whatever the settings are.
        steps = getattr(parts["postprocessing"], "transforms", [parts["postprocessing"]])
        cleanup = next((step for step in steps if isinstance(step, ToMaskd)), ToMaskd())
        settings = settings._replace(model=settings.model.model_copy(update=cleanup.settings))
        super().__init__(folder, settings, **parts)
        if is_geometric(self.preprocessing) and not is_geometric(self.postprocessing):
            raise SettingsError(
                "The config's preprocessing moves or crops the scan, so the mask would not lie on "
                "it. Remove that step: medisent orients and resamples each scan itself."
            )
        self.options.check_classes(list(self.classes))
        if not isinstance(self.inferer, Inferer):
            self.inferer = self._giving_probabilities(self.inferer)
        self.review: Review = self.options.review()(folder, self.weights_sha256)
        implied = Profile.implied(settings.data, is_cine=self.options.cardiac)
        self.profile = runs.read_profile(folder) or implied
        self._said: set[str] = set()

    def _giving_probabilities(self, inferer: Any) -> Inferer:
        """Wrap a MONAI inferer, so that it gives probabilities, and runs a 2D network by slices."""
        takes_slices = hasattr(inferer, "spatial_dim")
        if takes_slices and inferer.spatial_dim != 2:
            raise SettingsError("The inferer must cut along the last axis. Give it spatial_dim: 2.")
        return LogitsInferer(inferer, by_slice=self.options.spatial_dims == 2 and not takes_slices)

    def output_settings(self) -> list[object]:
        """Return the settings that change masks. A results folder knows its masks by these."""
        values = self.settings.values()["model"]
        on = [name for name in ("each_class", "read_tied") if values.get(name)]
        on += ["bfloat16"] * (values["precision"] == "bfloat16")
        on += [repr(self.classes)] * (self.classes != self.indices)
        return [values["largest_component"], *on, *values["organs"]]

    def writer_class(self) -> type[Any]:
        """Return the class that writes this model's masks and their companion files."""
        return pkgutil.resolve_name(self.review.WRITER)

    @property
    def options(self) -> SegmentationSettings:
        """The `model` section."""
        assert isinstance(self.settings.model, SegmentationSettings)
        return self.settings.model

    @property
    def mask_type(self) -> np.dtype[Any]:
        """The smallest unsigned type that holds every class's value."""
        return np.min_scalar_type(max(self.classes.values(), default=0))

    def segment(
        self,
        scan: Scan | Sequence[Scan] | Mapping[str, Scan],
        *,
        series: str | int | None = None,
        modality: str | None = None,
    ) -> Volume:
        """Return the mask of a 3D or 4D scan, with the scan's shape, order and grid.

        Args:
            scan: A path, a volume, or an image of MONAI, nibabel, SimpleITK or TorchIO. For a model
                with several `channels`, a list in their order, a dict by their names, or one
                image with a vector in each voxel.
            series: Which scan of a DICOM folder, as for `read_volume`. A cardiac model finds
                the short-axis cine by itself.
            modality: The scan's, such as `ct`, if no DICOM header says. A model with an encoder
                for each modality takes its target by default.

        Raises:
            ImageError: The scan is of another kind, or in other units, than the training scans.
        """
        return self._segment(scan, series, modality, soft=None)

    def probabilities(
        self,
        scan: Scan | Sequence[Scan] | Mapping[str, Scan],
        *,
        series: str | int | None = None,
        modality: str | None = None,
    ) -> np.ndarray:
        """Return `(classes + 1, x, y, z[, t])` on the scan's grid, in the order of `classes`.

        The background comes first. The mask is the most probable class of each voxel, less what
        post-processing removes.
        """
        mask, frames = self.segment_softly(scan, series=series, modality=modality)
        return stacked(frames, mask)

    def segment_softly(
        self, scan: Any, *, series: Series = None, modality: str | None = None
    ) -> tuple[Volume, list[SoftMask]]:
        """Return a scan's mask, and the class probabilities of each of its frames."""
        frames: list[SoftMask] = []
        return self._segment(scan, series, modality, soft=frames), frames

    def _segment(
        self, scan: Any, series: Series, modality: str | None, *, soft: list[SoftMask] | None
    ) -> Volume:
        model = self.for_modality(modality)
        volumes = model.channels_of(scan, series)
        if not self.channels and not isinstance(scan, list | tuple | str | os.PathLike):
            volumes = [as_frames(volumes)]  # MONAI and TorchIO hold a cine's frames as channels
        if modality and len(volumes) == 1:
            volumes = [replace(volumes[0], modality=str(modality))]
        source = first_channel(volumes)
        if len(volumes) != len(self.channels or [0]):
            raise ImageError(
                f"This model takes {' and '.join(self.channels or ['one image'])}, but was given "
                f"{len(volumes)}. Give the channels as rows of a manifest, as files that are named "
                "after them, or in Python as a list or a dict."
            )
        if source.array.min() == source.array.max():
            raise ImageError("The scan is blank: all of its voxels are equal. Export it again.")
        flags = self.check_scan(volumes)
        array = np.empty((*source.array.shape[:3], source.frames), self.mask_type, order="F")
        removed, removed_ml, doubts = [], 0.0, []
        in_slabs = soft is None and "postprocessing" not in self.edits and model._is_large(source)
        items = model._segmented_in_slabs(volumes) if in_slabs else model._segmented(volumes, soft)
        for frame, item in enumerate(items):
            array[..., frame] = item["mask"].array
            removed.append(item.get("removed", 0.0))
            removed_ml = max(removed_ml, item.get("removed_ml", 0.0))
            if self.options.flags:
                doubts.append(self._doubt(item))
        array = array if source.array.ndim == 4 else array[..., 0]
        checks = {REMOVED: removed_ml} if removed_ml else {}
        mask = replace(source, array=array, classes=dict(self.classes), flags=(), checks=checks)
        mask = replace(mask, predicted=tuple(frame_digests(mask)))
        if not self.options.flags:
            return mask
        checks |= {EXPECTED: mean_dice(doubts)} | self._calibration_check()
        mask = replace(mask, flags=tuple(flags), checks=checks, doubts=tuple(doubts))
        return self.review.flagged(model, volumes, mask, removed)

    def check_scan(self, channels: Sequence[Volume]) -> list[str]:
        """Compare a scan with the training data: refuse another kind or unit, and flag outliers."""
        data, spacing_mm = self.settings.data, Orientation.of(channels[0]).spacing_mm
        units = [None if is_absent(each) else units_of(each, suv=data.suv) for each in channels]
        for index, found in enumerate(units):
            if found and found.fault and data.of_channel(index).normalisation == "window":
                raise ImageError(found.fault)
        if not (causes := self.profile.contradictions(units, data)):
            return self.profile.scan_flags(units, spacing_mm, data)
        if not self.options.any_scan:
            raise ImageError(
                f"{' '.join(causes)} To segment it all the same, --set model.any_scan=true."
            )
        return [f"Unsuitable scan: {cause[0].lower()}{cause[1:]}" for cause in causes]

    def size_flags(self, mask: Volume) -> list[str]:
        """Flag a mask whose classes are missing, or of other sizes than in the training labels."""
        return self.profile.mask_flags(class_volumes_ml(mask))

    def _calibration_check(self) -> dict[str, float]:
        if self.review.calibration.usual_dice is not None:
            return {}
        if UNCALIBRATED not in self._said:
            self._said.add(UNCALIBRATED)
            logger.info(
                "The expected Dice of %s has no calibration, so use it to rank scans, and do "
                "not trust its values. Calibration needs three validation scans, and a longer "
                "run.",
                self.name,
            )
        return {UNCALIBRATED: 1.0}

    def _doubt(self, item: dict[str, Any]) -> Doubt:
        organs = self.classes if self.options.each_class else self.options.organs
        expected = [*organs, *self.profile.usual_classes()]
        return self.review.calibration.doubt(item["signs"], item["grid"], expected)

    def synthetic_versions(self, volume: Volume, modality: str) -> Sequence[Volume]:
        """Return the synthetic scans that the bundle makes, in the order of `SYNTHETIC`."""
        return ()

    def finish(self, item: dict[str, Any], output: Any) -> dict[str, Any]:
        """Run the postprocessing, whose result under `pred` becomes the item's `mask`."""
        item = super().finish(item, output)
        if "postprocessing" not in self.edits and "mask" in item:
            return item
        with self._running("postprocessing"):
            if "mask" not in item:  # it is still on the network's grid
                return ToMaskd()(item)
            labels, mask = np.asarray(item["pred"]), item["mask"]
            if labels.shape != (1, *mask.array.shape):
                raise ValueError("after ToMaskd, `pred` must keep its shape")
            if not np.isin(labels, [0, *self.classes.values()]).all():
                raise ValueError(f"`pred` must keep to the values of {self.classes}")
        return item | {"mask": replace(mask, array=labels[0].astype(self.mask_type))}

    @torch.inference_mode()
    def _segmented(
        self, volumes: Sequence[Volume], soft: list[SoftMask] | None
    ) -> Iterator[dict[str, Any]]:
        """Yield each frame's item after the postprocessing. `soft` gets its probabilities."""
        edited = "postprocessing" in self.edits  # another's transform may work in place
        frames = track(range(volumes[0].frames), "Segmenting frames")
        for item, probabilities in self.outputs(volumes, frames):
            item = self.finish(item, probabilities.clone() if edited else probabilities)
            if edited:  # any of its steps may have removed something
                item |= removal(item["grid"].mask(probabilities), item["mask"])
            if self.options.flags:
                mask = item["grid"].orientation.apply(self.to_indices(item["mask"].array))
                item["signs"] = signs_of(probabilities.numpy(), mask, self.indices)
            if soft is not None:
                soft.append(SoftMask(item["grid"], probabilities))
            yield item

    def _is_large(self, scan: Volume) -> bool:
        shape = NetworkGrid.of(scan, self.settings.data.spacing_mm or ()).shape
        return math.prod(shape) * (1 + len(self.classes)) > MOST_PROBABILITIES

    @torch.inference_mode()
    def _segmented_in_slabs(self, volumes: Sequence[Volume]) -> Iterator[dict[str, Any]]:
        """Yield each frame's postprocessed item, without holding all class probabilities."""
        for frame in range(volumes[0].frames):
            channels = [volume.at(frame) for volume in volumes]
            item, slabs = self.slabs(channels)
            signs = SlabSigns(depth := item["grid"].shape[2])
            slabs = _with_progress(slabs, depth)
            item = self.finish(item, signs.watch(slabs) if self.options.flags else slabs)
            if self.options.flags and item["removed"] > MOST_REMOVED:
                mask = item["grid"].orientation.apply(self.to_indices(item["mask"].array))
                signs = SlabSigns(depth, mask)
                deque(signs.watch(_with_progress(self.slabs(channels)[1], depth)), maxlen=0)
            found = [name for name, size in class_volumes_ml(self._named(item)).items() if size]
            yield item | {"signs": signs.of({name: self.indices[name] for name in found})}

    def _named(self, item: dict[str, Any]) -> Volume:
        return replace(item["mask"], classes=self.classes)

    def slabs(self, volumes: list[Volume]) -> tuple[dict[str, Any], Iterator[Tensor]]:
        """Return a frame's item after the preprocessing, and its probabilities in slabs."""
        item = self.prepare(volumes)
        image = placed(item.pop("image"), self.device)
        return item, self._inferred(self.inferer.slabs(image, self._runnable()))

    def _runnable(self) -> nn.Module:
        """Return the network; for bfloat16 on a CPU, a copy that keeps small maps in float32."""
        if self.device.type != "cpu" or not uses_bfloat16(self.options.precision, self.device):
            return self.network
        keep_small_maps_in_float32(network := copy.deepcopy(self.network))
        return network

    def _inferred(self, outputs: Iterator[Tensor]) -> Iterator[Tensor]:
        """Iterate over an inferer's outputs, computing them in the model's precision."""
        is_mixed = uses_bfloat16(self.options.precision, self.device)
        while True:
            with self._running("inferer"), autocast(self.device, is_mixed):
                if (output := next(outputs, None)) is None:
                    return
            yield output.cpu()

    def outputs(
        self, volumes: Sequence[Volume], frames: Iterable[int]
    ) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Yield each frame's item after the preprocessing, and its probabilities on that grid."""
        items, ahead = itertools.tee(self.prepare([v.at(n) for v in volumes]) for n in frames)
        images = (placed(item["image"], self.device) for item in ahead)
        outputs = self._inferred(self.inferer.frames(images, self._runnable()))
        return zip(items, outputs, strict=False)


def _with_progress(slabs: Iterable[Tensor], depth: int) -> Iterator[Tensor]:
    with Progress("Segmenting slices") as bar:
        done = 0
        for slab in slabs:
            yield slab
            bar.update((done := done + slab.shape[3]) / depth, f"{done} of {depth}")


def class_volumes_ml(mask: Volume) -> dict[str, float]:
    """Return each class's volume, in the frame of the mask where it is largest."""
    frames = (torch.from_numpy(mask.at(n).array.ravel("K")) for n in range(mask.frames))
    size = max(mask.classes.values(), default=0) + 1
    counts = [(f if f.dtype == torch.uint8 else f.int()).bincount(minlength=size) for f in frames]
    return {
        name: max(int(count[value]) for count in counts) * voxel_ml(mask)
        for name, value in mask.classes.items()
    }
