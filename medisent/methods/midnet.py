"""MIDNet (Meng et al. 2021). `docs/classification.md` explains each term and each departure."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import interpolate, mse_loss

from medisent.data.batch import Batch
from medisent.data.manifest import Row
from medisent.data.plan import Plan
from medisent.data.settings import DataSettings
from medisent.data.views import Sampling
from medisent.errors import SettingsError
from medisent.losses.disentanglement import cluster_gap, hsic
from medisent.methods.base import Update
from medisent.methods.settings import Width
from medisent.methods.viewing import ViewMethod, ViewSettings
from medisent.metrics.classification import class_scores
from medisent.networks.blocks import channels_last
from medisent.networks.critics import Mine
from medisent.networks.midnet import MIDNet
from medisent.settings import Name, from_config


class MIDNetSettings(ViewSettings):
    """The `model` section of the `midnet` bundle."""

    TASK = "classification"
    FIXED_SIZE = False

    target: Name | None = Field(
        None,
        description="A labelled class, whose presence in each slice is learnt, or an attribute. "
        "Default: the only class",
    )
    independence: Literal["hsic", "mine"] = Field("hsic", description="`hsic` or `mine`")
    code_channels: Width = Field(8, description="Of the class code, and of the nuisance code")
    mixed: int = Field(4, ge=0, le=1024, description="Views of a batch that are mixed with another")
    plain: bool = Field(False, description="The baseline: the same classifier, by cross-entropy")

    def names(self) -> list[str]:
        """Batches hold the target."""
        return [self.target] if self.target else []

    def sampling(self) -> Sampling:
        """Each class is drawn as often, and so are the views that have none."""
        return Sampling(balanced=True, unknown=not self.plain)

    def outputs(self, data: DataSettings) -> list[str]:
        """Name the classes."""
        levels = self.attributes[0].levels if self.attributes else ("absent", "present")
        return list(levels)

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """The default target is part of what a run may be resumed on."""
        return ViewSettings.plan(self._with_target(rows), rows, data, seed)

    def resolved(self, plan: Plan) -> Self:
        """Fill in the target and its levels."""
        own = ViewSettings.resolved(self._with_target(plan.training), plan)
        if (own.attributes or [])[0].kind == "number":
            raise SettingsError(
                f"{from_config(own.target or '')} holds numbers, and not classes. Add a column "
                "that groups them, and name it in model.target."
            )
        return own

    def _with_target(self, rows: Sequence[Row]) -> Self:
        classes = {
            name for row in rows if row.label and row.split != "test" for name in row.classes
        }
        if not self.target and len(classes) != 1:
            raise SettingsError(
                "Say what to classify, as in --set model.target=diagnosis: an attribute of the "
                "manifest, or a class that its `classes` column names."
            )
        return self.model_copy(update={"target": self.target or classes.pop()})


class MIDNetMethod(ViewMethod):
    """Classifies from one code, while a second takes up what else is needed to rebuild a view."""

    Settings = MIDNetSettings
    STYLE = "nuisance_encoder", "coarse", "fine"
    model: MIDNetSettings
    network: MIDNet

    def __init__(self, model: MIDNetSettings, data: DataSettings) -> None:
        super().__init__(model, data)
        self.levels, code = len(model.outputs(data)), model.code_channels
        sizes = model.spatial_dims, model.channels(data), model.widths, code, self.levels
        self.network = MIDNet(*sizes, plain=model.plain)
        self.mine = Mine(code, code) if model.independence == "mine" and not model.plain else None

    def groups(self) -> dict[str, list[nn.Module]]:
        """MINE's critic has an optimizer of its own."""
        return super().groups() | ({"critic": [self.mine]} if self.mine else {})

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """A view with no label takes the classifier's own guess into the mixing."""
        assert batch.attributes is not None
        network, image, count = self.network, channels_last(batch.image), len(batch.image)
        truth = (batch.attributes[:, :1] == torch.arange(self.levels, device=image.device)).float()
        mixed = 0 if self.model.plain else min(self.model.mixed, count)
        share = torch.distributions.Beta(0.75, 0.75).sample((mixed, 1)).to(image)
        share = torch.maximum(share, 1 - share)
        blends = torch.lerp(
            image.flip(0)[:mixed], image[:mixed], share.view(-1, *[1] * (image.ndim - 1))
        )
        codes = network.class_encoder(torch.cat([image, blends]))
        logits, of_blends = network.classify(codes).split([count, mixed])
        terms = {
            "classification": -(truth * logits.log_softmax(1)).sum() / truth.sum().clamp(min=1)
        }
        if self.model.plain:
            yield Update("network", terms)
            return

        code, nuisance = codes[:count], network.nuisance_encoder(image)
        small = interpolate(image, [-(-n // 4) for n in image.shape[2:]], mode="area")
        pair = code.float().flatten(2).amax(2), nuisance.float().flatten(2).mean(2)
        terms |= {
            "reconstruction": mse_loss(network.rebuild(code, nuisance, small.shape[2:]), small),
            "independence": self.mine(*pair) if self.mine else hsic(*pair),
            "clustering": cluster_gap(logits.softmax(1), truth, batch.domain),
        }
        if mixed:
            labels = truth + (1 - truth.sum(1, keepdim=True)) * logits.detach().softmax(1)
            wanted = torch.lerp(labels.flip(0)[:mixed], labels[:mixed], share)
            terms["mixup"] = mse_loss(of_blends.softmax(1), wanted)
        yield Update("network", terms)
        if self.mine:
            yield Update("critic", {"critic": self.mine.loss(*(own.detach() for own in pair))})

    def measure(self, image: Tensor, attributes: Tensor) -> dict[str, Tensor]:
        """Each view's probabilities, and its class."""
        return {"chances": self.network(image).softmax(1), "truth": attributes[:, 0]}

    def scores(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        """The area under the ROC curve picks the checkpoint."""
        found = class_scores(measured["chances"], measured["truth"])
        return {} if np.isnan(found["auc"]) else found
