"""Running a network over a whole scan, with MONAI's sliding windows where it is too large."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from medisent.networks.blocks import crop, main_output

#: How many voxels go through the network at once, unless one window alone has more.
VOXELS_AT_ONCE, VOXELS_AT_ONCE_ON_GPU = 2**18, 2**23
#: A scan of more voxels stays on the CPU, and its windows are stitched together there.
VOXELS_ON_DEVICE = 2**24
#: A scan with more class probabilities has them stitched in half precision.
VALUES_IN_FLOAT32 = 2**28


class Inferer(ABC):
    """Base class for whole-scan inference. It avoids importing MONAI, which takes seconds."""

    @abstractmethod
    def __call__(self, inputs: Tensor, network: Any) -> Tensor:
        """Apply the network to scans `(B, C, x, y, z)`. The result is on their device."""

    def frames(self, images: Iterable[Tensor], network: Any) -> Iterator[Tensor]:
        """Yield the output `(K, x, y, z)` for each frame `(C, x, y, z)` of one scan."""
        return (self(image[None], network)[0] for image in images)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


def placed(image: Tensor, device: torch.device) -> Tensor:
    """Return a scan on the device, unless it and its class probabilities might not fit there."""
    return image.to(device) if image.numel() <= VOXELS_ON_DEVICE else image


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed, on a GPU or on the CPU."""
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


class _Batches:
    """Applies a function to windows on a device, and to fewer at once when memory runs short."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], device: torch.device, size: torch.Size
    ) -> None:
        self.function, self.device = function, device
        self.at_once = max(_voxels_at_once(device) // size.numel(), 1)

    def __call__(self, windows: Tensor) -> Tensor:
        outputs, done = list[Tensor](), 0
        while done < len(windows):
            part = windows[done : done + self.at_once]
            try:
                outputs.append(self.function(part.to(self.device)).to(windows.device))
                done += len(part)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(part) == 1:
                    raise MemoryError(f"One window does not fit on {self.device}.") from None
                self.at_once = len(part) // 2
        return torch.cat(outputs) if outputs[1:] else outputs[0]


def _voxels_at_once(device: torch.device) -> int:
    return VOXELS_AT_ONCE if device.type == "cpu" else VOXELS_AT_ONCE_ON_GPU


class PlainInferer(Inferer):
    """Applies a network to views `(n, C, *size)` as they are, a batch at a time."""

    def __call__(self, inputs: Tensor, network: Any) -> Tensor:
        """The result is on the device of the inputs."""
        return _Batches(network, next(network.parameters()).device, inputs.shape[2:])(inputs)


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

    def __call__(
        self,
        inputs: Tensor,
        network: Callable[[Tensor], Tensor],
        device: torch.device | None = None,
    ) -> Tensor:
        """Windows run on `device`, by default the network's, and are stitched where `inputs` is."""

        def of_view(windows: Tensor) -> Tensor:
            return main_output(network(windows), windows).float().softmax(1)

        def probabilities(windows: Tensor) -> Tensor:
            total = of_view(windows)
            for view in self.views[1:]:
                total = total + of_view(windows.flip(view)).flip(view)
            return total / len(self.views) if self.views[1:] else total

        if device is None and isinstance(network, nn.Module):
            device = next((weight.device for weight in network.parameters()), None)
        return self.blend(inputs.as_subclass(Tensor), probabilities, device)

    def frames(self, images: Iterable[Tensor], network: Any) -> Iterator[Tensor]:
        """Frames go together until they fill a batch, which one alone does not on a GPU."""
        images = iter(images)
        for first in images:
            more = max(_voxels_at_once(first.device) // first[0].numel() - 1, 0)
            group = [first, *itertools.islice(images, more)]
            yield from self(torch.stack(group) if more else first[None], network)

    def blend(
        self,
        inputs: Tensor,
        function: Callable[[Tensor], Tensor],
        device: torch.device | None = None,
    ) -> Tensor:
        """Apply any function of a batch of windows, with no mirrored views."""
        size = torch.Size(min(pair) for pair in zip(self.window, inputs.shape[2:], strict=False))
        batches = _Batches(function, device or inputs.device, size)
        if size == inputs.shape[2:]:
            return batches(inputs)
        if size == inputs.shape[2:4]:
            outputs = batches(inputs.movedim(4, 1).flatten(0, 1))
            return outputs.unflatten(0, (len(inputs), -1)).movedim(1, 4)
        from monai.inferers import SliceInferer, SlidingWindowInferer

        if (voxels := inputs[:, 0].numel()) > VOXELS_ON_DEVICE:
            corner = (inputs if len(size) == 3 else inputs[..., 0])[:1, :, *map(slice, size)]
            if voxels * batches(corner).shape[1] > VALUES_IN_FLOAT32:
                inputs = inputs.half()  # MONAI stitches in the type of its input

        def predictor(windows: Tensor) -> Tensor:
            return batches(windows.float()).to(windows.dtype)

        options = {
            "roi_size": tuple(size),
            "sw_batch_size": batches.at_once,
            "overlap": self.overlap,
            "mode": "gaussian",
        }
        # A new one for each call: SliceInferer changes itself, so threads could not share one.
        if len(size) == 2:
            return SliceInferer(spatial_dim=2, **options)(inputs, predictor)
        return SlidingWindowInferer(**options)(inputs, predictor)


class PaddingInferer(WindowInferer):
    """Sliding windows for a network that takes only some sizes: smaller scans are padded."""

    def __call__(
        self,
        inputs: Tensor,
        network: Callable[[Tensor], Tensor],
        device: torch.device | None = None,
    ) -> Tensor:
        """Every window that the network sees has the full size."""
        size = inputs.shape[2:]
        missing = [max(width - n, 0) for width, n in zip([*self.window, 0], size, strict=False)]
        padded = nn.functional.pad(inputs, [width for n in missing[::-1] for width in (0, n)])
        return crop(super().__call__(padded, network, device), size)


class LogitsInferer(Inferer):
    """Gives class probabilities by an inferer that gives logits, as MONAI's do.

    Args:
        inferer: Takes images and the network.
        by_slice: Whether it takes 2D images, and so is given the scan's slices as a batch.
    """

    def __init__(self, inferer: Callable[..., Tensor], *, by_slice: bool) -> None:
        self.inferer, self.by_slice = inferer, by_slice

    def __call__(self, inputs: Tensor, network: Any) -> Tensor:
        """Map `(B, C, x, y, z)` to `(B, K, x, y, z)`."""
        images = inputs.movedim(4, 1).flatten(0, 1) if self.by_slice else inputs
        inferer = copy.copy(self.inferer)  # SliceInferer changes itself
        logits = main_output(inferer(images, network), images).as_subclass(Tensor)
        if self.by_slice:
            logits = logits.unflatten(0, (len(inputs), -1)).movedim(1, 4)
        return logits.float().softmax(1)


def blend_widely(inputs: Tensor, function: Callable[[Tensor], Tensor], dims: int) -> Tensor:
    """Apply a function that treats all sizes alike, in windows that only bound its memory."""
    return WindowInferer([512 if dims == 2 else 128] * dims).blend(inputs, function)
