"""DAFNet (Chartsias et al. 2021). See `docs/concepts/dafnet.md`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import interpolate, l1_loss

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.dafnet.settings import DAFNetSettings
from medisent.apps.segmentation.latent import latent_regression
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.engine.method import ClassAxis, Update
from medisent.losses.disentanglement import Posterior, gaussian_kl
from medisent.networks.dafnet import DAFNet, first_present, presence

#: The patches of a step that are rebuilt.
DECODED = 1
#: The share of steps that look for a drift, where the label holds each modality in place too.
CENTRED = 0.25


class DAFNetMethod(SegmentationMethod):
    """Trains a segmentation of each modality, an anatomy that they share, and their fusion."""

    Settings = DAFNetSettings
    MODEL = "medisent.apps.segmentation.dafnet.model:FusionModel"
    STYLE = "style_encoder", "decoder"
    model: DAFNetSettings
    network: DAFNet

    def class_axes(self) -> dict[str, ClassAxis]:
        """Return no axes, since DAFNet can be fine-tuned only with the same classes."""
        return {}

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Yield the losses of a batch.

        The label is of a patch's first modality, and reaches the others through the warp.
        """
        network, count = self.network, min(self.model.fused, len(batch.image))
        first, *others = batch.image.split(1, 1)
        has_first, present = presence(batch.image)[0], presence(batch.image[:count])

        def supervised(logits: Tensor, there: Tensor) -> Tensor:
            masks = network.unet.enlarge(logits[:, : network.classes], first.shape[2:]).softmax(1)
            label = torch.where(there[:, 0] > 0, batch.label[: len(masks)], -1)
            return self.mask_loss(masks, label, batch.annotated[: len(masks)])

        padded = [network.unet.pad(image[:count]) for image in others]
        axes, by_classes = [*range(2, first.ndim)], self.model.matched == "classes"
        # The aligner would hide it if a modality's maps drifted aside. Its mirror image shows it.
        mirrored = int(not by_classes or torch.rand(()) < CENTRED)
        inputs = (torch.cat([image, image[:mirrored].flip(axes)]) for image in padded)
        whole, *maps = network.maps([first, *inputs])
        drifts = [self._shapes(each[:1]) - self._shapes(each[-1:]).flip(axes) for each in maps]
        maps = [logits[:count] for logits in (whole, *maps)]
        taught = [network.onto_label(each, batch.label[:count]) for each in maps[1:] * by_classes]
        maps = network.align(maps, present)
        further = list(zip(taught or maps[1:], present[1:], strict=True))
        fixed = network.anatomy(reference := first_present(maps, present))
        apart = [
            ((network.anatomy(logits) - fixed).square() * there).sum(1) for logits, there in further
        ]
        terms = {
            "segmentation": supervised(whole, has_first),
            "alone": torch.stack([supervised(*modality) for modality in further]).mean(),
            "agreement": torch.stack(apart).mean(),
        }
        if (fusion := self.model.fusion) != "sum":
            # A sum learns only its weights, or each modality would come to lean on the others.
            joined = [logits.detach() for logits in maps] if fusion == "weighted" else maps
            terms["fused"] = supervised(network.fuse(joined, present), torch.ones_like(present[0]))
        if mirrored:
            terms["centring"] = torch.cat(drifts).square().sum(1).mean()
        image = first_present(batch.image[:count].split(1, 1), present)
        other = first_present([*maps[1:], reference], [*present[1:], present[0]])
        yield Update("network", terms | self._reconstruction_terms(image, reference, other))

    def _shapes(self, maps: Tensor) -> Tensor:
        """The anatomy and the background. A mirror would swap classes that have sides."""
        background = maps[:, : self.network.classes].softmax(1)[:, :1]
        return torch.cat([self.network.anatomy(maps), background], 1)

    @torch.autocast("cuda", enabled=False)  # in networks so narrow, casts cost more than they save
    def _reconstruction_terms(
        self, image: Tensor, reference: Tensor, other: Tensor
    ) -> dict[str, Tensor]:
        """Reconstruct an image from its own anatomy, and from another modality's anatomy."""
        network, rows = self.network, slice(DECODED)
        maps = torch.cat([reference[rows], other[rows]])
        classes = reference[rows, : network.classes].detach().softmax(1)
        anatomy = torch.cat([torch.cat([classes, classes]), network.anatomy(maps)], 1)
        small = interpolate(network.unet.pad(image[rows]), maps.shape[2:], mode="area")
        target, own = torch.cat([small, small]), torch.cat([anatomy.chunk(2)[0]] * 2).detach()
        style = Posterior.draw(*network.style_encoder(own, target))
        return {
            "reconstruction": l1_loss(network.decoder(anatomy, style.sample), target),
            "kl": gaussian_kl(style.mean, style.log_var),
            "latent": latent_regression(network.style_encoder, network.decoder, own, style.mean),
        }
