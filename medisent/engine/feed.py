"""Getting each step's batch onto the training device."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from medisent.data.sampler import Sampler
from medisent.engine.devices import seed_step


class Feed:
    """Supplies each step's batch on the device, with a reproducible state of torch's generator.

    For a GPU the next batch is cut while a backward pass runs, and is copied and augmented on a
    stream of its own. Its pseudo-labels are then one step old.
    """

    def __init__(self, dataset: Sampler, *, seed: int, rank: int, device: torch.device) -> None:
        self.dataset, self.seed, self.rank, self.device = dataset, seed, rank, device
        self.overlaps = device.type == "cuda"
        self.stream = torch.cuda.Stream(device) if self.overlaps else None
        self.ready: dict[int, tuple[Any, Tensor]] = {}

    def expect(self, step: int) -> None:
        """Start to prepare a later step's batch, if that can overlap with the device's work."""
        if self.overlaps:
            self._draw(step)

    def take(self, step: int) -> Any:
        """Return a step's batch."""
        self._draw(step)
        batch, generator = self.ready.pop(step)
        torch.set_rng_state(generator)
        if self.stream:
            main = torch.cuda.current_stream(self.device)
            main.wait_stream(self.stream)
            for tensor in _tensors(batch):  # or the next batch could be given their memory
                tensor.record_stream(main)
        return batch

    def _draw(self, step: int) -> None:
        if step not in self.ready:
            aside = torch.cuda.stream(self.stream) if self.stream else nullcontext()
            with torch.random.fork_rng([]), aside:
                random = seed_step(self.seed, step, self.device, rank=self.rank)
                self.ready = {step: (self.dataset.draw(random, self.device), torch.get_rng_state())}


def _tensors(parts: Any) -> Iterator[Tensor]:
    for part in parts:
        if isinstance(part, tuple):
            yield from _tensors(part)
        elif isinstance(part, Tensor):
            yield part
