"""The base of all segmentation methods: the encoder's options, and validation by 3D Dice."""

import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from medisent.apps.segmentation.batch import Batch, Streams
from medisent.apps.segmentation.calibration import MOST_SCANS, calibrate
from medisent.apps.segmentation.cleaning import cleanup_gains, mean_gains, revised_cleanup
from medisent.apps.segmentation.custom import CustomLoss, build_network, output_axes
from medisent.apps.segmentation.deep_supervision import DeepSupervision
from medisent.apps.segmentation.pseudo_labels import MISTAKEN
from medisent.apps.segmentation.sampler import PatchSampler
from medisent.apps.segmentation.settings import EncoderSettings, SegmentationSettings
from medisent.data.cache import Case, cache_rows
from medisent.data.cleanup import GAP_MM, largest_component, largest_of_each, without_far_pieces
from medisent.data.manifests.classes import IGNORED
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.method import ClassAxis, Mapper, Method
from medisent.engine.record import Record
from medisent.engine.weights import copy_weights, weights_sha256
from medisent.losses.segmentation import (
    DiceCELoss,
    dice_cross_entropy,
    on_partial_labels,
    soft_dice_distance,
)
from medisent.metrics.segmentation import dice
from medisent.networks.blocks import reverse_gradient
from medisent.networks.critics import domain_critic
from medisent.networks.encoders import WrappedEncoder
from medisent.networks.inference import placed
from medisent.networks.unet import Encoded, UNet
from medisent.runs import folder as runs
from medisent.settings import per_axis


