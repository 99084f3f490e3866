"""The `inferer` of the segmenting bundles."""

from typing import Annotated

from pydantic import validate_call

from medisent.networks.adaptation import AdaptingInferer
from medisent.networks.fast import FastInferer
from medisent.networks.inference import Inferer, PaddingInferer, WindowInferer
from medisent.settings import Count, Listed, per_axis


@validate_call
def sliding_windows(
    window: Annotated[list[Count], Listed] | None,
    overlap: float,
    flips: bool | None,
    spatial_dims: int,
    *,
    padded: bool = False,
    fast: bool = False,
    margin: int = 16,
    multiple: int = 1,
    one_piece: bool | None = False,
    adapt_steps: int = 0,
    adapt_rate: float = 1e-4,
) -> Inferer:
    """Return an inferer that maps a scan `(B, C, x, y, z)` to class probabilities.

    Args:
        window: The largest window, in voxels.
        overlap: The share by which windows overlap.
        flips: Whether to average over every mirrored view.
        spatial_dims: The network's. With 2, it runs on each slice.
        padded: Whether every window must have the full size.
        fast: Whether a cine's later frames are segmented only near the first frame's structures.
        margin: For `fast`: how near, in voxels.
        multiple: For `fast`: the network's overall stride.
        one_piece: For `fast`: whether post-processing removes small stray pieces.
        adapt_steps: Steps of learning to reconstruct each scan before segmenting it.
        adapt_rate: Adam's rate in those steps.
    """
    size = per_axis(window or [256 if spatial_dims == 2 else 96], spatial_dims)
    windows = (PaddingInferer if padded else WindowInferer)(
        size, overlap=overlap, flips=bool(flips)
    )
    if adapt_steps:
        return AdaptingInferer(windows, steps=adapt_steps, rate=adapt_rate)
    if fast:
        return FastInferer(windows, margin=margin, multiple=multiple, one_piece=bool(one_piece))
    return windows
