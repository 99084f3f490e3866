"""Matching two sets of maps by a smooth field, with no learning."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medisent.fields import along_axes, gaussian_weights, per_component, regrid, warp
from medisent.networks.matcher import Step

#: For each step of the alignment: the maps' blur, and its window, in the finest voxels.
SCHEDULE = ((6.0, 30.0), (4.0, 24.0), (2.0, 18.0), (1.0, 14.0))
#: The field has a point for so many of the maps' voxels along each axis.
COARSER = 4
#: The deviation of the misalignment that is expected, and the log odds of a whole unit of Dice.
USUAL_MM, EVIDENCE = 6.0, 15.0


class Aligner(nn.Module):
    """Finds the smooth displacement field that aligns moving feature maps with fixed maps."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = nn.ModuleList(Step(window, learnt=False) for _, window in SCHEDULE)

    @torch.no_grad()
    def forward(self, moving: Tensor, fixed: Tensor, steps: Sequence[float]) -> Tensor:
        """Align maps with values of about 0 to 1. `steps` is the relative voxel size by axis."""
        size = fixed.shape[2:]
        extent = [n * step for n, step in zip(size, steps, strict=True)]
        field = fixed.new_zeros(fixed.shape[0], len(size), *(n // COARSER + 1 for n in size))
        with torch.autocast("cuda" if field.is_cuda else "cpu", enabled=False):
            for (sigma, _), step in zip(SCHEDULE, self.steps, strict=True):
                blurs = [
                    gaussian_weights(n, n, field.new_ones(()) * sigma / length)
                    for n, length in zip(size, extent, strict=True)
                ]
                # Blurring flattens the slopes, against which the step's damping is set.
                both = [(8 + 4 * sigma) * along_axes(maps, blurs) for maps in (moving, fixed)]
                trusted = (torch.cat([maps, torch.ones_like(maps[:, :1])], 1) for maps in both)
                field = field + step(*trusted, field, extent)
        return regrid(field, size)


@torch.no_grad()
def believable(field: Tensor, moving: Tensor, fixed: Tensor, steps_mm: Sequence[float]) -> Tensor:
    """Scale a displacement field by how much Dice it gains between two soft masks.

    Two networks' masks differ by their errors too, and matching those would do harm.
    """
    squares = (field * per_component(steps_mm, field)).square().sum(1, keepdim=True)
    size = (squares * fixed).flatten(1).sum(1) / (fixed.flatten(1).sum(1) + 1)
    shares, odds = [n / 4 for n in range(5)], []
    for share in shares:
        moved = warp(moving, share * field)
        dice = 2 * (moved * fixed).flatten(1).sum(1) / ((moved + fixed).flatten(1).sum(1) + 1)
        odds.append(EVIDENCE * dice - share**2 * size / (2 * USUAL_MM**2))
    mean = torch.stack(odds, 1).softmax(1) @ field.new_tensor(shares)
    return field * mean.view(-1, *[1] * (field.ndim - 1))
