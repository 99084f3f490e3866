"""The bundles' default optimizer and learning-rate schedule."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any

import torch
from pydantic import Field, validate_call
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import LRScheduler

from medisent.data.transfer import send
from medisent.settings import NonNegative, Positive

#: On a GPU, matrices of up to so many rows and columns are padded to share one batch.
SHARED_ROWS, SHARED_COLUMNS = 128, 1152


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values of a matrix, or a stack, towards 1, by four Newton-Schulz steps.

    Each step multiplies it by a polynomial of its Gram matrix. Those small factors are gathered
    first, in float32, which for a wide matrix is a third of the work. A GPU in bfloat16 is quicker
    without that.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT).mT
    if not matrix.is_cpu and torch.is_autocast_enabled(matrix.device.type):
        matrix = (matrix / (matrix.norm(dim=(-2, -1), keepdim=True) + 1e-7)).bfloat16()
        for _ in range(4):
            matrix = _step_factor(matrix @ matrix.mT) @ matrix
        return matrix
    with torch.autocast("cpu", enabled=False):
        return _whole_factor(matrix @ matrix.mT) @ matrix


def _whole_factor(gram: Tensor) -> Tensor:
    """Return the factors that orthogonalise matrices, given their Gram matrices."""
    norm = gram.diagonal(0, -2, -1).sum(-1)[..., None, None].sqrt() + 1e-7
    product = factor = _step_factor(gram := gram / norm**2)
    for _ in range(3):
        factor = _step_factor(gram := factor @ gram @ factor)
        product = factor @ product
    return product / norm


@torch.autocast("cpu", enabled=False)
def orthogonalise_by_size(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Orthogonalise each matrix on a CPU, batching the Gram matrices that have one size."""
    wide = [matrix.mT if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    results = list(matrices)
    for rows in set(map(len, wide)):
        indices = [index for index, matrix in enumerate(wide) if len(matrix) == rows]
        factors = _whole_factor(torch.stack([wide[index] @ wide[index].mT for index in indices]))
        for index, factor in zip(indices, factors, strict=True):
            result = factor @ wide[index]
            results[index] = result if wide[index] is matrices[index] else result.mT
    return results


def _step_factor(gram: Tensor) -> Tensor:
    multiply_and_add = torch.addmm if gram.ndim == 2 else torch.baddbmm
    factor = multiply_and_add(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(0, -2, -1).add_(3.4445)
    return factor


def orthogonalise_together(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Orthogonalise each matrix in a few GPU kernels, by stacking them with zero padding."""
    stacks, results = defaultdict(list), dict[int, Tensor]()
    for index, (rows, columns) in enumerate(matrix.shape for matrix in matrices):
        stacks[max(rows, SHARED_ROWS), max(columns, SHARED_COLUMNS)].append(index)
    for indices in stacks.values():
        shapes = tuple(matrices[index].shape for index in indices)
        size, places = _layout(shapes, matrices[0].device)
        values = torch.cat([matrices[index].flatten() for index in indices])
        stack = values.new_zeros(size.numel()).index_copy_(0, places, values).view(size)
        values = orthogonalise(stack).flatten().index_select(0, places).float()
        results |= dict(zip(indices, values.split([s.numel() for s in shapes]), strict=True))
    return [results[index].view_as(matrix) for index, matrix in enumerate(matrices)]


@lru_cache(maxsize=64)
def _layout(shapes: tuple[torch.Size, ...], device: torch.device) -> tuple[torch.Size, Tensor]:
    """Return the size of a stack that holds matrices of these shapes, and their places in it."""
    size = torch.Size([len(shapes), *map(max, zip(*shapes, strict=True))])
    stack = torch.arange(size.numel()).view(size)
    places = [stack[n, :rows, :columns].flatten() for n, (rows, columns) in enumerate(shapes)]
    return size, send(torch.cat(places), device)


class Muon(torch.optim.Optimizer):
    """Muon for wide convolutions (Jordan et al. 2024), and AdamW for all other weights.

    Muon is Nesterov momentum, orthogonalised for each layer. torch's own takes no convolutions, and
    always computes in bfloat16, which most CPUs only emulate. This one does so only on a GPU.

    Args:
        params: The weights, or groups of them.
        lr: AdamW's rate, which a scheduler changes.
        muon_lr: Muon's rate. It changes in proportion to `lr`.
        momentum: Muon's momentum, and AdamW's first beta.
        weight_decay: Decoupled from the gradient.
    """

    @validate_call
    def __init__(
        self,
        params: Any,
        lr: Positive = 3e-3,
        muon_lr: Positive = 0.03,
        momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9,
        weight_decay: NonNegative = 0.05,
    ) -> None:
        rates = {"lr": lr, "muon_factor": muon_lr / lr}
        super().__init__(params, rates | {"momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update each weight that has a gradient."""
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if rest := [weight for weight in weights if not is_wide(weight)]:
                self._adamw(rest, group)
            if wide := [weight for weight in weights if is_wide(weight)]:
                self._muon(wide, group)

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.state[weight] = moments | {"step": torch.zeros(())}
        first, second, steps = (
            [self.state[weight][name] for weight in weights]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            weights, [weight.grad for weight in weights], first, second, [], steps, foreach=True,
            lr=group["lr"], beta1=group["momentum"], beta2=0.999, eps=1e-8,
            weight_decay=group["weight_decay"], amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        # With the channels last, neither of these is a copy.
        moved = [weight.movedim(1, -1) for weight in weights]
        gradients = [weight.grad.movedim(1, -1).flatten(1) for weight in weights]
        for weight, gradient in zip(weights, gradients, strict=True):
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(gradient)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        ahead = torch._foreach_lerp(gradients, velocities, group["momentum"])
        on_cpu = weights[0].device.type == "cpu"  # where padding costs, and kernels are free
        updates = (orthogonalise_by_size if on_cpu else orthogonalise_together)(ahead)
        shaped = [update.reshape_as(w) for update, w in zip(updates, moved, strict=True)]
        rate = group["lr"] * group["muon_factor"]
        torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        torch._foreach_add_(moved, shaped, alpha=-rate)


def is_wide(weight: Tensor) -> bool:
    """Return whether a weight belongs to a convolution with 16 or more inputs and outputs."""
    return weight.ndim > 2 and min(weight.shape[:2]) >= 16


class WarmupDecay(LRScheduler):
    """Warms the rate up, holds it, and lets it fall linearly to 0.

    It goes by the share of the budget that is spent, since a budget may be in minutes.

    Args:
        optimizer: Whose rates are the peak.
        warmup: The share of the run in which the rate rises.
        hold: The share of the run after which the rate falls.
    """

    @validate_call
    def __init__(
        self,
        optimizer: Any,
        warmup: Annotated[float, Field(gt=0, le=1)] = 0.03,
        hold: Annotated[float, Field(ge=0, lt=1)] = 0.3,
    ) -> None:
        self.optimizer, self.warmup, self.hold = optimizer, warmup, hold
        self.base_lrs = [group["lr"] for group in optimizer.param_groups]

    def follow(self, progress: float) -> None:
        """Set the rates for a share of the run, from 0 to 1."""
        share = min(progress / self.warmup + 0.02, 1.0, (1 - progress) / (1 - self.hold) + 0.01)
        for group, peak in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = peak * share


class Every(LRScheduler):
    """Steps another scheduler once every `steps` steps, as MONAI's handler does once an epoch."""

    def __init__(self, scheduler: LRScheduler, steps: int) -> None:
        self.scheduler, self.steps, self.taken = scheduler, steps, 0

    def step(self, epoch: int | None = None) -> None:
        """Count a training step."""
        self.taken += 1
        if self.taken % self.steps == 0:
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """Return the count of steps and the wrapped scheduler's state, for a checkpoint."""
        return {"taken": self.taken, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the schedule from `state_dict`."""
        self.taken = state_dict["taken"]
        self.scheduler.load_state_dict(state_dict["scheduler"])
