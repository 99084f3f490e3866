"""Sliding windows, blended with Gaussian weights. Only one row of windows is held at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from medisent.networks.blocks import crop

#: The Gaussian's standard deviation, as a share of the window, and its floor. Both are MONAI's.
SIGMA, LEAST_WEIGHT = 0.125, 1e-3
#: A row of windows with more values is held in half precision.
VALUES_IN_FLOAT32 = 2**27

Corner = tuple[int, ...]


def _starts(length: int, width: int, overlap: float) -> list[int]:
    return [*range(0, length - width, max(int(width * (1 - overlap)), 1)), length - width]


def _bell(size: Sequence[int], device: torch.device) -> Tensor:
    """Return the weight of each voxel of a window."""
    offsets = ((torch.arange(n, device=device) - (n - 1) / 2) / (SIGMA * n) for n in size)
    axes = ((-0.5 * offset**2).exp() for offset in offsets)
    return reduce(lambda a, b: a[..., None] * b, axes).clamp(min=LEAST_WEIGHT)


def stitched(
    inputs: Tensor,
    function: Callable[[Tensor], Tensor],
    window: Sequence[int],
    *,
    overlap: float,
    stride: Sequence[int],
    at_once: int,
) -> Iterator[Tensor]:
    """Yield the blended outputs for images `(B, C, *spatial)`, in parts along the last axis.

    Args:
        inputs: The images.
        function: Maps a batch of windows to maps that are `stride` times as coarse.
        window: The largest window, in multiples of the stride.
        overlap: The share by which windows overlap.
        stride: Along each axis.
        at_once: How many windows make a batch.
    """
    shape = [-(-n // by) for n, by in zip(inputs.shape[2:], stride, strict=True)]
    size = [min(width // by, n) for width, by, n in zip(window, stride, shape, strict=True)]
    *across, starts = (_starts(n, width, overlap) for n, width in zip(shape, size, strict=True))
    outputs, row = _Outputs(inputs, function, size, stride, at_once), torch.zeros(0)
    boxes = {
        corner: tuple(slice(at, at + width) for at, width in zip(corner, size, strict=False))
        for corner in itertools.product(*across)
    }
    bell, depth = _bell(size, inputs.device), size[-1]
    of_row = bell.new_zeros(*shape[:-1], depth)
    for box in boxes.values():
        of_row[box] += bell
    for start, following in itertools.pairwise([*starts, shape[-1]]):
        total = torch.zeros_like(of_row)
        for shift in (other - start for other in starts if abs(other - start) < depth):
            here, there = (slice(max(n, 0), depth + min(n, 0)) for n in (shift, -shift))
            total[..., here] += of_row[..., there]
        for corner, output in outputs.of([(*corner, start) for corner in boxes]):
            if not row.numel():
                row = _zeros(output, (*output.shape[:2], *of_row.shape))
            box = boxes[corner[:-1]]
            row[:, :, *box] += output * (bell / total[box])
        done = following - start
        for part in row[..., :done].split(8, -1):
            yield part.to(torch.float32, copy=True)
        for index in range(size[-1]):  # the overlap moves to the front, without a second row
            row[..., index] = row[..., index + done] if index + done < size[-1] else 0


def _zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Return zeros whose last axis is the outermost in memory, so that each slice is one block."""
    kind = torch.float16 if math.prod(shape) > VALUES_IN_FLOAT32 else torch.float32
    order = [len(shape) - 1, 0, 1, *range(len(shape) - 2, 1, -1)]
    return torch.empty_permuted(shape, order, dtype=kind, device=like.device).zero_()


class _Outputs:
    """Applies the function to windows. Constant windows, such as air, share one result."""

    def __init__(
        self,
        inputs: Tensor,
        function: Callable[[Tensor], Tensor],
        size: Sequence[int],
        stride: Sequence[int],
        at_once: int,
    ) -> None:
        self.inputs, self.function, self.size, self.stride = inputs, function, size, stride
        self.at_once = max(at_once // len(inputs), 1)
        self.of_blank: dict[float, Tensor] = {}

    def of(self, corners: Sequence[Corner]) -> Iterator[tuple[Corner, Tensor]]:
        """Yield each corner with the output `(B, K, *size)` of its window, in any order."""
        waiting: dict[Corner, Tensor] = {}
        for corner in corners:
            window = self._cut(corner)
            low, high = window.aminmax() if window.is_cpu else (0, 1)  # a GPU is not waited for
            if low != high:
                waiting[corner] = window
            else:
                if (value := float(low)) not in self.of_blank:
                    self.of_blank = {value: self._run(window)}
                yield corner, self.of_blank[value]
            if waiting and (len(waiting) == self.at_once or corner == corners[-1]):
                outputs = self._run(torch.cat(list(waiting.values()))).split(len(self.inputs))
                yield from zip(waiting, outputs, strict=True)
                waiting = {}

    def _run(self, windows: Tensor) -> Tensor:
        return crop(self.function(windows), self.size)

    def _cut(self, corner: Corner) -> Tensor:
        """A last window may reach past the scan by less than the stride, and is padded there."""
        axes = list(zip(corner, self.size, self.stride, strict=True))
        window = self.inputs[:, :, *(slice(at * by, (at + n) * by) for at, n, by in axes)]
        missing = [n * by - have for (_, n, by), have in zip(axes, window.shape[2:], strict=True)]
        pads = [width for n in missing[::-1] for width in (0, n)]
        return (functional.pad(window, pads) if any(pads) else window).contiguous()
