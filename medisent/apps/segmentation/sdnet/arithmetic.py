"""Anatomy arithmetic (Thermos et al. 2021) on a trained SDNet. See `docs/how-to/mixing.md`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import one_hot

from medisent.apps.segmentation.model import Segmenter
from medisent.apps.segmentation.sdnet import grafting
from medisent.data.grid import NetworkGrid, for_scan, intensity_scale
from medisent.data.manifests.classes import check_values, label_values, parse_classes, to_indices
from medisent.data.planning.class_values import renumbered
from medisent.errors import ImageError, RunError, SettingsError, suggest
from medisent.inference.model import Model
from medisent.inference.transforms import Scan, load_label, load_scan
from medisent.io.volume import Volume, synthetic_like
from medisent.networks.inference import blend_widely
from medisent.networks.sdnet import SDNet


class Mixed(NamedTuple):
    """A synthetic scan and its label, on the recipient's grid."""

    image: Volume
    label: Volume


class _Parts(NamedTuple):
    """A scan on the network's grid, taken apart.

    Attributes:
        channels: `(2, x, y, z)`: each voxel's class channel, or -1, and its other channel, or -1.
            Only a tissue channel can lie under a class.
        residue: What the decoder leaves out of the image.
    """

    volume: Volume
    grid: NetworkGrid
    label: np.ndarray
    channels: np.ndarray
    style: Tensor
    image: np.ndarray
    residue: np.ndarray


def mix(
    model: Model,
    recipient: Scan,
    donor: Scan,
    classes: str | Sequence[str],
    *,
    labels: tuple[Scan, Scan] | None = None,
    label_classes: str | None = None,
) -> Mixed:
    """Give the recipient scan the donor's structures, and render it in the recipient's style.

    Args:
        model: An `sdnet` run with tied channels, for one modality.
        recipient: A 2D or 3D scan.
        donor: One of the same view and phase, whose slices run in the same direction.
        classes: The structures to take from the donor, such as `myo,lv`.
        labels: The recipient's and the donor's. By default the model segments both.
        label_classes: What their values mean, such as `rv=1 myo=2 lv=3`.
    """
    chosen = _chosen(model, classes)
    if bool(labels) != bool(label_classes):
        raise SettingsError(
            "Give both --labels and --label-classes, which says what the labels' values mean, "
            "or give neither."
        )
    host, guest = (
        _take_apart(model, scan, label, label_classes or "")
        for scan, label in zip((recipient, donor), labels or (None, None), strict=True)
    )
    masks = [np.isin(parts.channels[0], chosen) for parts in (host, guest)]
    for name, mask in zip(("recipient", "donor"), masks, strict=True):
        if mask.all((0, 1)).any() or not mask.any():
            raise ImageError(
                f"The {name} shows none of these structures, or a slice with nothing else. Check "
                "the scan, or give its label."
            )
    rest = [(p.channels[0] >= 0) & ~m for p, m in zip((host, guest), masks, strict=True)]
    angle = 0.0
    if all(others.any() for others in rest):
        angle = grafting.bearing(masks[1], rest[1]) - grafting.bearing(masks[0], rest[0])
    # The donor's fine detail is brought to the recipient's contrast.
    spreads = host.image[masks[0]].std(), guest.image[masks[1]].std()
    detail = guest.residue * np.clip((spreads[0] + 1e-3) / (spreads[1] + 1e-3), 1 / 3, 3)
    channels, residue = host.channels.copy(), host.residue.copy()
    reach = np.zeros_like(host.residue)
    for at, source in grafting.matching_slices(*masks).items():
        where = grafting.graft(masks[0][..., at], masks[1][..., source], angle)
        reach[..., at] = (4 * where.reach).clip(max=1)
        channels[..., at] = np.where(
            where.region,
            _moved(guest.channels[..., source], masks[1][..., source], where.donor),
            _moved(host.channels[..., at], ~masks[0][..., at], where.recipient),
        )
        share = ndimage.gaussian_filter(where.region.astype(np.float32), 0.6)
        residue[..., at] = (1 - share) * grafting.sample(host.residue[..., at], where.recipient)
        residue[..., at] += share * grafting.sample(detail[..., source], where.donor)
    image = _rendered(model, channels, host.style) + residue
    return _put_together(model, host, channels, image, reach)


