"""SDNet (Chartsias et al. 2019). See `docs/concepts/sdnet.md`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.apps.segmentation.rebuilding import rebuilding_terms
from medisent.apps.segmentation.sdnet.options import MaskCritic, Movement, StyleBank, temporal_error
from medisent.apps.segmentation.sdnet.settings import SDNetSettings
from medisent.data.settings import DataSettings
from medisent.engine.method import ClassAxis, Update
from medisent.engine.model_settings import level_strides
from medisent.engine.regularisers import Regulariser
from medisent.errors import SettingsError
from medisent.losses.disentanglement import Posterior, disagreement, edge_share
from medisent.networks.decoders import SpadeDecoder
from medisent.networks.sdnet import SDNet
from medisent.networks.temporal import TemporalNet
from medisent.networks.unet import UNet

TEMPORAL_WIDTHS = (16, 16, 32, 64)
#: How many styles total correlation takes there to be. Augmentation makes each patch's a new one.
POPULATION = 10_000


class Anatomy(NamedTuple):
    """Channels `(B, K, *spatial)`: exactly 0 or 1, and the probabilities behind them."""

    binary: Tensor
    soft: Tensor

    def rows(self, start: int, count: int) -> "Anatomy":
        """Return that of `count` images."""
        return Anatomy(self.binary[start : start + count], self.soft[start : start + count])


class SDNetMethod(SegmentationMethod):
    """Segments from binary anatomy, which together with a style must also rebuild the image."""

    Settings = SDNetSettings
    BFLOAT16_ON_CPU = True
    MODEL = "medisent.apps.segmentation.sdnet.model:SDNetModel"
    STYLE = "style_encoder", "decoder"
    model: SDNetSettings
    network: SDNet

    def __init__(self, model: SDNetSettings, data: DataSettings, network: SDNet) -> None:
        super().__init__(model, data, network)
        dims, classes = model.spatial_dims, len(self.classes)
        channels = model.encoder_channels(classes)
        if channels <= classes:
            raise SettingsError(
                f"model.anatomy_channels is {channels}, too few for {classes} classes and the "
                f"background. Raise it to at least {classes + 1}."
            )
        self.critic = MaskCritic(dims, classes, model.critic_widths) if model.adversary else None
        self.bank = StyleBank(model.style_dims, model.factors) if model.factors else None
        self.regulariser = Regulariser(
            model.regulariser, model.style_dims, capacity=model.capacity, population=POPULATION
        )
        self.temporal = None
        if model.temporal:
            strides = level_strides(len(TEMPORAL_WIDTHS), data, dims, stem_stride=model.stem_stride)
            unet = UNet(
                dims, channels, channels, widths=TEMPORAL_WIDTHS, strides=strides, norm=model.norm
            )
            self.temporal = TemporalNet(unet, TEMPORAL_WIDTHS[-1])
        needs_second_style = model.cross_style or model.equivariance
        restyled_count = model.decoded if needs_second_style else 0
        self.streams = self.streams._replace(
            unlabelled=model.unlabelled,
            restyled=max(restyled_count, model.consistency),
            motion=model.temporal,
        )

    def groups(self) -> dict[str, list[nn.Module]]:
        """The critic learns in a step of its own."""
        network = [*super().groups()["network"], *filter(None, [self.temporal])]
        groups = {"network": network} | self.regulariser.groups()
        return groups | ({"critic": [self.critic]} if self.critic else {})

    def class_axes(self) -> dict[str, ClassAxis]:
        """Beside the logits, each layer that gives or reads the anatomy channels."""
        network, style = self.network, self.network.style_encoder
        decoders = (
            network.decoder.blocks
            if isinstance(network.decoder, SpadeDecoder)
            else [network.decoder]
        )
        readers = (self.convolutions(module)[0] for module in (network.segmentor, style, *decoders))
        return {
            **super().class_axes(),
            **self.encoder_axes(network.anatomy_encoder, first=0),
            **{f"{name}.weight": ClassAxis((1,), 0) for name in readers},
            "style_encoder.hidden.0.weight": ClassAxis((1,), style.POOLED, self.in_channels),
        }

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Segment the anatomy, and rebuild the image from it and a style. Then teach any critics.

        The paper's terms are `segmentation`, `reconstruction`, `kl`, `latent` and `realism`. Ours
        are `tied`, `smoothness` and `invariance`.
        """
        network, model = self.network, self.model
        if model.rebuilding < 1 and progress > 0 and torch.rand(()) >= model.rebuilding:
            yield Update("network", self._masks_only(batch, progress))
            return
        if self.bank:
            batch = self.bank.augment(network, batch, progress)
        movement = Movement.draw(batch.restyled, self.augmentation) if model.equivariance else None
        logits, bottleneck, deep = self._encode(batch, movement)

        # Tied channels teach the encoder every label, so the segmentor needs only a few patches.
        copies = len(batch.restyled)
        rebuilt = min(batch.unlabelled + model.decoded, len(batch.image))
        segmented = max(rebuilt, copies) if model.tied else len(batch.image)
        used_logits = logits["all"][: copies + segmented]
        anatomy = Anatomy(*network.binarise(used_logits))
        masks, compared = self._segment(anatomy, copies)
        terms = {"segmentation": self.supervised_loss(batch, masks)}
        if model.tied:
            compared = self._tied_masks(logits["all"])
            terms["tied"] = self.supervised_loss(batch, batch.of_patches(compared))
        terms |= deep | self.shared_terms(batch, compared, bottleneck, progress)

        if model.tied and model.protected:
            anatomy = self._protected(used_logits, anatomy)
        of_patches, of_copies = anatomy.rows(copies, rebuilt), anatomy.rows(0, rebuilt)
        # The copy's anatomy cannot know this image's look, so only the style can carry it.
        source = of_copies if model.cross_style else of_patches
        rebuilding, style = rebuilding_terms(
            network.style_encoder,
            network.decoder,
            batch.image[:rebuilt],
            of_patches.binary,
            source.binary,
        )
        terms |= rebuilding | {"smoothness": edge_share(of_patches.soft)}

        if self.bank:
            self.bank.add(style.mean)
        if model.regulariser != "plain":
            style = self._all_styles(batch, logits["all"])
            del terms["kl"]
            terms |= self.regulariser(style, progress)
        if model.cross_style:
            terms["invariance"] = disagreement(of_patches.soft, of_copies.soft)
        if movement:
            unmoved, moved = anatomy.rows(copies, copies).soft, logits["moved"].float().softmax(1)
            terms["equivariance"] = movement.mismatch(unmoved, moved)
        if self.temporal and batch.motion:
            frames = network.binarise(logits["frames"])[0]
            terms["temporal"] = temporal_error(self.temporal, frames, batch.motion)
        if self.critic:
            terms["realism"] = self.critic.realism(batch, masks)
        yield Update("network", terms)

        if self.critic:
            yield self.critic.update(batch, masks)
        yield from self.regulariser.updates(style.sample)

    def _masks_only(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """Return the tied channels' terms, at the cost of a U-Net's step."""
        encoder = self.network.anatomy_encoder
        if batch.pseudo_labelled:
            images = batch.all_images()
            logits, bottleneck, deep = self.encoded(encoder, images, batch, batch.first_label)
            masks = self._tied_masks(logits)
            terms = {"tied": self.supervised_loss(batch, batch.of_patches(masks))}
            return terms | deep | self.shared_terms(batch, masks, bottleneck, progress)
        labelled = slice(batch.unlabelled, None)
        logits, _, deep = self.encoded(encoder, batch.image[labelled], batch, 0)
        truth = batch.label[labelled], batch.annotated[labelled]
        return {"tied": self.mask_loss(self._tied_masks(logits), *truth)} | deep

    def _encode(
        self, batch: Batch, movement: Movement | None
    ) -> tuple[dict[str, Tensor], Tensor, dict[str, Tensor]]:
        """Return what `encoded` does, from one pass, with each kind of image's logits apart."""
        images = {"all": batch.all_images()}
        if movement:
            images["moved"] = movement(batch.restyled)
        if batch.motion:
            images["frames"] = torch.cat([batch.motion.earlier, batch.motion.later])
        encoder, joined = self.network.anatomy_encoder, torch.cat([*images.values()])
        logits, bottleneck, deep = self.encoded(encoder, joined, batch, batch.first_label)
        parts = logits.split([len(part) for part in images.values()])
        return dict(zip(images, parts, strict=True)), bottleneck, deep

    @torch.autocast("cuda", enabled=False)  # as in `rebuilding_terms`
    def _segment(self, anatomy: Anatomy, copies: int) -> tuple[Tensor, Tensor]:
        """Return the segmentor's probabilities of the patches; and with any copies to compare."""
        compared = copies if self.model.consistency and not self.model.tied else 0
        binary = anatomy.binary[copies - compared :]
        if self.model.tied:  # the segmentor has use for one free channel, so it must not train them
            tied, free = binary.tensor_split([len(self.classes)], 1)
            binary = torch.cat([tied, free.detach()], 1)
        probabilities = self.network.segment(binary).softmax(1)
        return probabilities[compared:], probabilities

    def _tied_masks(self, logits: Tensor) -> Tensor:
        """Return class probabilities, with all free channels together as the background."""
        tied, free = logits.float().softmax(1).tensor_split([len(self.classes)], 1)
        return torch.cat([free.sum(1, keepdim=True), tied], 1)

    def _protected(self, logits: Tensor, anatomy: Anatomy) -> Anatomy:
        """Return the same anatomy, with a gradient only in how the background is divided.

        Rebuilding would move dark muscle out of a bright cavity, and smoothing shrink thin parts.
        """
        count = len(self.classes)
        tied = logits.detach().float().softmax(1)[:, :count]
        free = (1 - tied.sum(1, keepdim=True)) * logits[:, count:].float().softmax(1)
        soft = torch.cat([tied, free], 1)
        return Anatomy(anatomy.binary.detach() + (soft - soft.detach()), soft)

    def _all_styles(self, batch: Batch, logits: Tensor) -> Posterior:
        """Return every patch's style, for the regularisers that compare styles."""
        anatomy = self.network.binarise(batch.of_patches(logits).detach())[0]
        return Posterior.draw(*self.network.style_encoder(anatomy, batch.image))
