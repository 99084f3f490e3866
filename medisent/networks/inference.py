"""Running a network over a whole scan, with sliding windows where it is too large."""

import copy
import itertools
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from medisent.networks.blocks import crop, main_output
from medisent.networks.stitching import stitched
from medisent.slabs import along_z, in_plane, joined, slices_in_slab

#: How many voxels go through the network at once, unless one window alone has more.
VOXELS_AT_ONCE, VOXELS_AT_ONCE_ON_GPU = 2**18, 2**23
#: Windows of up to so many voxels go at least two at a time.
VOXELS_IN_PAIRS = 2**20
#: The 3D windows of a larger scan are blended as logits, which is quicker.
VOXELS_AS_PROBABILITIES = 2**21
#: A scan of more voxels stays on the CPU, and its windows are stitched together there.
VOXELS_ON_DEVICE = 2**24


class Inferer(ABC):
    """Base class for whole-scan inference. It avoids importing MONAI, which takes seconds."""

    @abstractmethod
    def __call__(self, inputs: Tensor, network: Any) -> Tensor:
        """Apply the network to scans `(B, C, x, y, z)`. The result is on their device."""

    def frames(self, images: Iterable[Tensor], network: Any) -> Iterator[Tensor]:
        """Yield the output `(K, x, y, z)` for each frame `(C, x, y, z)` of one scan."""
        return (self(image[None], network)[0] for image in images)

    def slabs(self, image: Tensor, network: Any) -> Iterator[Tensor]:
        """Yield the output for one frame in slabs `(K, x, y, n)`, so that it need not be held."""
        return self.frames([image], network)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


