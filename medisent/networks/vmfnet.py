"""vMFNet (Liu et al. 2022): features described by von Mises-Fisher kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from medisent.networks.blocks import NormKind, conv, conv_norm
from medisent.networks.encoders import Parts, as_encoder, covered_size
from medisent.networks.graphs import Traceable


class VMFNet(Traceable):
    """Segments and reconstructs an image from each voxel's likelihoods under vMF kernels.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Of the image.
        out_channels: The classes, and the background.
        features: The length of each voxel's feature vector.
        kernels: How many kernels describe the features. They start at random.
        concentration: How sharply a kernel prefers its direction.
        norm: Of the segmentor and the reconstructor.
        encoder: Any network from the image to `features` maps. By default a `UNet`.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        *,
        features: int = 16,
        kernels: int = 12,
        concentration: float = 30.0,
        norm: NormKind = "batch",
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.example = in_channels, *[64] * spatial_dims
        dims, self.concentration = spatial_dims, concentration
        self.encoder = as_encoder(encoder, dims, in_channels, features)
        self.kernels = nn.Parameter(functional.normalize(torch.randn(kernels, features)))
        self.segmentor, self.reconstructor = (
            nn.Sequential(conv_norm(dims, inputs, 16, norm=norm), conv(dims, 16, outputs))
            for inputs, outputs in ((kernels, out_channels), (features, in_channels))
        )

    def directions(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return unit features at the first level's resolution, and the deepest features."""
        levels = self.encoder.encode(image)
        return functional.normalize(self.encoder.decode(levels).float()), levels[-1]

    def cosines(self, directions: Tensor) -> Tensor:
        """Return each voxel's cosine with each kernel, `(B, J, *spatial)`."""
        last = directions.ndim - 1  # ONNX takes no negative axes here
        return (directions.movedim(1, last) @ functional.normalize(self.kernels).T).movedim(last, 1)

    def likelihoods(self, directions: Tensor) -> Tensor:
        """Return the kernels' shares of each voxel."""
        return (self.concentration * self.cosines(directions).float()).softmax(1)

    def recompose(self, likelihoods: Tensor) -> Tensor:
        """Return the features as far as the kernels can describe them."""
        return (likelihoods.movedim(1, -1) @ functional.normalize(self.kernels)).movedim(-1, 1)

    def forward(self, image: Tensor) -> Tensor:
        """Return the class logits."""
        likelihoods = self.likelihoods(self.directions(image)[0])
        return self.encoder.enlarge(self.segmentor(likelihoods), image.shape[2:])

    def decompose(self, image: Tensor) -> Parts:
        """Return the likelihoods at the encoder's stride, an empty style and the reconstruction."""
        likelihoods = self.likelihoods(self.directions(image)[0])
        rebuilt = self.render(likelihoods, size=image.shape[2:])
        return Parts(likelihoods, image.new_zeros(len(image), 0), rebuilt)

    def render(
        self, content: Tensor, style: Tensor | None = None, size: Sequence[int] | None = None
    ) -> Tensor:
        """Return the image of likelihoods, by default at the size that they cover."""
        size = size or covered_size(content, self.encoder.stride)
        return self.encoder.enlarge(self.reconstructor(self.recompose(content)), size)

    def split(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the content as shares of each voxel of the image, and the style, for measuring."""
        content, style, _ = self.decompose(image)
        return self.encoder.enlarge(content, image.shape[2:]), style

    def reconstruct(self, image: Tensor) -> Tensor:
        """Return the image's reconstruction from the kernels' likelihoods."""
        return self.decompose(image).reconstruction

    def adaptable(self) -> list[nn.Module]:
        """Return the modules that test-time adaptation may change."""
        return [self.encoder, self.reconstructor]


def fit_kernels(directions: Tensor, count: int, concentration: float) -> Tensor:
    """Fit a mixture of kernels to unit vectors `(n, F)`: k-means++ seeds, and then EM."""
    kernels = directions[torch.randint(len(directions), (1,))]
    while len(kernels) < count:
        distances = (1 - (directions @ kernels.T).amax(1)).clamp(min=1e-9)
        kernels = torch.cat([kernels, directions[torch.multinomial(distances, 1)]])
    priors = kernels.new_full((count,), 1 / count)
    for _ in range(300):
        shares = (concentration * directions @ kernels.T + priors.log()).softmax(1)
        before, priors = kernels, shares.mean(0).clamp(min=1e-9)
        kernels = functional.normalize(shares.T @ directions + 1e-9 * kernels)
        if (kernels - before).abs().max() < 5e-5:
            break
    return kernels
