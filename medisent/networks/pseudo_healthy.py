"""The segmentor, generator and reconstructor of pseudo-healthy synthesis (Xia et al. 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from medisent.fields import smooth
from medisent.networks.blocks import require_one_channel
from medisent.networks.encoders import Parts
from medisent.networks.graphs import Traceable
from medisent.networks.unet import UNet


def gate_of(mask: Tensor, margin: int) -> Tensor:
    """Return 1 within `margin` voxels of a mask in plane, a half on the next voxel, and else 0."""
    if mask.ndim == 5:
        slices = gate_of(mask.movedim(-1, 1).flatten(0, 1), margin)
        return slices.unflatten(0, (len(mask), -1)).movedim(1, -1)
    offsets = torch.arange(-margin - 1, margin + 2, device=mask.device)
    distance = (offsets[:, None] ** 2 + offsets**2).sqrt()
    discs = torch.stack([distance < margin + 0.5, distance < margin + 1.5])[:, None].float()
    reached = functional.conv2d(mask.float(), discs, padding=margin + 1) > 0.5
    return reached.float().mean(1, keepdim=True)


class PseudoHealthy(Traceable):
    """Splits an image `(B, 1, *spatial)` into a healthy image and a mask, and joins the two again.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Must be 1.
        out_channels: The classes of lesion, and the background.
        gated: Whether the generator only fills a hole, whose content it never sees.
        segmentor: Gives the mask's logits. By default a `UNet`, as the next two are.
        generator: If `gated`, from 4 channels to 2, and else from 1 to 1.
        reconstructor: From the healthy image and a channel for each class, to 1.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        *,
        gated: bool = True,
        segmentor: UNet | None = None,
        generator: nn.Module | None = None,
        reconstructor: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.example = in_channels, *[64] * spatial_dims
        require_one_channel(self, in_channels)
        dims, self.gated = spatial_dims, gated
        self.segmentor = segmentor or UNet(dims, 1, out_channels)
        self.generator = generator or UNet(dims, *((4, 2) if gated else (1, 1)), norm=None)
        self.reconstructor = reconstructor or UNet(
            dims, out_channels, 1, widths=[16, 32], norm=None
        )

    def decompose(self, image: Tensor, margin: int = 2) -> Parts:
        """Return the healthy image as the content, and the lesions' probabilities as the style.

        The generator fills in the mask and `margin` voxels around it, with no hints.
        """
        lesions = self(image).softmax(1)[:, 1:]
        gate = gate_of(lesions.sum(1, keepdim=True) > 0.5, margin)
        nothing = torch.zeros_like(image)
        healthy = self.heal(image, gate, torch.cat([nothing, nothing], 1), nothing)
        return Parts(healthy, lesions, self.render(healthy, lesions))

    def forward(self, image: Tensor) -> Tensor:
        """Return the class logits."""
        return self.segmentor(image)

    def heal(self, image: Tensor, gate: Tensor, hints: Tensor, trusted: Tensor) -> Tensor:
        """Return the healthy image.

        Args:
            image: With its lesions.
            gate: From `gate_of`. Where it is 0, a gated generator changes nothing.
            hints: The image mirrored about the body's midline, and a healthy slice nearby.
            trusted: From 0 to 1: where the mirror image is healthy tissue.
        """
        if not self.gated:
            return 0.3 + 0.25 * self.generator(4 * image - 1)
        hole, hint, neighbour = (gate > 0).float(), hints[:, :1] * trusted, hints[:, 1:]
        given = [(4 * image - 1) * (1 - hole), hole, 4 * hint - trusted, trusted]
        coarse, gain = self.generator(torch.cat(given, 1)).chunk(2, 1)
        # A network this small draws no fine texture, so it borrows the other side's. Where that
        # is diseased too, it takes the nearby slice's, but not its strong edges.
        detail = hint - trusted * smooth(hint, 2) / smooth(trusted, 2).clamp(min=1e-3)
        detail = detail + (1 - trusted) * 0.08 * ((neighbour - smooth(neighbour, 2)) / 0.08).tanh()
        return torch.lerp(image, 0.3 + 0.25 * coarse + 2 * gain.sigmoid() * detail, gate)

    def render(self, healthy: Tensor, masks: Tensor) -> Tensor:
        """Return the image with the lesions of `masks`, which has a channel for each class."""
        return healthy + 0.25 * self.reconstructor(torch.cat([4 * healthy - 1, masks], 1))
