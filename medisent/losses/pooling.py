"""Sums over a batch that is spread over several processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_POOL: ContextVar[tuple[Callable[[Tensor], Tensor], int] | None] = ContextVar("pool", default=None)


@contextmanager
def pooling(add_up: Callable[[Tensor], Tensor], size: int) -> Iterator[None]:
    """Within this block, `pooled` sums a tensor over all processes of a distributed run."""
    token = _POOL.set((add_up, size) if size > 1 else None)
    try:
        yield
    finally:
        _POOL.reset(token)


def pooled(sums: Tensor) -> Tensor:
    """Return the sums over all processes' batches. Each must call this equally often.

    The gradient is that of this process's part times their number, since the trainer averages it.
    """
    if (pool := _POOL.get()) is None:
        return sums
    add_up, size = pool
    return add_up(sums.detach().clone()) + size * (sums - sums.detach())
