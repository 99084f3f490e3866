"""Running a registration network over a whole pair of scans, and improving its field."""

import torch
from torch import Tensor

from medisent.fields import along_axes, gaussian_weights, in_view, regrid, warp
from medisent.losses.alignment import huber_penalty
from medisent.networks.inference import VOXELS_AT_ONCE, Inferer
from medisent.networks.matcher import RegistrationNetwork

#: Adam's rate, in cells of the field's grid, and the deviation in them of each change's smoothing.
RATE, SMOOTHING = 0.05, 1.5


class FieldInferer(Inferer):
    """Maps pairs `(B, 2, x, y, z)` to fields `(B, 3, x, y, z)`. A 2D one keeps within each slice.

    Args:
        steps: Of refinement, which lowers the difference of the matched features by Adam.
        smoothness: The weight of the Huber penalty on what it adds.
    """

    def __init__(self, *, steps: int = 0, smoothness: float = 1.0) -> None:
        self.steps, self.smoothness = steps, smoothness

    def __call__(self, inputs: Tensor, network: RegistrationNetwork) -> Tensor:
        """Return the displacement fields, computed on the device of `inputs`."""
        if len(network.steps) == 3:
            return self._field(inputs, network)
        slices = inputs.movedim(-1, 1).flatten(0, 1)
        parts = slices.split(max(VOXELS_AT_ONCE // slices[0, 0].numel(), 1))
        fields = torch.cat([self._field(part, network) for part in parts])
        fields = torch.cat([fields, torch.zeros_like(fields[:, :1])], 1)
        return fields.unflatten(0, (len(inputs), -1)).movedim(1, -1)

    def _field(self, pairs: Tensor, network: RegistrationNetwork) -> Tensor:
        size, (moving, fixed) = pairs.shape[2:], network.pyramids(pairs)
        velocity = network.matcher(moving, fixed, network.extent(size))[-1]
        if self.steps:
            with torch.inference_mode(False), torch.enable_grad():
                given = (tensor.detach().clone() for tensor in (velocity, moving[0], fixed[0]))
                velocity = self._refine(network, network.extent(size), *given)
        return network.field(velocity, size)

    def _refine(
        self,
        network: RegistrationNetwork,
        extent: list[float],
        start: Tensor,
        moving: Tensor,
        fixed: Tensor,
    ) -> Tensor:
        grid = start.shape[2:]
        spacing = [length / n for length, n in zip(extent, grid, strict=True)]
        smooth = [
            gaussian_weights(n, n, start.new_tensor(SMOOTHING * min(spacing) / length))
            for n, length in zip(grid, extent, strict=True)
        ]
        change = torch.zeros_like(start, requires_grad=True)
        optimizer = torch.optim.Adam([change], RATE, eps=1e-12)
        for step in range(self.steps):
            added = along_axes(change, smooth)
            field = regrid(network.matcher.displacement(start + added), fixed.shape[2:])
            moved = warp(moving, field)
            trust = (moved[:, -1:] * fixed[:, -1:] * in_view(field)).detach()
            difference = (moved - fixed)[:, :-1].square().mean(1, keepdim=True).log1p()
            loss = (trust * difference).mean() + self.smoothness * huber_penalty(added, spacing)
            optimizer.param_groups[0]["lr"] = RATE * (1 - step / self.steps)
            optimizer.zero_grad()
            loss.backward(inputs=[change])
            optimizer.step()
        return (start + along_axes(change, smooth)).detach()
