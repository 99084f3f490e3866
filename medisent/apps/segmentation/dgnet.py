"""DGNet (Liu et al. 2021). See `docs/concepts/dgnet-vmfnet.md`."""

import warnings
from collections.abc import Iterator
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, l1_loss

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.apps.segmentation.settings import EncoderSettings
from medisent.components import Entry
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.method import Update
from medisent.engine.model_settings import Width
from medisent.errors import MedisentWarning, SettingsError
from medisent.losses.disentanglement import excess_rank, gaussian_kl, hsic
from medisent.networks.dgnet import Codes, DGNet
from medisent.settings import NonNegative


class DGNetSettings(EncoderSettings):
    """The `model` section of the `dgnet` bundle."""

    NEEDS_DOMAINS = True
    COMPILES = False  # a compiled graph cannot be differentiated twice, as the trial step needs

    content_channels: Width | None = Field(
        None,
        description="The number of content channels. Default: the number of classes, plus five",
    )
    style_dims: Width = Field(
        8, description="The length of the shared style code, and of the domain's style code"
    )
    inner_rate: NonNegative = Field(
        0.01, description="The learning rate of the trial step on the meta-train domains"
    )
    second_order: bool = Field(False, description="Differentiate through the trial step's gradient")

    def encoder_channels(self, classes: int) -> int:
        """Return the content's channels."""
        return self.content_channels or classes + 5

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the DGNet."""
        settings = "content_channels", "style_dims"
        return self.with_encoder("networks.DGNet", data, *settings, domains=self.domains or 2)

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data."""
        implied = {
            "domains": self.count_domains(plan.training, "dgnet"),
            "content_channels": self.encoder_channels(len(plan.data.classes or ())),
        }
        if len({row.domain for row in plan.training if row.label}) < 2:
            message = "Only one domain has labels, so dgnet's episodes cannot cross domains."
            warnings.warn(message, MedisentWarning, stacklevel=2)
        return super().resolved(plan).model_copy(update=implied)


class _AllCodes(nn.Module):
    """Lets `functional_call`, which runs only `forward`, run every part."""

    def __init__(self, network: DGNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Codes:
        return self.network.codes(image)


class DGNetMethod(SegmentationMethod):
    """Meta-learning: a gradient step on some domains must also lower another domain's loss."""

    Settings = DGNetSettings
    OUTPUT = "task"
    model: DGNetSettings
    network: DGNet

    def __init__(self, model: DGNetSettings, data: DataSettings, network: DGNet) -> None:
        super().__init__(model, data, network)
        classes = 1 + len(self.classes)
        content = model.encoder_channels(len(self.classes))
        if content <= classes:
            raise SettingsError(
                f"model.content_channels is {content}, which leaves no rank to penalise beyond the "
                f"classes and the background. Raise it to at least {classes + 1}."
            )
        self.streams = self.streams._replace(unlabelled=model.unlabelled, episodes=True)

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Run one episode: the meta-train loss, plus the meta-test loss after a gradient step.

        The last patches, all of one domain, are the meta-test set.
        """
        copies, count = len(batch.restyled), len(batch.image)
        train_count = max(count - batch.meta_test, copies, batch.unlabelled + 1)
        meta_train, meta_test = slice(train_count), slice(train_count, count)

        with_copies = self.network.codes(torch.cat([batch.restyled, batch.image[meta_train]]))
        codes = Codes(*map(batch.of_patches, with_copies))
        shared_style, domain_style = codes.sample.unbind(1)
        terms = self._task_terms(codes, batch, meta_train) | {
            "kl": gaussian_kl(codes.mean.flatten(1), codes.log_var.flatten(1)),
            "hsic": hsic(shared_style, domain_style),
            "rank": excess_rank(codes.content, 1 + len(self.classes)),
        }
        if train_count < count:
            weights = self._trial_step(terms)
            codes = functional_call(_AllCodes(self.network), weights, batch.image[meta_test])
            for name, term in self._task_terms(codes, batch, meta_test).items():
                terms[name] = terms[name] + term
        masks = with_copies.logits.float().softmax(1)
        terms |= self.shared_terms(batch, masks, with_copies.bottleneck, progress)
        yield Update("network", terms)

    def _task_terms(self, codes: Codes, batch: Batch, rows: slice) -> dict[str, Tensor]:
        masks = codes.logits.float().softmax(1)
        return {
            "segmentation": self.mask_loss(masks, batch.label[rows], batch.annotated[rows]),
            "reconstruction": l1_loss(codes.reconstruction, batch.image[rows]),
            "domain": cross_entropy(codes.domain_logits, batch.domain[rows]),
        }

    def _trial_step(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the network's weights after one step of gradient descent on the given losses."""
        loss = torch.stack([self.weights[name] * term for name, term in terms.items()]).sum()
        weights = dict(self.network.named_parameters("network"))
        gradients = torch.autograd.grad(
            loss, list(weights.values()), retain_graph=True, create_graph=self.model.second_order
        )
        pairs = zip(weights.items(), gradients, strict=True)
        return {name: weight - self.model.inner_rate * slope for (name, weight), slope in pairs}