class SegmentationMethod(Method):
    """A method whose network gives class logits.

    Until a manifest is read, there is taken to be one class and one channel of cubic voxels.
    """

    Settings: ClassVar[type[SegmentationSettings]]
    MODEL = "medisent.apps.segmentation.model:Segmenter"
    #: The part of the network that ends in the class logits.
    OUTPUT: ClassVar[str] = "segmentor"
    model: SegmentationSettings

    def __init__(self, model: SegmentationSettings, data: DataSettings, network: nn.Module) -> None:
        super().__init__(model, data, network)
        self.classes = data.classes or ["class_1"]
        self.in_channels = len(data.channels or [0])
        self.patch_size = per_axis(data.patch_size or [64], model.spatial_dims)
        self.custom_loss: CustomLoss | None = None
        self.streams = Streams(
            unlabelled=model.unlabelled * bool(model.consistency or model.domain_adversary),
            restyled=model.consistency,
            pseudo_share=model.pseudo_labels,
            real_styles=model.real_styles,
        )
        self.deep: DeepSupervision | None = None
        if getattr(model, "deep_supervision", False):
            self.deep = DeepSupervision(model.spatial_dims, model.widths, 1 + len(self.classes))
        self.domain_critic: nn.Module | None = None
        if model.domain_adversary:
            self.domain_critic = domain_critic(model.widths[-1], model.domains or 2)

    @property
    def reads_unlabelled(self) -> bool:
        """Whether the method learns from rows that have no label."""
        return self.streams.reads_unlabelled

    def training_cases(self, plan: Plan, cache: Path) -> list[Case]:
        """Cache the training rows that the method uses, and return their cases."""
        rows = [row for row in plan.training if row.label or self.reads_unlabelled]
        return cache_rows(rows, plan, cache)

    def sampler(self, plan: Plan, cache: Path, batch_size: int) -> PatchSampler:
        """Return the sampler that draws the method's training patches."""
        cases = self.training_cases(plan, cache)
        return PatchSampler(cases, self.augmentation, batch_size=batch_size, streams=self.streams)

    def revision(
        self, record: Record, validation: Sequence[Case], planned: Collection[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Turn off each post-processing step that lowers the Dice of the validation scans."""
        self.network.eval().load_state_dict(record.kept)
        cases, scans = [case for case in validation if any(case.annotated)], []
        for case in cases[:: -(-len(cases) // MOST_SCANS) or 1]:
            with torch.inference_mode():
                confidence, mask = self._predict(case.image(), labelled=True)
            classes = {n: v for v, n in enumerate(self.classes, 1) if case.annotated[v - 1]}
            given = mask, confidence, case.label(), classes, self._spacing_mm()
            scans.append(cleanup_gains(*given, each_class=self.model.each_class))
        gains = mean_gains(scans)
        changes = revised_cleanup(self.model, gains, planned, "the validation scans")
        return changes, {"cleanup": gains}

    def finish(
        self, folder: Path, record: Record, sampler: PatchSampler, validation: Sequence[Case]
    ) -> None:
        """Store the calibration and the other statistics that the masks' quality checks need."""
        self.network.eval().load_state_dict(record.kept)
        self.model.review().prepare(folder, self.network, self.data, sampler.labelled)
        patches = record.step * sampler.batch_size / len(self.model.windows().views)
        self.write_calibration(folder, validation, patches * math.prod(self.patch_size))

    def write_calibration(self, folder: Path, cases: Sequence[Case], trained_voxels: float) -> None:
        """Calibrate the expected Dice, if there are enough validation scans and time."""
        device, network = next(self.parameters()).device, self.segmentor(labelled=True)

        def segment(image: Tensor) -> tuple[np.ndarray, np.ndarray]:
            probabilities = self.model.windows()(placed(image, device), network, device)[0].cpu()
            confidence, mask = probabilities.max(0)
            return probabilities.numpy(), self._cleaned(confidence.numpy(), mask.numpy())

        classes = {name: value for value, name in enumerate(self.classes, 1)}
        (folder / runs.CALIBRATION).unlink(missing_ok=True)
        if fitted := calibrate(segment, cases, classes, trained_voxels):
            digest = weights_sha256(copy_weights(self.network))
            runs.write_fitted(folder / runs.CALIBRATION, fitted.model_dump(), digest)

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules to train. The domain critic trains with the network."""
        helpers = filter(None, [self.domain_critic, self.custom_loss, self.deep])
        return {"network": [self.network, *helpers]}

    def class_axes(self) -> dict[str, ClassAxis]:
        """Return the class axes of the layer that `OUTPUT` names, where the background is first."""
        return self.output_axes(self.network.get_submodule(self.OUTPUT), first=1)

    def output_axes(self, module: nn.Module, *, first: int) -> dict[str, ClassAxis]:
        """Return the axes of the outputs of a module's last convolution."""
        return {
            f"{self.convolutions(module)[-1]}.{part}": ClassAxis((0,), first)
            for part in ("weight", "bias")
        }

    def convolutions(self, module: nn.Module) -> list[str]:
        """Return the names, in the network, of a module's convolutions."""
        inside = set(module.modules())
        named = self.network.named_modules()
        return [
            n for n, layer in named if layer in inside and isinstance(layer, nn.Conv2d | nn.Conv3d)
        ]

    def shared_terms(
        self, batch: Batch, masks: Tensor, bottleneck: Tensor, progress: float
    ) -> dict[str, Tensor]:
        """Return the consistency and domain-adversary losses, if their options are on.

        Args:
            batch: This step's.
            masks: Class probabilities of `batch.restyled`, and then of `batch.image`.
            bottleneck: The encoder's deepest features of the same.
            progress: Of the run.
        """
        terms, copies = {}, len(batch.restyled)
        if self.model.consistency:
            terms["consistency"] = soft_dice_distance(*masks[: 2 * copies, 1:].chunk(2))
        if self.domain_critic is not None:
            features = bottleneck[copies : copies + len(batch.image)]
            domains = batch.domain[: len(features)]
            hidden = reverse_gradient(features, math.tanh(5 * progress))
            terms["domain_adversary"] = cross_entropy(self.domain_critic(hidden), domains)
        return terms

    def deep_terms(self, encoder: Any, patches: Encoded, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of deep supervision, if it is on, from the features of `batch.image`."""
        if self.deep is None:
            return {}
        decoded, size = patches.rows(batch.labelled).features[1:], batch.image.shape[2:]
        truth = batch.label[batch.labelled], batch.annotated[batch.labelled]
        weighted = self.deep.weighted_masks(encoder, decoded, size)
        losses = [weight * self.mask_loss(masks, *truth) for weight, masks in weighted]
        return {"deep_supervision": torch.stack(losses).sum()}

    def use_loss(self, loss: Any) -> None:
        """Take this loss wherever masks are compared with labels."""
        if type(loss) is not DiceCELoss:
            self.custom_loss = CustomLoss(loss, 1 + len(self.classes), self.model.spatial_dims)

    def mask_loss(self, probabilities: Tensor, label: Tensor, annotated: Tensor) -> Tensor:
        """Return the config's `loss` of class probabilities."""
        if self.custom_loss is None:
            return dice_cross_entropy(probabilities, label, annotated)
        return on_partial_labels(self.custom_loss, probabilities, label, annotated)

    def supervised_loss(self, batch: Batch, probabilities: Tensor) -> Tensor:
        """Return the segmentation loss of the batch's labelled and pseudo-labelled patches."""
        labelled = slice(batch.unlabelled, len(probabilities))
        return self.mask_loss(
            probabilities[labelled], batch.label[labelled], batch.annotated[labelled]
        )

    def encoder_axes(self, encoder: nn.Module, *, first: int) -> dict[str, ClassAxis]:
        """Return the class axes of the output layer of an encoder, or of a whole network."""
        if isinstance(encoder, UNet):
            return self.output_axes(encoder.head, first=first)
        assert isinstance(self.model, EncoderSettings)
        inner = encoder.network if isinstance(encoder, WrappedEncoder) else encoder
        sizes = self.in_channels, self.model.encoder_channels(len(self.classes)) + 1
        with torch.random.fork_rng([]):
            wider = build_network(self.model.network or {}, *sizes, self.patch_size)
        prefix = next(name for name, module in self.network.named_modules() if module is inner)
        axes = output_axes(inner, wider, first=first)
        return {f"{prefix}.{name}".lstrip("."): axis for name, axis in axes.items()}

    def update_sampler(self, sampler: PatchSampler, progress: float) -> None:
        """Renew the pseudo-labels, once the run has passed `model.pseudo_start`."""
        if self.model.pseudo_labels and progress >= self.model.pseudo_start:
            sampler.renew_pseudo_labels(self.pseudo_label)

    def pseudo_label(self, image: np.ndarray) -> np.ndarray:
        """Return a pseudo-label. Pieces that post-processing removes count as background."""
        axes = range(self.model.spatial_dims if self.data.mirror else 0)
        view = tuple(axis for axis in axes if torch.rand(()) < 0.5)
        mirrored = self._predict(np.flip(image, tuple(axis + 1 for axis in view)), labelled=False)
        confidence, raw = (np.flip(part, view) for part in mirrored)
        mask = self._cleaned(confidence, raw)
        unsure = (confidence < self.model.pseudo_confidence) & (mask == raw)
        # A slice too few at either end is the usual error, and must not be taught as the truth.
        reached = (mask > 0).any((0, 1))
        beyond = ndimage.binary_dilation(mask > 0, np.ones((1, 1, 3))) & ~reached
        return np.where(unsure | beyond, IGNORED, np.where(mask == raw, mask, MISTAKEN))

    def segmentor(self, *, labelled: bool) -> Callable[[Tensor], Tensor]:
        """Return the function that gives logits for labelled scans, or for unlabelled scans."""
        return self.network

    def _predict(self, image: np.ndarray, *, labelled: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each voxel's highest probability, and its class."""
        device, network = next(self.parameters()).device, self.segmentor(labelled=labelled)
        batch = placed(torch.from_numpy(image.astype(np.float32))[None], device)
        confidence, mask = self.model.windows(flips=False)(batch, network, device)[0].max(0)
        return confidence.cpu().numpy(), mask.cpu().numpy()

    def _cleaned(self, confidence: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if self.model.largest_component:
            mask = largest_of_each(mask, 2) if self.model.each_class else largest_component(mask)
        organs = [self.classes.index(name) + 1 for name in self.model.organs]
        return without_far_pieces(mask, organs, self._spacing_mm(), lambda _: confidence)

    def _spacing_mm(self) -> list[float]:
        """Return the grid's spacing. A 2D grid has no slice spacing, so `GAP_MM` stands in."""
        return [*(self.data.spacing_mm or ()), GAP_MM][:3]

    def validate(self, cases: Sequence[Case], each: Mapper = map) -> dict[str, float]:
        """Return the post-processed Dice of whole scans on the network's grid, with no flips."""
        scores = np.reshape(list(each(self._score, cases)), (len(cases), len(self.classes)))
        means = {
            f"dice_{name}": float(np.nanmean(class_scores))
            for name, class_scores in zip(self.classes, scores.T, strict=True)
            if not np.isnan(class_scores).all()
        }
        return {"dice": float(np.mean(list(means.values()))), **means} if means else {}

    def one_hot_masks(self, case: Case) -> dict[str, Tensor]:
        """Return a case's `pred` and `label`, `(1 + classes, x, y, z)`, for MONAI's metrics.

        Ignored voxels, and the classes that the case does not label, are background in both.
        """
        mask, label = self._cleaned(*self._predict(case.image(), labelled=True)), case.label()
        counted = np.array([False, *case.annotated])[mask] & (label != IGNORED)
        indices = np.arange(1 + len(self.classes)).reshape(-1, 1, 1, 1)
        masks = {"pred": mask * counted, "label": label.clip(min=0)}
        return {key: torch.from_numpy(array == indices).float() for key, array in masks.items()}

    def _score(self, case: Case) -> list[float]:
        mask, label = self._cleaned(*self._predict(case.image(), labelled=True)), case.label()
        return [
            dice((mask == index) & (label != IGNORED), label == index) if known else math.nan
            for index, known in enumerate(case.annotated, 1)
        ]
