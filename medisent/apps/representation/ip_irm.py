"""IP-IRM (Wang et al. 2021): contrastive learning that must hold in each half of any partition."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from medisent.data.augmentation.appearance import blur, uniform
from medisent.engine.method import Update
from medisent.networks.graphs import Traceable
from medisent.networks.vectors import Encoder, dense

TEMPERATURE, PARTITIONS = 0.2, 4


class ContrastiveEncoder(Traceable):
    """Gives a code. It has no decoder."""

    def __init__(
        self, channels: int, size: Sequence[int], widths: Sequence[int], latents: int
    ) -> None:
        super().__init__()
        self.example = channels, *size
        self.encoder, self.head = Encoder(channels, size, widths, latents), dense(latents, 64, 32)

    def forward(self, image: Tensor) -> Tensor:
        """Return the code."""
        return self.encoder(image)

    def compared(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's code, and the logits `(n, n)` that match its two disturbed views."""
        views = torch.cat([image, image])
        views = blur(views, uniform(views, 0.3, 1.5)) * uniform(views, 0.8, 1.2)
        code = self(views + torch.randn_like(views) * uniform(views, 0, 0.15))
        first, second = normalize(self.head(code).float()).chunk(2)
        return code[: len(image)], first @ second.T / TEMPERATURE


def subset_risks(logits: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Return each subset's contrastive loss, and its slope against a scale of the logits.

    `members` is `(subsets, n)`, from 0 to 1. Only a subset's members are anchors or negatives.
    """
    is_positive = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
    weights = torch.where(is_positive, 0.0, (members[:, None] + 1e-6).log())
    logs = (logits + weights).log_softmax(2)
    slopes = (logs.exp() * logits).sum(2) - logits.diagonal()
    shares = members / (members.sum(1, keepdim=True) + 1e-6)
    return -(shares * logs.diagonal(0, 1, 2)).sum(1), (shares * slopes).sum(1)


def updates(network: ContrastiveEncoder, splitter: nn.Module, image: Tensor) -> Iterator[Update]:
    """The encoder lowers the risks and their slopes. The partitions then move to raise both."""
    code, logits = network.compared(image)
    deviation, mean = torch.std_mean(code.detach(), 0, correction=0)
    sides = splitter((code.detach() - mean) / (deviation + 1e-3)).float().T.sigmoid()
    halves = (sides > 0.5).float()
    risks, slopes = subset_risks(logits, torch.cat([halves, 1 - halves]))
    whole = subset_risks(logits, torch.ones_like(halves[:1]))[0]
    terms = {"agreement": torch.cat([whole, risks]).mean(), "invariance": slopes.square().mean()}
    yield Update("network", terms)
    risks, slopes = subset_risks(logits.detach(), torch.cat([sides, 1 - sides]))
    # Partitions that are lopsided, vague or alike would test nothing new.
    signs = 2 * sides - 1
    alike = signs @ signs.T / len(image) - torch.eye(len(signs), device=signs.device)
    balance = signs.mean(1).square().mean() + alike.square().mean()
    gain = risks.mean() + slopes.square().mean()
    yield Update("partitions", {"partition": -gain, "balance": balance})
