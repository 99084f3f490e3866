"""SDNet (Chartsias et al. 2019). See `docs/concepts/sdnet.md`."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.latent import latent_regression
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.apps.segmentation.sdnet import options
from medisent.apps.segmentation.sdnet.parts import (
    BatchParts,
    Rendered,
    class_probabilities,
    encoder_anatomy,
    with_tissues,
)
from medisent.apps.segmentation.sdnet.settings import SDNetSettings
from medisent.data.settings import DataSettings
from medisent.engine.method import ClassAxis, Update
from medisent.engine.model_settings import level_strides
from medisent.engine.regularisers import Regulariser
from medisent.losses.disentanglement import gaussian_kl
from medisent.networks.decoders import SpadeBlock
from medisent.networks.sdnet import SDNet
from medisent.networks.unet import Encoded, UNet

TEMPORAL_WIDTHS = (16, 16, 32, 64)
#: How many styles total correlation takes there to be. Augmentation makes each patch's a new one.
POPULATION = 10_000


class SDNetMethod(SegmentationMethod):
    """Learns binary anatomy channels that give the mask and, with a style, the image."""

    Settings = SDNetSettings
    BFLOAT16_ON_CPU = True
    MODEL = "medisent.apps.segmentation.sdnet.model:SDNetModel"
    STYLE = "style_encoder", "decoder"
    model: SDNetSettings
    network: SDNet

    def __init__(self, model: SDNetSettings, data: DataSettings, network: SDNet) -> None:
        super().__init__(model, data, network)
        dims, classes = model.spatial_dims, len(self.classes)
        critic = dims, classes, model.critic_widths
        self.critic = options.MaskCritic(*critic) if model.adversary else None
        self.bank = options.StyleBank(model.style_dims, model.factors) if model.factors else None
        self.regulariser = Regulariser(
            model.regulariser, model.style_dims, capacity=model.capacity, population=POPULATION
        )
        self.temporal = None
        if model.temporal:
            maps = model.encoder_channels(classes)
            strides = level_strides(len(TEMPORAL_WIDTHS), data, dims, stem_stride=model.stem_stride)
            unet = UNet(dims, maps, maps, widths=TEMPORAL_WIDTHS, strides=strides, norm=model.norm)
            self.temporal = options.TemporalPrediction(unet, TEMPORAL_WIDTHS[-1])
        encodes_copies = model.equivariance or (model.cross_style and not network.tissue_head)
        self.streams = self.streams._replace(
            unlabelled=model.unlabelled,
            restyled=max(model.decoded * encodes_copies, model.consistency),
            motion=model.temporal,
        )

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Segment the labelled patches, and reconstruct patches from their anatomy and style."""
        network, active = self.network, self.active_options()
        if self.bank:
            batch = self.bank.augment(network, batch, progress)
        parts = self.decompose(batch, active)
        image, anatomy, _, style, reconstruction = parts.rendered
        terms = {
            "segmentation": self.supervised_loss(batch, parts.masks[batch.patches]),
            "reconstruction": l1_loss(reconstruction, image),
            "latent": latent_regression(
                network.style_encoder, network.decoder, anatomy.binary, style.mean
            ),
        }
        if self.model.regulariser == "plain":
            terms["kl"] = gaussian_kl(style.mean, style.log_var)
        for option in active:  # tissue clustering, invariance, the mask critic, ...
            terms |= option.terms(network, batch, parts, progress)
        yield Update("network", terms | self._encoder_terms(batch, parts, progress))
        for option in active:
            yield from option.updates(batch, parts)

    def active_options(self) -> list[options.Option]:
        """Return the options that the settings turn on."""
        model, has_tissues = self.model, bool(self.network.tissue_head)
        switches: list[tuple[bool, options.Option]] = [
            (has_tissues, options.Tissues()),
            (model.tied and not has_tissues, options.TiedChannels(self.supervised_loss)),
            (True, options.Smoothness()),
            (model.cross_style, options.Invariance()),
            (model.regulariser != "plain", options.StylePrior(self.regulariser)),
            (model.equivariance, options.Equivariance()),
        ]
        modules: list[options.Option | None] = [self.bank, self.temporal, self.critic]
        return [*(option for is_on, option in switches if is_on), *filter(None, modules)]

    def decompose(self, batch: Batch, active: list[options.Option]) -> BatchParts:
        """Take the batch and the options' further images apart, in one pass of the encoder."""
        added = {type(option): option.images(batch, self.augmentation) for option in active}
        further = {kind: images for kind, images in added.items() if images is not None}
        groups = [batch.all_images(), *further.values()]
        whole = self.network.anatomy_encoder.with_features(torch.cat(groups))
        logits = whole.logits.split([len(group) for group in groups])[1:]
        encoded = whole.rows(slice(len(groups[0]))) if further else whole
        masks, rendered = self._masks(encoded.logits), self._rendered(batch, encoded)
        return BatchParts(encoded, masks, rendered, dict(zip(further, logits, strict=True)))

    def _masks(self, logits: Tensor) -> Tensor:
        """Return class probabilities: the segmentor's, or without one the class channels' own."""
        if self.network.segmentor is None:
            return class_probabilities(logits, len(self.classes))
        anatomy = self.network.binarise(logits).binary
        if self.model.tied:  # the segmentor has use for one free channel, so it must not train them
            tied, free = anatomy.tensor_split([len(self.classes)], 1)
            anatomy = torch.cat([tied, free.detach()], 1)
        return self.network.segment(anatomy).softmax(1)

    def _rendered(self, batch: Batch, encoded: Encoded) -> Rendered:
        """Reconstruct the unlabelled patches, and the next `model.decoded` patches."""
        network, cross_style = self.network, self.model.cross_style
        decoded = slice(min(batch.unlabelled + self.model.decoded, len(batch.image)))
        image, own = batch.image[decoded], encoded.rows(batch.patches).rows(decoded)
        if network.tissue_head:
            return with_tissues(network, image, own, cross_style=cross_style)
        anatomy = encoder_anatomy(network, own.logits)
        restyled = encoder_anatomy(network, encoded.logits[decoded]) if cross_style else anatomy
        return Rendered.of(network, image, anatomy, restyled)

    def _encoder_terms(self, batch: Batch, parts: BatchParts, progress: float) -> dict[str, Tensor]:
        """Return the losses of the options that `unet` has too."""
        encoded, masks = parts.encoded, parts.masks
        if self.model.tied and self.model.consistency and self.network.segmentor:
            masks = class_probabilities(encoded.logits, len(self.classes))
        deep = self.deep_terms(self.network.anatomy_encoder, encoded.rows(batch.patches), batch)
        return deep | self.shared_terms(batch, masks, encoded.bottleneck, progress)

    def groups(self) -> dict[str, list[nn.Module]]:
        """Each critic learns in an update of its own."""
        network = [*super().groups()["network"], *filter(None, [self.temporal])]
        groups = {"network": network} | self.regulariser.groups()
        return groups | ({"critic": [self.critic]} if self.critic else {})

    def class_axes(self) -> dict[str, ClassAxis]:
        """Return the axes of each layer that gives or reads the class channels."""
        network, per_class = self.network, self.in_channels
        spade: list[nn.Module] = [m for m in network.decoder.modules() if isinstance(m, SpadeBlock)]
        readers = network.segmentor, network.style_encoder, *(spade or [network.decoder])
        axes = {
            f"{self.convolutions(reader)[0]}.weight": ClassAxis((1,), 0)
            for reader in filter(None, readers)
        }
        return axes | {
            **(super().class_axes() if network.segmentor else {}),
            **self.encoder_axes(network.anatomy_encoder, first=0),
            "style_encoder.hidden.0.weight": ClassAxis(
                (1,), network.style_encoder.POOLED, per_class
            ),
            "style_encoder.code.weight": ClassAxis((1,), 0, per_class),
            "decoder.levels.weight": ClassAxis((0,), 0, per_class),
            "decoder.levels.bias": ClassAxis((0,), 0, per_class),
            "tissue_head.layers.0.weight": ClassAxis((1,), 2 * self.in_channels),
        }
