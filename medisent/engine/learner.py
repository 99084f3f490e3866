"""The state that training changes: a method's weights, their moving average and the optimizer."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from medisent.data.transfer import send
from medisent.engine.devices import autocast, keep_small_maps_in_float32, uses_bfloat16
from medisent.engine.method import Method, Update
from medisent.engine.ranks import Ranks
from medisent.engine.settings import TrainingSettings
from medisent.losses.pooling import pooling
from medisent.optimizers import WarmupDecay


class NotFiniteError(ArithmeticError):
    """A loss, gradient or weight became NaN or infinite. All ranks raise this in the same step."""


class Applied(NamedTuple):
    """One update's losses, followed by its gradient's norm, still on the device."""

    names: list[str]
    values: Tensor


def checked_terms(names: list[str], values: list[float]) -> dict[str, float]:
    """Return an update's losses by name, or raise if a loss or the gradient is not finite."""
    terms = dict(zip(names, values[:-1], strict=True))
    if broken := [name for name, value in terms.items() if not math.isfinite(value)]:
        raise NotFiniteError(f"the loss term {' and '.join(map(repr, broken))}")
    if not math.isfinite(values[-1]):
        raise NotFiniteError(f"the gradient of {', '.join(map(repr, names))}")
    return terms


class Learner:
    """Applies a method's updates, with the mean of all ranks' gradients.

    One optimizer serves all groups of modules, since it passes over a weight with no gradient.
    """

    def __init__(
        self,
        method: Method,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        settings: TrainingSettings,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self.optimizer, self.scheduler, method.weights = optimizer, scheduler, settings.weights
        self.settings, self.device, self.ranks = settings, device, ranks
        self.method = method.to(device).train()
        self.averaged = copy.deepcopy(self.method).eval().requires_grad_(False)
        self.parameters = {
            name: [weight for module in modules for weight in module.parameters()]
            for name, modules in self.method.groups().items()
        }
        # The config's optimizer knows the network. Critics and other helpers join its first group.
        known = {
            *method.network.parameters(),
            *(w for g in optimizer.param_groups for w in g["params"]),
        }
        optimizer.param_groups[0]["params"] += [w for w in method.parameters() if w not in known]
        may_choose = settings.precision != "auto" or device.type != "cpu" or method.BFLOAT16_ON_CPU
        self.mixed = may_choose and uses_bfloat16(settings.precision, device)
        if self.mixed and device.type == "cpu":
            keep_small_maps_in_float32(self.method)
        if settings.compile:
            _compile(self.method.network)

    def step(self, batch: Any, progress: float, meanwhile: Callable[[], None]) -> list[Applied]:
        """Apply a batch's updates without waiting for a GPU. `meanwhile` runs as the GPU works."""
        updates, applied = self.method.step(batch, progress), []
        while True:
            with self._autocast(), pooling(self.ranks.add_up, self.ranks.size):
                update = next(updates, None)
            if update is None:
                break
            stage_progress = progress if update.progress is None else update.progress
            applied.append(self._apply(update, stage_progress, meanwhile))
        self.ranks.copy_first(self.method.set_by_data())
        return applied

    def _autocast(self) -> torch.autocast:
        return autocast(self.device, self.mixed)

    def _apply(self, update: Update, progress: float, meanwhile: Callable[[], None]) -> Applied:
        settings, parameters = self.settings, self.parameters[update.group]
        terms = torch.stack([term.float() for term in update.terms.values()])
        weights = torch.tensor([float(settings.weight(name, progress)) for name in update.terms])
        terms.backward(send(weights, self.device), inputs=parameters)
        meanwhile()
        terms = self._over_ranks(terms.detach(), parameters)
        norm = _clip(
            [weight.grad for weight in parameters if weight.grad is not None], settings.clip
        )
        if isinstance(self.scheduler, WarmupDecay):
            self.scheduler.follow(progress)
        with self._autocast():
            self.optimizer.step()
        for weight in parameters:
            weight.grad = None
        return Applied(list(update.terms), torch.cat([terms, norm[None].to(terms)]))

    def _over_ranks(self, terms: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        """Average the gradients over all ranks in one message, and return the mean losses."""
        if self.ranks.size == 1:
            return terms
        reached = terms.new_tensor([weight.grad is not None for weight in parameters])
        slopes = [
            torch.zeros_like(weight) if weight.grad is None else weight.grad
            for weight in parameters
        ]
        parts = [terms, reached, *(slope.flatten() for slope in slopes)]
        means = self.ranks.add_up(torch.cat(parts)) / self.ranks.size
        terms, reached, *flat = means.split(list(map(len, parts)))
        for weight, slope, mean, used in zip(
            parameters, slopes, flat, reached.tolist(), strict=True
        ):
            weight.grad = slope.copy_(mean.view(weight.shape)) if used else None
        return terms

    @torch.no_grad()
    def average(self, steps: int) -> None:
        """Update the weights' moving average. Its horizon starts short, to forget the start."""
        share = max(1 - self.settings.averaging, 10 / (steps + 9))
        averaged, live = self.averaged.network.state_dict(), self.method.network.state_dict()
        if floats := [name for name, tensor in live.items() if tensor.is_floating_point()]:
            torch._foreach_lerp_([averaged[n] for n in floats], [live[n] for n in floats], share)
        if counts := [name for name, tensor in live.items() if not tensor.is_floating_point()]:
            torch._foreach_copy_([averaged[n] for n in counts], [live[n] for n in counts])

    def check(self) -> None:
        """Raise unless all weights are finite."""
        for name, tensor in self.method.state_dict().items():
            if not tensor.isfinite().all():
                raise NotFiniteError(f"the weight {name!r}")

    def state_dict(self) -> dict[str, Any]:
        """Return the weights, their average and the optimizer's state, for a checkpoint."""
        return {
            "method": self.method.state_dict(),
            "averaged": self.averaged.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the optimizer and the moving average from `state_dict`."""
        self.method.load_state_dict(state["method"])
        self.averaged.network.load_state_dict(state["averaged"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scheduler"]:
            self.scheduler.load_state_dict(state["scheduler"])


def _clip(gradients: list[Tensor], largest: float) -> Tensor:
    """Clip the gradients' norm in a few kernels on any device, and return the unclipped norm."""
    norm = torch.stack(torch._foreach_norm(gradients)).norm()
    torch._foreach_mul_(gradients, (largest / (norm + 1e-6)).clamp(max=1.0))
    return norm


def _compile(network: nn.Module) -> None:
    """Compile the methods that each module lists in `COMPILED`, as steps bypass `forward`."""
    for module in network.modules():
        for name in getattr(module, "COMPILED", ()):
            setattr(module, name, torch.compile(getattr(module, name)))
