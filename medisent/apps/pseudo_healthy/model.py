"""A trained `pseudo_healthy` run, ready to take lesions out of scans and to paint them in."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from medisent.apps.pseudo_healthy.blending import blended
from medisent.apps.pseudo_healthy.mass_effect import mass_effect, pulled_back
from medisent.apps.pseudo_healthy.settings import PseudoHealthySettings
from medisent.apps.pseudo_healthy.symmetry import Reflection, find_reflection
from medisent.apps.segmentation.model import Segmenter
from medisent.data.grid import NetworkGrid, for_scan, intensity_scale, resize
from medisent.data.manifests.classes import label_values
from medisent.errors import ImageError
from medisent.fields import smooth
from medisent.inference.transforms import Scan, load_label, load_scan
from medisent.io.volume import Volume, synthetic_like
from medisent.networks.inference import blend_widely, placed
from medisent.networks.pseudo_healthy import PseudoHealthy, gate_of
from medisent.progress import track


@dataclass(frozen=True, eq=False)
class Synthesis:
    """The result of `pseudo_healthy`, on the scan's own grid.

    Attributes:
        image: The scan without its lesions, in its own units, marked as synthetic.
        lesion: The mask, as `segment` gives it.
        difference: The scan minus `image`.
        region: Booleans: the mask, the faint disease around it, and a margin. A gated model draws
            no other voxel.
        undeformed: As `image`, but with no tissue moved, so only `region` differs from the scan.
        displacement_mm: `(x, y, z[, t], 3)`, in RAS: what is at p in `image` was at p plus this.
    """

    image: Volume
    lesion: Volume
    difference: Volume
    region: np.ndarray = field(repr=False)
    undeformed: Volume
    displacement_mm: np.ndarray = field(repr=False)

    @property
    def lesion_ml(self) -> list[float]:
        """The volume of `lesion` in each frame."""
        voxel_ml = math.prod(self.lesion.spacing_mm) / 1000
        frames = (self.lesion.at(frame).array for frame in range(self.lesion.frames))
        return [np.count_nonzero(mask) * voxel_ml for mask in frames]


def texture_slices(image: np.ndarray, hole: np.ndarray, wanted: np.ndarray) -> list[int]:
    """For each slice, return a near one that has plain tissue where its hole is `wanted`."""
    broad, depth = ndimage.uniform_filter(image, (5, 5, 1)), image.shape[2]
    tissue = broad[~hole & (broad > broad.mean())]
    typical = float(np.median(tissue)) if tissue.size else 0.0
    unfit = hole | (np.abs(broad - typical) > 0.3 * (typical - broad.min()))
    chosen = list(range(depth))
    for z in np.flatnonzero((hole & wanted).any((0, 1))):
        costs = (
            unfit[hole[..., z] & wanted[..., z]].mean(0) + 0.5 * abs(np.arange(depth) - z) / depth
        )
        chosen[z] = int(costs.argmin())
    return chosen


class PseudoHealthyModel(Segmenter):
    """A lesion segmentation model that also has a generator and a reconstructor."""

    DOES = "remove or paint lesions"
    EVALUATION = "medisent.apps.pseudo_healthy.evaluation:evaluate"
    TAKES_JUDGE = True
    SYNTHETIC = "healthy", "lesion", "difference"
    network: PseudoHealthy

    @property
    def options(self) -> PseudoHealthySettings:
        """The `model` section."""
        assert isinstance(self.settings.model, PseudoHealthySettings)
        return self.settings.model

    @torch.inference_mode()
    def pseudo_healthy(self, scan: Scan, *, series: str | int | None = None) -> Synthesis:
        """Return a 3D or 4D scan as it might look without its lesions, and their mask.

        Args:
            scan: A path or a volume.
            series: Which scan of a DICOM folder, as for `read_volume`.
        """
        volume = load_scan(scan, series)
        frames = [self._heal(item) for item in self._frames(volume, "Removing lesions")]
        healthy, undeformed, mask, region, displacement = (
            np.stack(part, 3) if volume.array.ndim == 4 else part[0]
            for part in zip(*frames, strict=True)
        )
        made = synthetic_like(volume, healthy)
        lesion = replace(volume, array=mask, classes=dict(self.classes), flags=())
        difference, in_place = (
            replace(made, array=a) for a in (volume.array - healthy, undeformed)
        )
        return Synthesis(made, lesion, difference, region, in_place, displacement)

    @torch.inference_mode()
    def paint(
        self, scan: Scan, mask: Scan, *, series: str | int | None = None, confined: bool = True
    ) -> Volume:
        """Return a scan with a lesion painted in, in its own units and marked as synthetic.

        Args:
            scan: A path or a volume.
            mask: On the scan's grid, with the values of `classes`. With one class, any above 0.
            series: Which scan of a DICOM folder, as for `read_volume`.
            confined: Whether to keep the reconstructor's changes to the mask and its margin.
        """
        volume, frames = load_scan(scan, series), []
        label = load_label(mask, volume)
        if len(self.classes) == 1:
            label = replace(label, array=(label.array > 0) * max(self.classes.values()))
        if unknown := set(label_values(label.array)) - {0, *self.classes.values()}:
            raise ImageError(
                f"The mask holds the value {min(unknown)}, but this run's classes are "
                f"{self.classes}. Give the mask the values of those classes."
            )
        for frame, item in enumerate(self._frames(volume, "Painting lesions")):
            grid, image = item["grid"], item["image"]
            marked = self.to_indices(label.at(min(frame, label.frames - 1)).array)
            indices = grid.label(marked.astype(np.int16))
            masks = torch.stack([torch.from_numpy(indices == n) for n in self.indices.values()])
            painted = self._run(
                lambda stacked: self.network.render(stacked[:, :1], stacked[:, 1:]), image, masks
            )
            change = (painted - image[0]) * (self._gate(indices > 0) if confined else 1)
            original = item["source"].array.astype(np.float32)
            unit = intensity_scale(original, for_scan(volume, self.settings.data))[1]
            frames.append(original + unit * grid.values(change))
        return synthetic_like(volume, np.stack(frames, -1))

    def synthetic_versions(self, volume: Volume, modality: str) -> Sequence[Volume]:
        """Return the parts of `pseudo_healthy`."""
        result = self.pseudo_healthy(volume)
        return result.image, result.lesion, result.difference

    def _frames(self, volume: Volume, title: str) -> Iterator[dict[str, Any]]:
        self.check_scan([volume])
        return (self.prepare([volume.at(frame)]) for frame in track(range(volume.frames), title))

    def _gate(self, mask: np.ndarray) -> Tensor:
        return gate_of(torch.from_numpy(mask)[None, None], self.options.margin)[0, 0]

    def _run(self, function: Callable[[Tensor], Tensor], *channels: Tensor) -> Tensor:
        stacked = torch.cat([channel.float() for channel in channels])[None].to(self.device)
        return blend_widely(stacked, function, self.options.spatial_dims)[0, 0].cpu()

    def _heal(self, item: dict[str, Any]) -> tuple[np.ndarray, ...]:
        """Return the healthy frame with tissue moved and without, its mask, region and field."""
        grid, image, options = item["grid"], item["image"], self.options
        item["pred"] = self.inferer(placed(image[None], self.device), self.network)[0].cpu()
        mask = self.finish(item, item["pred"])["mask"].array
        seeds = grid.label((mask > 0).astype(np.int16)) > 0
        faint = (1 - item["pred"][0]).numpy() > options.faint
        lesion = ndimage.binary_propagation(seeds, mask=seeds | faint)
        hidden = lesion if options.deformed else None
        reflection = find_reflection(image[0].numpy(), hidden) if seeds.any() else None
        if options.gated and seeds.any():
            lesion = self._with_remnants(image, lesion, reflection)
        original = item["source"].array.astype(np.float32)
        zero, unit = intensity_scale(original, for_scan(item["source"], self.settings.data))

        def healed(scan: np.ndarray, normalised: Tensor, hole: np.ndarray) -> np.ndarray:
            made = self._filled(normalised, gate := self._gate(hole), reflection)
            healthy = grid.values(made) * unit + zero
            if options.gated:
                healthy = scan + grid.values((gate > 0).float()) * (healthy - scan)
            return healthy.clip(original.min(), original.max())

        healthy = undeformed = healed(original, image, lesion)
        pushed = np.zeros((3, *grid.shape), np.float32)
        if options.deformed and options.mirrored and reflection:
            spacing_mm = self.settings.data.spacing_mm or ()
            pushed[:2] = mass_effect(image[0].numpy(), lesion, reflection, spacing_mm)
        if pushed.any():
            moved = torch.from_numpy(pulled_back(image[0].numpy(), pushed[:2])).clamp(0, 1)[None]
            shrunk = pulled_back(lesion, pushed[:2], order=1) > 0.3
            healthy = healed(_moved_scan(original, pushed[:2], grid), moved, shrunk)
        region = grid.values((self._gate(lesion) > 0).float()) > 0
        field_mm = grid.displacement_mm(torch.from_numpy(pushed), item["source"].affine)
        return healthy, undeformed, mask, region, field_mm

    def _with_remnants(
        self, image: Tensor, lesion: np.ndarray, reflection: Reflection | None
    ) -> np.ndarray:
        """Add to a lesion what the segmentor still finds in or beside the filled region.

        Beside a bright tumour, faint disease looks normal, and the fill would mirror that disease.
        """
        for _ in range(self.options.refills):
            filled = self._filled(image, gate := self._gate(lesion), reflection).clamp(0, 1)
            background = self.inferer(placed(filled[None, None], self.device), self.network)[0, 0]
            found = (1 - background).cpu().numpy() > self.options.faint
            remnants = ndimage.binary_propagation(found & (gate.numpy() > 0), mask=found)
            if not (remnants & ~lesion).any():
                break
            lesion = lesion | remnants
        return lesion

    def _filled(self, image: Tensor, gate: Tensor, reflection: Reflection | None) -> Tensor:
        """Return the generator's output `(x, y, z)` for a normalised scan with a region to fill."""
        options, hint, trusted = self.options, torch.zeros_like(image), torch.zeros_like(image)
        if mirror := reflection if options.gated and options.mirrored else None:
            hint[0], hidden = (torch.from_numpy(mirror.apply(m.numpy())) for m in (image[0], gate))
            trusted[0] = 1 - hidden
        numbers = texture_slices(image[0].numpy(), gate.numpy() > 0, trusted[0].numpy() < 0.5)
        # Where that slice has a lesion too, it must lend none of its texture.
        neighbour = torch.lerp(image, smooth(image[None], 3)[0], gate[None])[..., numbers]
        made = self._run(
            lambda stacked: self.network.heal(*stacked.split([1, 1, 2, 1], 1)),
            image,
            gate[None],
            hint,
            neighbour,
            trusted,
        )
        if mirror and options.blended:
            return torch.from_numpy(blended(made.numpy(), gate.numpy(), mirror))
        return made


def _moved_scan(scan: np.ndarray, field: np.ndarray, grid: NetworkGrid) -> np.ndarray:
    """Apply a field of the network's grid on the scan's own, which keeps its finer detail."""
    turn = grid.orientation
    scales = np.divide(turn.shape, grid.shape)
    parts = (resize(torch.from_numpy(part), turn.shape).numpy() for part in field)
    resized = np.stack([part * scale for part, scale in zip(parts, scales, strict=False)])
    return turn.undo(pulled_back(turn.apply(scan), resized))
