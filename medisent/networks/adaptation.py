"""Fitting a trained network to scans that have no labels."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss
from torch.nn.modules.batchnorm import _BatchNorm

from medisent.networks.inference import VOXELS_AT_ONCE, Inferer, WindowInferer


def batch_norms(network: nn.Module) -> list[_BatchNorm]:
    """Return the layers that keep statistics of their training data."""
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]


@torch.no_grad()
def reestimate_norms(network: nn.Module, batches: Iterable[Tensor]) -> nn.Module:
    """Return a copy whose batch norms hold the statistics of these batches (Li et al. 2018)."""
    network = copy.deepcopy(network).eval()
    for layer in batch_norms(network):
        layer.reset_running_stats()
        layer.train().momentum = None
    for batch in batches:
        network(batch)
    return network.eval()


class AdaptingInferer(Inferer):
    """Tunes a copy of the network to reconstruct each scan, and segments with its best step.

    The network needs `reconstruct(image)` and `adaptable()`. Nothing is random, and nothing is kept
    from one scan to the next.
    """

    def __init__(self, windows: WindowInferer, *, steps: int, rate: float) -> None:
        self.window, self.overlap, self.views = windows.window, windows.overlap, windows.views
        self.steps, self.rate = steps, rate

    def __call__(self, inputs: Tensor, network: Any) -> Tensor:
        """Map `(B, C, x, y, z)` to class probabilities."""
        windows = WindowInferer(self.window, overlap=self.overlap, flips=len(self.views) > 1)
        return torch.cat([windows(scan[None], self.adapt(network, scan)) for scan in inputs])

    def adapt(self, network: Any, scan: Tensor) -> Any:
        """Return a copy of the network that is adapted to one scan `(C, x, y, z)`."""
        with torch.inference_mode(False), torch.enable_grad():
            network, images = copy.deepcopy(network).eval(), self._sample(scan)
            images = images.to(next(network.parameters()).device, copy=True)
            tuned = [w.requires_grad_() for part in network.adaptable() for w in part.parameters()]
            optimizer, lowest, best = torch.optim.Adam(tuned, self.rate), torch.inf, {}
            for step in range(self.steps + 1):
                error = l1_loss(network.reconstruct(images), images)
                if error.item() < lowest:
                    lowest, best = error.item(), copy.deepcopy(network.state_dict())
                if step < self.steps:
                    optimizer.zero_grad()
                    error.backward(inputs=tuned)
                    optimizer.step()
            network.load_state_dict(best)
        return network.requires_grad_(False)

    def _sample(self, scan: Tensor) -> Tensor:
        """The central window: in 2D of evenly spaced slices, so that memory is bounded."""
        for axis, width in enumerate(self.window, 1):
            size = min(width, scan.shape[axis])
            scan = scan.narrow(axis, (scan.shape[axis] - size) // 2, size)
        if len(self.window) == 3:
            return scan[None]
        slices = scan.movedim(-1, 0)
        count = min(max(VOXELS_AT_ONCE // slices[0, 0].numel(), 1), len(slices))
        return slices[torch.linspace(0, len(slices) - 1, count + 2)[1:-1].round().long()]