def placed(image: Tensor, device: torch.device) -> Tensor:
    """Move a scan to the device, unless the scan and its probabilities might not fit there."""
    return image.to(device) if image.numel() <= VOXELS_ON_DEVICE else image


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed, on a GPU or on the CPU."""
    is_said = re.search("DefaultCPUAllocator|MPS backend out of memory", str(error))
    return bool(is_said) or isinstance(error, MemoryError | torch.OutOfMemoryError)


class _Batches:
    """Applies a function to windows on a device, and to fewer at once when memory runs short."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], device: torch.device, size: torch.Size
    ) -> None:
        self.function, self.device = function, device
        # For a batch of one, torch leaves oneDNN for a kernel that is several times as slow.
        least = 2 if size.numel() <= VOXELS_IN_PAIRS else 1
        self.at_once = max(_voxels_at_once(device) // size.numel(), least)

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
        """Return the network's outputs, on the device of the inputs."""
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
        """Return the class probabilities.

        Windows run on `device`, by default the network's, and are stitched where `inputs` is.
        """
        inputs, device = inputs.as_subclass(Tensor), device or _device_of(network)
        if self._blends_logits(inputs):
            scans = (joined(self._of_logits(scan, network, device)) for scan in inputs)
            return torch.stack(list(scans)) if len(inputs) > 1 else next(scans)[None]
        return self.blend(inputs, partial(self._probabilities, network), device)

    def slabs(self, image: Tensor, network: Any) -> Iterator[Tensor]:
        """Yield the output in slabs: a few slices in 2D, and one row of windows in 3D."""
        device = _device_of(network)
        if len(self.window) == 2:
            count = max(_voxels_at_once(device or image.device) // image[0, ..., 0].numel(), 1)
            return (self(part[None], network)[0] for part in image.split(count, 3))
        if self._blends_logits(image[None]):
            return self._of_logits(image, network, device)
        function = partial(self._probabilities, network)
        return (part[0] for part in self._stitched(image[None], function, device))

    def _probabilities(self, network: Callable[[Tensor], Tensor], windows: Tensor) -> Tensor:
        total = _logits(network, windows).softmax(1)
        for view in self.views[1:]:
            total = total + _logits(network, windows.flip(view)).softmax(1).flip(view)
        return total / len(self.views) if self.views[1:] else total

    def _blends_logits(self, inputs: Tensor) -> bool:
        sizes = zip(self.window, inputs.shape[2:], strict=False)
        is_large = inputs.shape[2:].numel() > VOXELS_AS_PROBABILITIES
        return (
            len(self.window) == 3
            and not self.views[1:]
            and is_large
            and any(w < n for w, n in sizes)
        )

    def _of_logits(self, image: Tensor, network: Any, device: Any) -> Iterator[Tensor]:
        """Blend the logits, as nnU-Net does, and at the resolution that the network has them in."""
        stride = getattr(network, "logit_stride", None)
        if stride is None or any(width % by for width, by in zip(self.window, stride, strict=True)):
            function, stride = partial(_logits, network), [1, 1, 1]
        else:
            function = network.coarse_logits
        parts = (part[0] for part in self._stitched(image[None], function, device, stride))
        *plane, depth = (n + -n % by for n, by in zip(image.shape[1:], stride, strict=True))
        count, left = slices_in_slab(len(first := next(parts)), plane), image.shape[3]
        for slab in along_z(itertools.chain([first], parts), depth // stride[2], depth, count):
            if left > 0:
                logits = in_plane(slab, plane)[:, : image.shape[1], : image.shape[2], :left]
                yield logits.permute(3, 0, 2, 1).softmax(1).permute(1, 3, 2, 0)
            left -= count

    def _stitched(
        self,
        inputs: Tensor,
        function: Callable[[Tensor], Tensor],
        device: torch.device | None,
        stride: Sequence[int] | None = None,
    ) -> Iterator[Tensor]:
        size = torch.Size(map(min, self.window, inputs.shape[2:]))
        batches = _Batches(function, device or inputs.device, size)
        options = {"overlap": self.overlap, "stride": stride or [1] * len(size)}
        return stitched(inputs, batches, self.window, at_once=batches.at_once, **options)  # type: ignore[arg-type]

    def frames(self, images: Iterable[Tensor], network: Any) -> Iterator[Tensor]:
        """Yield each frame's output. Frames are batched together, to fill a GPU's batch."""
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
        if len(self.window) == 2 and inputs.ndim == 5:
            outputs = self.blend(inputs.movedim(4, 1).flatten(0, 1), function, device)
            return outputs.unflatten(0, (len(inputs), -1)).movedim(1, 4)
        if all(map(operator.ge, self.window, inputs.shape[2:])):
            return _Batches(function, device or inputs.device, inputs.shape[2:])(inputs)
        return torch.cat(list(self._stitched(inputs, function, device)), -1)


def _logits(network: Callable[[Tensor], Tensor], windows: Tensor) -> Tensor:
    return main_output(network(windows), windows).float()


def _device_of(network: Any) -> torch.device | None:
    weights = network.parameters() if isinstance(network, nn.Module) else ()
    return next((weight.device for weight in weights), None)


class PaddingInferer(WindowInferer):
    """Sliding windows for a network that takes only some sizes: smaller scans are padded."""

    def __call__(
        self,
        inputs: Tensor,
        network: Callable[[Tensor], Tensor],
        device: torch.device | None = None,
    ) -> Tensor:
        """Return the class probabilities, with every window padded to the full size."""
        size = inputs.shape[2:]
        missing = [max(width - n, 0) for width, n in zip([*self.window, 0], size, strict=False)]
        padded = nn.functional.pad(inputs, [width for n in missing[::-1] for width in (0, n)])
        return crop(super().__call__(padded, network, device), size)

    def slabs(self, image: Tensor, network: Any) -> Iterator[Tensor]:
        """Yield the probabilities in slabs; a scan that is smaller than the window is one slab."""
        is_padded = len(self.window) == 3 and any(map(operator.gt, self.window, image.shape[1:]))
        return self.frames([image], network) if is_padded else super().slabs(image, network)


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
