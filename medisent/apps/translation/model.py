"""A trained translator, ready to render whole scans in its other modality."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.model import Segmenter
from medisent.data.cutting import cut_mirrored
from medisent.data.grid import NetworkGrid, for_scan, intensity_scale
from medisent.data.settings import ANY_CT
from medisent.data.units import WORDS
from medisent.errors import SettingsError
from medisent.inference.model import Model
from medisent.inference.transforms import Scan, load_scan
from medisent.io.volume import Volume, synthetic_like
from medisent.networks import munit
from medisent.networks.inference import blend_widely
from medisent.progress import track

logger = logging.getLogger(__name__)

#: The most slices that a scan's style and statistics are taken from.
SLICES = 16


class TranslationModel(Model):
    """A model whose network has a `translator`."""

    DOES = "translate"
    EXPLANATION = "medisent.apps.translation.explanation:explain"
    #: The side that its network takes, unless a scan's modality is given.
    USUAL_SIDE: ClassVar[int] = munit.TARGET

    @property
    def translator(self) -> munit.Translator:
        """The content encoder, style encoder and decoder."""
        assert isinstance(self.network.translator, munit.Translator)
        return self.network.translator

    def for_modality(self, modality: str | None) -> Self:
        """Return the model for scans of `modality`, swapping source and target if needed."""
        shared = getattr(self.settings.model, "shared", True)
        if not modality or shared or self.side(modality) == self.USUAL_SIDE:
            return self
        swapped = copy.copy(self)
        swapped.network, swapped.modalities = copy.deepcopy(self.network), self.modalities[::-1]
        swapped.translator.swap_sides()
        swapped.fingerprint += " swapped"
        return swapped

    def direction(self, source: str | None, target: str | None) -> tuple[int, int]:
        """Return both sides. One that is not given is the other's opposite, or else as trained."""
        first = self.side(source) if source else 1 - self.side(target) if target else munit.SOURCE
        return first, self.side(target) if target else 1 - first

    @torch.inference_mode()
    def translate(
        self,
        scan: Scan,
        source: str | None = None,
        target: str | None = None,
        *,
        reference: Scan | None = None,
        seed: int = 0,
        series: str | int | None = None,
    ) -> Volume:
        """Return a 3D or 4D scan in another modality, on its own grid, and marked as synthetic.

        All slices and frames get one style. Values are in the reference's units, or in HU for CT,
        and else as normalised: 0 to 1, or z-scores.

        Args:
            scan: A path or a volume.
            source: The scan's modality. By default the run's `data.source`.
            target: The modality to render. By default the other one.
            reference: A scan of the target modality, to take the style from.
            seed: Draws the style, if there is no reference.
            series: Which scan of a DICOM folder, as for `read_volume`.
        """
        sides, data = self.direction(source, target), self.settings.data
        volume = load_scan(scan, series)
        zero, unit = (
            intensity_scale(np.empty(0), data) if data.normalisation == "window" else (0, 1)
        )
        if self.modalities[sides[1]] in WORDS["CT"] and ANY_CT in data.channel_windows:
            zero, unit = data.channel_windows[ANY_CT][0], np.ptp(data.channel_windows[ANY_CT])
        if reference is None:
            style = self._drawn_style(seed, sides[1])
        else:
            like = load_scan(reference).at(0)
            style = self.translator.style(self._typical(like, sides[1]), sides[1]).mean(0, True)
            zero, unit = intensity_scale(like.array, for_scan(like, data))
        norm, dims = munit.HeldNorm(), self.settings.model.spatial_dims
        self.translator(self._typical(volume.at(0), sides[0]), style, *sides, norm=norm)

        def render(images: Tensor) -> Tensor:
            return self.translator(images, style, *sides, norm=norm.again())

        grid, frames = NetworkGrid.of(volume, data.spacing_mm or ()), []
        for frame in track(range(volume.frames), "Translating frames"):
            image = grid.image([volume.at(frame)], data)[None].to(self.device)
            made = blend_widely(image, render, dims)[0, 0].cpu()
            made = made if data.normalisation == "zscore" else made.clamp(0, 1)
            frames.append(grid.values(made * unit + zero))
        made_scan = synthetic_like(volume, np.stack(frames, -1))
        return replace(made_scan, modality=self.modalities[sides[1]])

    def _drawn_style(self, seed: int, side: int) -> Tensor:
        if not 0 <= seed < 2**32:
            raise SettingsError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
        noise = np.random.default_rng(seed).standard_normal((1, self.translator.style_size))
        return self.translator.typical(torch.from_numpy(noise).float(), side).to(self.device)

    def _typical(self, volume: Volume, side: int) -> Tensor:
        """Return patches as in training: centred on the structures, or else on the image."""
        data = self.settings.data
        grid, size = NetworkGrid.of(volume, data.spacing_mm or ()), data.patch_size or ()
        image = grid.image([volume], data)
        low, high = self._structures(image, side) or (np.zeros(3), np.array(grid.shape) - 1)
        middle = ((low + high + 1) // 2).astype(int).tolist()
        slices = np.linspace(low[2], high[2], (SLICES if len(size) == 2 else 1) + 2)[1:-1]
        patches = [
            cut_mirrored(image.numpy(), [*middle[:2], place], size)
            for place in np.unique(slices.round().astype(int))
        ]
        return torch.from_numpy(np.stack(patches)).to(self.device)

    def _structures(self, image: Tensor, side: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the bounding box of the model's mask, if the model segments."""
        return None


class MUNITModel(Segmenter, TranslationModel):
    """A `munit` run."""

    SYNTHETIC = ("translated",)

    def synthetic_versions(self, volume: Volume, modality: str) -> Sequence[Volume]:
        """Return the scan in the other modality. One that names none is of the target."""
        if modality and modality not in self.modalities:
            logger.warning("A %s scan is segmented, but cannot be translated.", modality)
            return ()
        return [self.translate(volume, modality or self.modalities[munit.TARGET])]

    def _structures(self, image: Tensor, side: int) -> tuple[np.ndarray, np.ndarray] | None:
        assert isinstance(self.network, munit.MUNIT)
        windows = self.options.windows(flips=False)
        mask = windows(image[None].to(self.device), self.network.of_side(side))[0].max(0)[1]
        if not len(voxels := np.argwhere(mask.cpu().numpy())):
            return None
        low, high = np.percentile(voxels, (5, 95), axis=0)  # stray specks do not count
        return low, high
