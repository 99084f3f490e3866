"""The optimizers of a group of modules."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from medisent.data.transfer import send
from medisent.engine.settings import TrainingSettings

#: On a GPU, matrices of up to so many rows and columns are padded to share one batch.
SHARED_ROWS, SHARED_COLUMNS = 128, 1152


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values of a matrix, or a stack, towards 1, by four Newton-Schulz steps.

    Each step multiplies it by a polynomial of its Gram matrix. In full precision those small
    factors are gathered first, which for a wide matrix is a third of the work.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT).mT
    matrix = matrix / (matrix.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    if torch.is_autocast_enabled(matrix.device.type):
        matrix = matrix.bfloat16()
        for _ in range(4):
            matrix = _step_factor(matrix @ matrix.mT) @ matrix
        return matrix
    gram = matrix @ matrix.mT
    product = factor = _step_factor(gram)
    for _ in range(3):
        factor = _step_factor(gram := factor @ gram @ factor)
        product = factor @ product
    return product @ matrix


def _step_factor(gram: Tensor) -> Tensor:
    multiply_and_add = torch.addmm if gram.ndim == 2 else torch.baddbmm
    factor = multiply_and_add(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(0, -2, -1).add_(3.4445)
    return factor


def orthogonalise_together(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Give the same for each in a few kernels, by stacking them. Zero padding changes nothing."""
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
    """Nesterov momentum, orthogonalised for each layer (Jordan et al. 2024).

    torch's own takes no convolutions, and always computes in bfloat16, which most CPUs only
    emulate. This one does so under autocast.
    """

    def __init__(
        self, parameters: Iterable[Tensor], *, lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update each parameter that has a gradient."""
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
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
            updates = map(orthogonalise, ahead) if on_cpu else orthogonalise_together(ahead)
            shaped = [update.reshape_as(w) for update, w in zip(updates, moved, strict=True)]
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(moved, shaped, alpha=-group["lr"])


def make_optimizers(
    parameters: list[nn.Parameter], settings: TrainingSettings
) -> list[torch.optim.Optimizer]:
    """Return optimizers that share the parameters out. Each group's `peak` is its highest rate."""

    def is_wide(weight: Tensor) -> bool:
        return settings.optimizer == "muon" and weight.ndim > 2 and min(weight.shape[:2]) >= 16

    momentum, decay = settings.momentum, settings.weight_decay
    optimizers: list[torch.optim.Optimizer] = []
    if rest := [weight for weight in parameters if not is_wide(weight)]:
        rate, betas = settings.learning_rate, (momentum, 0.999)
        optimizers.append(torch.optim.AdamW(rest, rate, betas, weight_decay=decay, foreach=True))
    if wide := [weight for weight in parameters if is_wide(weight)]:
        optimizers.append(Muon(wide, lr=settings.muon_rate, momentum=momentum, weight_decay=decay))
    for optimizer in optimizers:
        optimizer.param_groups[0]["peak"] = optimizer.param_groups[0]["lr"]
    return optimizers
