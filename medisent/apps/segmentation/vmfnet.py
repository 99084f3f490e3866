"""vMFNet (Liu et al. 2022). See `docs/concepts/dgnet-vmfnet.md`."""

from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import l1_loss

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.apps.segmentation.settings import ReconstructingSettings
from medisent.components import Entry
from medisent.data.settings import DataSettings
from medisent.engine.method import Update
from medisent.engine.model_settings import Width
from medisent.networks.vmfnet import VMFNet, fit_kernels
from medisent.settings import Positive

#: Feature vectors from each patch that the kernels are first fitted to.
SAMPLES = 500
#: A kernel whose running share of the voxels falls below this is seeded again.
DEAD = 1e-4


class VMFNetSettings(ReconstructingSettings):
    """The `model` section of the `vmfnet` bundle."""

    features: Width = Field(16, description="Length of each voxel's feature vector")
    kernels: Width = Field(
        12, description="The number of von Mises-Fisher kernels that describe the features"
    )
    concentration: Positive = Field(
        30.0, description="The kernels' concentration: how sharply each prefers its direction"
    )
    pretraining: float = Field(
        0.03,
        ge=0,
        lt=1,
        description="The share of the run in which the network trains as a plain "
        "autoencoder, before the kernels are fitted",
    )

    def encoder_channels(self, classes: int) -> int:
        """Return the features' length."""
        return self.features

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the vMFNet."""
        settings = "features", "kernels", "concentration", "norm"
        return self.with_encoder("networks.VMFNet", data, *settings)


class VMFNetMethod(SegmentationMethod):
    """Clusters features on the unit sphere, and keeps only which cluster each voxel is near."""

    Settings = VMFNetSettings
    STYLE = ("reconstructor",)
    model: VMFNetSettings
    network: VMFNet
    usage: Tensor

    def __init__(self, model: VMFNetSettings, data: DataSettings, network: VMFNet) -> None:
        super().__init__(model, data, network)
        self.register_buffer("usage", torch.zeros(model.kernels))  # all zero until they are fitted
        self.streams = self.streams._replace(unlabelled=model.unlabelled)

    def set_by_data(self) -> list[Tensor]:
        """Return the buffers and the kernels, which are fitted to features without a gradient."""
        return [*super().set_by_data(), self.network.kernels]

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Pretrain as an autoencoder; then segment and reconstruct from the kernels."""
        network, size = self.network, batch.image.shape[2:]
        directions, bottleneck = network.directions(batch.all_images())

        def reconstruction(features: Tensor) -> dict[str, Tensor]:
            rebuilt = network.reconstructor(batch.of_patches(features))
            return {"reconstruction": l1_loss(network.encoder.enlarge(rebuilt, size), batch.image)}

        if progress < self.model.pretraining:
            yield Update("network", reconstruction(directions))
            return
        self._tend_kernels(directions.detach())
        likelihoods = network.likelihoods(directions)
        masks = network.encoder.enlarge(network.segmentor(likelihoods), size).float().softmax(1)
        self.usage.lerp_(likelihoods.detach().transpose(0, 1).flatten(1).mean(1), 0.05)
        terms = {
            "segmentation": self.supervised_loss(batch, batch.of_patches(masks)),
            **reconstruction(network.recompose(likelihoods)),
            "cluster": 1 - network.cosines(directions.detach()).amax(1).mean(),
        }
        yield Update("network", terms | self.shared_terms(batch, masks, bottleneck, progress))

    @torch.no_grad()
    def _tend_kernels(self, directions: Tensor) -> None:
        """Fit the kernels once. Later, move each unused kernel to the worst-described feature."""
        kernels, count = self.network.kernels, self.model.kernels
        if self.usage.min() >= DEAD:
            return
        vectors = directions.movedim(1, -1).flatten(0, -2)
        vectors = vectors[torch.randint(len(vectors), (SAMPLES * len(directions),))]
        if not self.usage.any():
            kernels.copy_(fit_kernels(vectors, count, self.model.concentration))
            self.usage.fill_(1 / count)
        else:
            dead = self.usage.argmin()
            kernels[dead] = vectors[self.network.cosines(vectors).amax(1).argmin()]
            self.usage[dead] = 1 / count
