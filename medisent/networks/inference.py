"""Running a network over a whole scan, with MONAI's sliding windows where it is too large."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

#: How many voxels go through the network at once, unless one window alone has more.
VOXELS_AT_ONCE = 2**18


class Inferer(ABC):
    """As MONAI's, which takes seconds to import. `medisent.wiring` registers it as one."""

    @abstractmethod
    def __call__(self, inputs: Tensor, network: Any, *_: Any) -> Tensor:
        """Apply the network to scans `(B, C, x, y, z)`, on their device."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


class WindowInferer(Inferer):
    """Maps a scan `(B, C, x, y, z)` to class probabilities, blending windows with a Gaussian.

    Args:
        window: The largest window. With two sizes, the network is 2D and runs on each z slice.
        overlap: The share by which windows overlap.
        flips: Whether to average over every mirrored view.
    """

    def __init__(
        self, window: Sequence[int], *, overlap: float = 0.25, flips: bool = False
    ) -> None:
        self.window, self.overlap = list(window), overlap
        axes = range(2, 2 + len(window))
        counts = range(len(window) + 1 if flips else 1)
        self.views = [view for n in counts for view in itertools.combinations(axes, n)]

    def __call__(self, inputs: Tensor, network: Callable[[Tensor], Tensor], *_: Any) -> Tensor:
        """Run on the device of `inputs`."""

        def probabilities(windows: Tensor) -> Tensor:
            total = network(windows).float().softmax(1)
            for view in self.views[1:]:
                total = total + network(windows.flip(view)).float().softmax(1).flip(view)
            return total / len(self.views) if self.views[1:] else total

        return self.blend(inputs, probabilities)

    def blend(self, inputs: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply any function of a batch of windows, with no mirrored views."""
        size = torch.Size(min(pair) for pair in zip(self.window, inputs.shape[2:], strict=False))
        at_once = max(VOXELS_AT_ONCE // size.numel(), 1)
        if size == inputs.shape[2:]:
            return torch.cat([function(part) for part in inputs.split(at_once)])
        if size == inputs.shape[2:4]:
            slices = inputs.movedim(4, 1).flatten(0, 1)
            outputs = torch.cat([function(part) for part in slices.split(at_once)])
            return outputs.unflatten(0, (len(inputs), -1)).movedim(1, 4)
        from monai.inferers import SliceInferer, SlidingWindowInferer

        options = {
            "roi_size": tuple(size),
            "sw_batch_size": at_once,
            "overlap": self.overlap,
            "mode": "gaussian",
        }
        # A new one for each call: SliceInferer changes itself, so threads could not share one.
        if len(size) == 2:
            return SliceInferer(spatial_dim=2, **options)(inputs, function)
        return SlidingWindowInferer(**options)(inputs, function)


def blend_widely(inputs: Tensor, function: Callable[[Tensor], Tensor], dims: int) -> Tensor:
    """Apply a function that treats all sizes alike, in windows that only bound its memory."""
    return WindowInferer([512 if dims == 2 else 128] * dims).blend(inputs, function)
