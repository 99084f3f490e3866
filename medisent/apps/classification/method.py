"""MIDNet (Meng et al. 2021). See `docs/concepts/midnet.md`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, mse_loss

from medisent.apps.classification.settings import MIDNetSettings
from medisent.data.settings import DataSettings
from medisent.data.view_sampler import ViewBatch
from medisent.engine.method import Update
from medisent.engine.view_method import ViewMethod
from medisent.losses.disentanglement import cluster_gap, hsic
from medisent.metrics.classification import class_scores
from medisent.networks.blocks import channels_last
from medisent.networks.critics import Mine
from medisent.networks.midnet import MIDNet


class MIDNetMethod(ViewMethod):
    """Classifies from one code; a second code holds the rest that a reconstruction needs."""

    Settings = MIDNetSettings
    MODEL = "medisent.apps.classification.model:ClassificationModel"
    STYLE = "nuisance_encoder", "coarse", "fine"
    model: MIDNetSettings
    network: MIDNet

    def __init__(self, model: MIDNetSettings, data: DataSettings, network: MIDNet) -> None:
        super().__init__(model, data, network)
        self.levels, code = len(model.outputs(data)), model.code_channels
        self.mine = Mine(code, code) if model.independence == "mine" and not model.plain else None

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules of each optimizer update; MINE's critic has its own update."""
        return super().groups() | ({"critic": [self.mine]} if self.mine else {})

    def step(self, batch: ViewBatch, progress: float) -> Iterator[Update]:
        """Yield the losses of a batch. An unlabelled view enters MixUp with its predicted class."""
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
            "reconstruction": mse_loss(network.reconstruct(code, nuisance, small.shape[2:]), small),
            "independence": self.mine(*pair) if self.mine else hsic(*pair),
            "clustering": cluster_gap(logits.softmax(1), truth, batch.domain),
        }
        if mixed:
            labels = truth + (1 - truth.sum(1, keepdim=True)) * logits.detach().softmax(1)
            wanted = torch.lerp(labels.flip(0)[:mixed], labels[:mixed], share)
            terms["mixup"] = mse_loss(of_blends.softmax(1), wanted)
        yield Update("network", terms)
        if self.mine:
            yield Update("critic", {"critic": self.mine.loss(*(code.detach() for code in pair))})

    def measure(self, image: Tensor, attributes: Tensor) -> dict[str, Tensor]:
        """Return each validation view's class probabilities and true class."""
        return {"chances": self.network(image).softmax(1), "truth": attributes[:, 0]}

    def scores(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        """Return the validation scores, of which the ROC AUC selects the checkpoint."""
        found = class_scores(measured["chances"], measured["truth"])
        return {} if np.isnan(found["auc"]) else found
