"""Fast inference on a cine, which gives the plain inferer's masks with much less computation."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from medisent.networks.inference import Inferer, WindowInferer
from medisent.networks.partial import Box, PartialNetwork, folded

#: The most voxels of a frame whose features are remembered, and of the frames held at once.
FRAME_VOXELS, GROUP_VOXELS = 1_500_000, 24_000_000
#: The phases of a slice go through in batches of this size. Larger ones outgrow the CPU's cache.
BATCH_VOXELS = 2**17
#: A frame is done whole after all if, beside the first, its normalised intensities outside the box
#: differ by more than this on average, or if its structures have less than this share of the size.
STILL, SHRUNK = 0.04, 1 / 3


def surround(marked: np.ndarray, margin: int, multiple: int = 1) -> Box | None:
    """Return a box around all that is marked in `(x, y, z)`, or None if nothing is.

    Its ends are multiples, since a strided network's output changes with the input's offset.

    Example:
        >>> surround(np.pad(np.ones((4, 4, 1)), ((20, 40), (1, 40), (0, 0))), 5, 8)
        (slice(8, 32, None), slice(0, 16, None))
    """
    if not marked.any():
        return None
    ends = (np.flatnonzero(marked.any((other, 2)))[[0, -1]].tolist() for other in (1, 0))
    x, y = (
        slice(
            max(low - margin, 0) // multiple * multiple,
            min(-(-(high + 1 + margin) // multiple) * multiple, size),
        )
        for (low, high), size in zip(ends, marked.shape, strict=False)
    )
    return x, y


class FastInferer(Inferer):
    """Fuses batch norms, and segments a cine's later frames only near the first frame's mask.

    Args:
        windows: The plain inferer, of a 2D network.
        margin: How many voxels around the structures are done again in each frame.
        multiple: The network's overall stride.
        one_piece: Whether small strays are cleaned up afterwards, and so need not be followed.
    """

    def __init__(
        self, windows: WindowInferer, *, margin: int, multiple: int, one_piece: bool
    ) -> None:
        self.windows, self.margin = windows, margin
        self.multiple, self.one_piece = multiple, one_piece

    def __call__(self, inputs: Tensor, network: Any) -> Tensor:
        """Map separate scans `(B, C, x, y, z)` to class probabilities."""
        return self.windows(inputs, folded(network))

    def slabs(self, image: Tensor, network: Any) -> Iterator[Tensor]:
        """Yield a single frame's probabilities in slabs, with fused batch norms."""
        return self.windows.slabs(image, folded(network))

    def frames(self, images: Iterable[Tensor], network: Any) -> Iterator[Tensor]:
        """Yield the probabilities `(K, x, y, z)` of each frame `(C, x, y, z)` of one scan."""
        plain, images = folded(network), iter(images)
        if next(plain.parameters()).device.type != "cpu":  # large batches suit a GPU
            yield from self.windows.frames(images, plain)
            return
        for first in images:
            size, voxels = first.shape[1:3], first[0].numel()
            fits = voxels <= FRAME_VOXELS and np.less_equal(size, self.windows.window).all()
            group = [first, *itertools.islice(images, int(fits) * (GROUP_VOXELS // voxels))]
            if len(group) == 1:
                yield self.windows(first[None], plain)[0]
                continue
            slices = torch.stack([frame.movedim(3, 0) for frame in group], 1)
            views = [self._view(slices, network, plain, view) for view in self.windows.views]
            for frame_views in zip(*views, strict=True):
                mean = torch.stack(frame_views).mean(0) if frame_views[1:] else frame_views[0]
                yield mean.movedim(0, 3)

    def _view(self, slices: Tensor, network: Any, plain: Any, view: Any) -> Iterator[Tensor]:
        """Take `(z, t, C, x, y)` through one mirrored view. Give `(z, K, x, y)` for each frame."""
        (x, y), axes = slices.shape[3:], [axis - 4 for axis in view]
        padding = 0, -y % self.multiple, 0, -x % self.multiple
        slices = functional.pad(slices.flip(axes) if view else slices, padding)
        with PartialNetwork(network) as partial:
            first = partial.whole(slices[:, 0]).float().softmax(1)
            boxes, limits = zip(*self._boxes(first), strict=True)
            parts = [_in_box(partial, slices[z], first[z], box, z) for z, box in enumerate(boxes)]
        unlike = torch.stack(list(map(_is_unlike, slices, parts, boxes, limits)))
        sizes = torch.stack([(part[:, 0] < 0.5).sum((1, 2)) for part in parts]).sum(0)
        unlike |= sizes < SHRUNK * sizes[0]

        def frame(index: int) -> Tensor:
            whole = first.clone()
            for frame, part, box in zip(whole, parts, boxes, strict=True):
                frame[:, *box] = part[index]
            if (again := unlike[:, index]).any():
                whole[again] = plain(slices[again, index]).float().softmax(1)
            return whole[..., :x, :y].flip(axes) if view else whole[..., :x, :y]

        return map(frame, range(slices.shape[1]))

    def _boxes(self, first: Tensor) -> list[tuple[Box, Box]]:
        """Return each slice's box, and one of half the margin that its masks must stay within.

        Both hold its neighbours' structures too, since they move through it.
        """
        marked = (first[:, 0] < 0.5).movedim(0, 2).cpu().numpy()
        if self.one_piece and marked.any():
            parts = ndimage.label(marked, np.ones((3, 3, 3)))[0]
            sizes = np.bincount(parts[marked])
            marked = (sizes >= sizes.max() / 10)[parts]
        everything = slice(0, marked.shape[0]), slice(0, marked.shape[1])
        near = (marked[..., max(z - 1, 0) : z + 2] for z in range(marked.shape[2]))
        return [
            (
                surround(found, self.margin, self.multiple) or everything,
                surround(found, self.margin // 2) or everything,
            )
            for found in (nearby if nearby.any() else marked for nearby in near)
        ]


def _in_box(partial: PartialNetwork, images: Tensor, first: Tensor, box: Box, z: int) -> Tensor:
    """Return the probabilities in a box, for each frame of one slice."""
    batches = images[1:].split(max(BATCH_VOXELS // images[0, 0][box].numel(), 1))
    later = (partial.part(batch, box, z).float().softmax(1) for batch in batches)
    return torch.cat([first[None, :, *box], *later])


def _is_unlike(images: Tensor, parts: Tensor, box: Box, limit: Box) -> Tensor:
    """Return which frames of a slice have changed outside its box, or grown beyond the limit."""
    change = (images - images[0]).abs_()
    change[..., *box] = 0
    outside = images[0].numel() - images[0][..., *box].numel()
    rim = parts[0, 0] >= 0.5
    x, y = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(limit, box, strict=True))
    rim[x, y] = False
    grown = ((parts[:, 0] < 0.5) & rim).flatten(1).any(1)
    return grown | (change.flatten(1).sum(1) > STILL * outside)
