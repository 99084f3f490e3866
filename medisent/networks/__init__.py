"""Networks as plain `torch.nn.Module`s, in 2D or 3D and for images of any size.

They are built from plain arguments, as MONAI's are, and know nothing of settings or runs. Images
are `(B, C, *spatial)`, with values from 0 to 1. `forward` gives class logits, background first.
`decompose` takes an image apart into content and style, and `render` draws one from them.

Example:
    >>> import torch
    >>> network = SDNet(spatial_dims=2, in_channels=1, out_channels=4)
    >>> first, second = map(network.decompose, torch.rand(2, 1, 1, 48, 40))
    >>> network.render(first.content, second.style).shape
    torch.Size([1, 1, 48, 40])
"""

from medisent.networks.dgnet import DGNet
from medisent.networks.encoders import Parts, WrappedEncoder
from medisent.networks.matcher import RegistrationNetwork
from medisent.networks.munit import MUNIT, Translator
from medisent.networks.pseudo_healthy import PseudoHealthy
from medisent.networks.sdnet import SDNet
from medisent.networks.unet import UNet
from medisent.networks.vmfnet import VMFNet
from medisent.networks.windows import sliding_windows

__all__ = [
    "MUNIT",
    "DGNet",
    "Parts",
    "PseudoHealthy",
    "RegistrationNetwork",
    "SDNet",
    "Translator",
    "UNet",
    "VMFNet",
    "WrappedEncoder",
    "sliding_windows",
]
