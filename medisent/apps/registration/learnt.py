"""A trained run's content code, in the form in which the stages match it beside MIND."""

import torch
from scipy import ndimage
from torch import Tensor

from medisent.apps.registration.levels import blurred
from medisent.networks.inference import VOXELS_AT_ONCE
from medisent.networks.matcher import RegistrationNetwork
from medisent.networks.munit import pad_edges

#: The code's deviation over all its channels together. MIND's is about 0.5.
WEIGHT = 0.5
#: A scan is continued by so many voxels, or its code would show the convolutions' padding.
MARGIN = 8
#: The deviation, in voxels, of the local mean that is taken from the code. That mean depends on
#: what else is in a scan's view, so it differs between two scans.
DETAIL = 2.0


def learnt_code(network: RegistrationNetwork, image: Tensor, known: Tensor, side: int) -> Tensor:
    """Return the code `(C, x, y, z)` of a scan, on the CPU.

    Args:
        network: The run's.
        image: The normalised scan `(x, y, z)`, at the network's spacing and on its device.
        known: `(x, y, z)` on the CPU: false in padding, whose edge is no part of the body.
        side: Whether the scan is of the run's source or its target.
    """
    if not known.any():
        known = ~known
    if not known.all():
        nearest = ndimage.distance_transform_edt(
            ~known.numpy(), return_distances=False, return_indices=True
        )
        image = image[*torch.from_numpy(nearest).to(image.device)]
    if len(network.steps) == 3:
        code = _encoded(network, image[None, None], side)[0]
    else:
        slices = image.movedim(-1, 0)[:, None]
        parts = slices.split(max(VOXELS_AT_ONCE // slices[0].numel(), 1))
        code = torch.cat([_encoded(network, part, side) for part in parts]).movedim(0, -1)
    code = code - blurred(code, DETAIL)
    return code * (WEIGHT / (code[:, known].square().sum(0).mean().sqrt() + 1e-12))


def _encoded(network: RegistrationNetwork, images: Tensor, side: int) -> Tensor:
    margins = [MARGIN] * (images.ndim - 2)
    code = network.code(pad_edges(images, margins, margins), side)
    for axis in range(2, images.ndim):
        code = code.narrow(axis, MARGIN, images.shape[axis])
    return code.cpu()
