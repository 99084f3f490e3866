"""The processes of a `torchrun` job. Importing this, or working alone, does not load torch."""

from __future__ import annotations

import atexit
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from medisent.errors import MedisentError, RunError

if TYPE_CHECKING:
    from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")

#: How long a rank waits for one that has work of its own, such as filling the cache.
PATIENCE = timedelta(hours=24)


class Ranks(NamedTuple):
    """This process among all. Every rank must call each method, in the same order.

    Attributes:
        rank: From 0, which alone writes what is common to all.
        size: How many there are.
        patient: The process group for Python objects.
    """

    rank: int = 0
    size: int = 1
    patient: Any = None

    def gather(self, value: Item) -> list[Item]:
        """Return each rank's value."""
        values = [value] * self.size
        if self.size > 1:
            with _collective() as dist:
                dist.all_gather_object(values, value, self.patient)
        return values

    def first(self, work: Callable[[], Result]) -> Result:
        """Do the work on rank 0 alone, and give all ranks its result or its error."""
        with self.agreeing():
            result: list[Any] = [None if self.rank else work()]
        if self.size > 1:
            with _collective() as dist:
                dist.broadcast_object_list(result, 0, self.patient)
        return result[0]

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Share the items out, and give all ranks the results, in order."""
        with self.agreeing():
            results = list(map(work, items[self.rank :: self.size]))
        shares = self.gather(results)
        return [shares[n % self.size][n // self.size] for n in range(len(items))]

    @contextmanager
    def agreeing(self) -> Iterator[None]:
        """Wait for all ranks to leave this block. If one refuses its input, they all do."""
        try:
            yield
        except MedisentError as error:
            self.gather(error)
            raise
        for rank, refusal in enumerate(self.gather(None)):
            if refusal is not None:
                raise type(refusal)(f"On rank {rank}: {refusal}")

    def add_up(self, tensor: Tensor) -> Tensor:
        """Replace a tensor's values by their sums over all ranks."""
        if self.size > 1:
            with _collective() as dist:
                dist.all_reduce(tensor)
        return tensor

    def copy_first(self, tensors: Sequence[Tensor]) -> None:
        """Copy tensors of one device from rank 0 to all other ranks, in one message."""
        if self.size > 1 and tensors:
            import torch

            flat = torch.cat([tensor.detach().flatten().double() for tensor in tensors])
            with _collective() as dist:
                dist.broadcast(flat, 0)
            for tensor, values in zip(
                tensors, flat.split([t.numel() for t in tensors]), strict=True
            ):
                tensor.detach().copy_(values.view(tensor.shape))


ALONE = Ranks()


def world_size() -> int:
    """Return how many processes `torchrun` has started; 1 without it."""
    return int(os.environ.get("WORLD_SIZE") or 1) if "RANK" in os.environ else 1


def join() -> Ranks:
    """Return the ranks of `torchrun`, which the first call connects; or else this process alone."""
    return _connected() if world_size() > 1 else ALONE


@functools.cache
def _connected() -> Ranks:
    import torch

    from medisent.engine.devices import choose_device

    with _collective() as dist:
        if not dist.is_initialized():
            on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
            if on_gpus and int(os.environ.get("LOCAL_RANK", 0)) < torch.cuda.device_count():
                torch.cuda.set_device(choose_device("cuda"))
            # After a restart, the launcher's store still holds the lost ranks' addresses.
            store, rank, size = next(dist.rendezvous("env://"))
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
            backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        patient = dist.new_group(backend="gloo", timeout=PATIENCE)
    if dist.get_rank():
        logging.getLogger("medisent").setLevel(logging.CRITICAL)
    return Ranks(dist.get_rank(), dist.get_world_size(), patient)


@contextmanager
def _collective() -> Iterator[Any]:
    import torch.distributed

    try:
        yield torch.distributed
    except RuntimeError as error:
        cause = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0].partition("\n")[0]
        raise RunError(
            f"Another rank was lost, or cannot be reached ({cause}). "
            "Repeat the command; to go on with a training, add --resume."
        ) from error