def _chosen(model: Model, classes: str | Sequence[str]) -> list[int]:
    tied = isinstance(model.network, SDNet) and getattr(model.settings.model, "tied", False)
    if not tied or len(model.channels or ()) > 1:
        raise RunError(
            "Mixing needs a channel for each structure. Give an sdnet run with model.tied, that "
            "takes one modality."
        )
    if "preprocessing" in model.edits:
        raise RunError("Mixing cannot undo your own preprocessing. Give a run that has none.")
    names = classes.replace(",", " ").split() if isinstance(classes, str) else classes
    for name in names or [""]:
        if name.lower() not in model.classes:
            raise SettingsError(f"This run has no class {name!r}. {suggest(name, model.classes)}")
    return [model.indices[name.lower()] - 1 for name in names]


@torch.inference_mode()
def _take_apart(model: Model, scan: Scan, label: Scan | None, text: str) -> _Parts:
    network, data, count = model.network, model.settings.data, len(model.classes)
    assert isinstance(network, SDNet)
    if (volume := load_scan(scan)).frames > 1:
        raise ImageError(f"A scan to mix has {volume.frames} frames. Save one frame of it.")
    if label is None:
        indices = model.to_indices(model.needs(Segmenter).segment(volume).array).astype(np.int16)
    else:
        values, marked = parse_classes(text), load_label(label, volume).array
        check_values(label_values(marked), values, "A label", given_in="--label-classes")
        if lacking := set(model.classes) - set(values):
            raise SettingsError(f"--label-classes lacks the run's class {min(lacking)!r}. Add it.")
        indices = to_indices(marked, values, list(model.classes)).clip(min=0)
    grid = NetworkGrid.of(volume, data.spacing_mm or ())
    image, known = grid.image([volume], data)[None], grid.label(indices)
    dims = model.settings.model.spatial_dims
    reader = network.anatomy if network.tissue_head else network.anatomy_encoder
    others = count + blend_widely(image.to(model.device), reader, dims)[0, count:].argmax(0).cpu()
    covered = (known > 0) & (network.tissue_head is None)
    channels = np.stack([known.astype(int) - 1, np.where(covered, -1, others.numpy())])
    pair = _anatomy(model, channels), image.to(model.device)
    if dims == 2:  # the slice with the most of the structures stands for the scan
        pair = pair[0][..., at := (known > 0).sum((0, 1)).argmax()], pair[1][..., at]
    style = network.style_encoder(*pair)[0]
    residue = image[0, 0].numpy() - _rendered(model, channels, style)
    return _Parts(volume, grid, indices, channels, style, image[0, 0].numpy(), residue)


def _anatomy(model: Model, channels: np.ndarray) -> Tensor:
    indices, count = torch.from_numpy(channels).long(), model.network.anatomy_channels
    hot = one_hot(indices + 1, count + 1).sum(0)[..., 1:]  # type: ignore[arg-type, operator]
    return hot.movedim(-1, 0)[None].float().to(model.device)


@torch.inference_mode()
def _rendered(model: Model, channels: np.ndarray, style: Tensor) -> np.ndarray:
    def decode(anatomy: Tensor) -> Tensor:
        return model.network.decoder(anatomy, style.expand(len(anatomy), -1))  # type: ignore[operator]

    made = blend_widely(_anatomy(model, channels), decode, model.settings.model.spatial_dims)
    return made[0, 0].cpu().numpy()


def _moved(channels: np.ndarray, allowed: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Read channels `(2, x, y)` at these places, each from the nearest allowed voxel."""
    nearest = ndimage.distance_transform_edt(~allowed, return_distances=False, return_indices=True)
    moved = []
    for layer in channels:
        present = np.unique(filled := layer[*nearest])
        shares = [grafting.sample(filled == channel, places) for channel in present]
        moved.append(present[np.argmax(shares, 0)])
    return np.stack(moved)


def _put_together(
    model: Model, host: _Parts, channels: np.ndarray, image: np.ndarray, reach: np.ndarray
) -> Mixed:
    """Return the mixed scan and label on the recipient's grid, unchanged far from the graft."""
    volume, count = host.volume, len(model.classes)
    zero, unit = intensity_scale(volume.array, for_scan(volume, model.settings.data))
    made, share = (host.grid.values(torch.from_numpy(part)) for part in (image, reach))
    made = (zero + unit * made).clip(volume.array.min(), volume.array.max())
    array = np.where(share > 1e-3, volume.array + share * (made - volume.array), volume.array)
    hot = one_hot(torch.from_numpy(channels[0] + 1).long(), count + 1)
    label = np.where(share > 0.5, host.grid.mask(hot.movedim(-1, 0).float()), host.label)
    mixed = synthetic_like(volume, array)
    label = renumbered(label, range(1, count + 1), list(model.classes.values()))
    return Mixed(mixed, replace(mixed, array=label, classes=model.classes))
