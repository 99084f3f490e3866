"""The sequential VAE (Li and Mandt 2018; Zhu et al. 2020). See `docs/concepts/vae.md`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medisent.apps.representation.settings import SequentialSettings
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.data.view_sampler import ViewBatch, ViewSampler
from medisent.data.views import Views, cache_views
from medisent.engine.method import Update
from medisent.engine.view_method import ViewMethod
from medisent.losses.disentanglement import Posterior, gaussian_kl
from medisent.losses.latent import gaussian_error
from medisent.metrics.similarity import psnr
from medisent.networks.graphs import Traceable
from medisent.networks.vae import bounded
from medisent.networks.vectors import Encoder, Generator, dense

FEATURES, MEMORY = 64, 32


class SequentialVAE(Traceable):
    """Takes the frames of one slice as its batch, and gives each the static and its dynamic code.

    Frames meet only through their mean and their neighbours, so a cine may begin anywhere.
    """

    def __init__(
        self, channels: int, size: Sequence[int], widths: Sequence[int], static: int, dynamic: int
    ) -> None:
        super().__init__()
        self.example = channels, *size
        self.encoder = Encoder(channels, size, widths, FEATURES)
        self.static = dense(FEATURES, FEATURES, 2 * static)
        self.dynamic = dense(3 * FEATURES, FEATURES, 2 * dynamic)
        self.generator = Generator(static + dynamic, size, widths, channels)

    def encode(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Map `(n, T, C, *size)` to each frame's static and dynamic means and log-variances."""
        features = self.encoder(clips.flatten(0, 1)).view(-1, clips.shape[1], FEATURES)
        mean = features.mean(1, keepdim=True)
        cycle = torch.cat([features[:, -1:], features, features[:, :1]], 1)
        motion = (cycle[:, 2:] - cycle[:, :-2]) * clips.shape[1] / 4
        context = torch.cat([4 * (features - mean), motion, mean.expand_as(features)], 2)
        return self.static(features).float(), self.dynamic(context).float()

    def each_frame(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the static code as each frame alone tells it, and the dynamic codes."""
        static, dynamic = (part[0].chunk(2, 1)[0] for part in self.encode(frames[None]))
        return static, dynamic

    def forward(self, frames: Tensor) -> Tensor:
        """Return `(T, static + dynamic)`."""
        static, dynamic = self.each_frame(frames)
        return torch.cat([static.mean(0).expand_as(static), dynamic], 1)

    def decode(self, code: Tensor) -> Tensor:
        """Return the frames of codes as `forward` gives them."""
        return self.generator(code)


def kl_between(code: Posterior, mean: Tensor, log_var: Tensor) -> Tensor:
    """Return the KL divergence of `code` from the diagonal Gaussian of `mean` and `log_var`."""
    return gaussian_kl((code.mean - mean) / (log_var / 2).exp(), code.log_var - log_var)


def dependence(static: Tensor, dynamic: Tensor) -> Tensor:
    """The summed squared correlations of two codes `(n, T, Z)`, over clips and frames."""
    a, b = (
        (code - code.mean(0)) / (code.var(0, correction=0) + 0.05).sqrt()
        for code in (static.flatten(0, 1), dynamic.flatten(0, 1))
    )
    return (a.T @ b / len(a)).square().sum()


def slices_over_time(views: Views) -> list[np.ndarray]:
    """Return the indices of each slice's frames, in their order."""
    owners = np.unique(np.c_[views.rows, views.depths], axis=0, return_inverse=True)[1]
    return np.split(np.argsort(owners, kind="stable"), np.bincount(owners).cumsum()[:-1])


class ClipSampler(ViewSampler):
    """Draws clips of `length` frames, evenly over a slice's cycle and from any frame on."""

    def __init__(self, plain: ViewSampler, length: int) -> None:
        vars(self).update(vars(plain))
        self.cycles, self.length = slices_over_time(self.views), length

    def draw(self, random: np.random.Generator, device: torch.device) -> ViewBatch:
        """The clips are the batch's `visits`."""
        chosen = []
        for number in random.integers(
            len(self.cycles), size=max(self.batch_size // self.length, 2)
        ):
            times = (random.random() + np.arange(self.length) / self.length) % 1
            chosen.append(self.cycles[number][(times * len(self.cycles[number])).astype(int)])
        clips = self._augmented(np.array(chosen), random, device)
        return ViewBatch(clips[:, 0], clips.new_zeros(0), clips.new_zeros(0), clips)


class SequentialMethod(ViewMethod):
    """Reconstructs a clip from one static code and a dynamic code for each frame."""

    Settings = SequentialSettings
    MODEL = "medisent.apps.representation.cines:SequentialModel"
    model: SequentialSettings
    network: SequentialVAE

    def __init__(
        self, model: SequentialSettings, data: DataSettings, network: SequentialVAE
    ) -> None:
        super().__init__(model, data, network)
        self.memory = nn.GRU(model.dynamic, MEMORY, batch_first=True)
        self.prior = nn.Linear(MEMORY, 2 * model.dynamic)

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules to optimise: the network and the dynamic codes' prior."""
        return {"network": [self.network, self.memory, self.prior]}

    def sampler(self, plan: Plan, cache: Path, batch_size: int) -> ClipSampler:
        """Return the sampler of training clips."""
        return ClipSampler(super().sampler(plan, cache, batch_size), self.model.clip)

    def validation_cases(self, plan: Plan, cache: Path) -> Sequence[Any]:
        """Return the validation cases, each of which is the frames of one slice."""
        if not plan.validation:
            return []
        views = cache_views(plan.validation, plan, self.model.framing(plan.data), cache)
        cycles = slices_over_time(views)
        return [
            Views(*(array[cycle] for array in views)) for cycle in cycles[:: len(cycles) // 50 + 1]
        ]

    def step(self, batch: ViewBatch, progress: float) -> Iterator[Update]:
        """Yield the losses of a batch of clips.

        The KLs are for each frame, so the static code's is shared out over the clip.
        """
        assert batch.visits is not None
        (count, length), (of_frames, moving) = (
            batch.visits.shape[:2],
            self.network.encode(batch.visits),
        )
        means, log_vars = of_frames.chunk(2, 2)
        static = Posterior.draw(means.mean(1), bounded(log_vars.mean(1)))
        mean, log_var = moving.flatten(0, 1).chunk(2, 1)
        dynamic = Posterior.draw(mean, bounded(log_var))
        path = dynamic.sample.view(count, length, -1)
        before = torch.cat([torch.zeros_like(path[:, :1]), path[:, :-1]], 1)
        with torch.autocast("cuda" if path.is_cuda else "cpu", enabled=False):
            expected, spread = self.prior(self.memory(before)[0]).flatten(0, 1).chunk(2, 1)
        code = torch.cat([static.sample.repeat_interleave(length, 0), dynamic.sample], 1)
        frames, deviation = batch.visits.flatten(0, 1), self.model.deviation
        terms = {
            "reconstruction": gaussian_error(self.network.decode(code), frames, deviation),
            "kl": gaussian_kl(static.mean, static.log_var) / length,
            "dynamic_kl": kl_between(dynamic, expected, bounded(spread + 2)),
            "steadiness": means.var(1, correction=0).sum(1).mean(),
            "dependence": dependence(means, mean.view_as(path)),
            "centring": mean.view_as(path).mean(1).square().sum(1).mean(),
        }
        yield Update("network", terms)

    def measure(self, image: Tensor, attributes: Tensor) -> dict[str, Tensor]:
        """Return the PSNR of each frame, as reconstructed from its most likely codes."""
        return {"psnr": psnr(self.network.decode(self.network(image)), image)}
