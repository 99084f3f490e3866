"""A deep structural causal model: a mechanism for each attribute, and one for the image."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from medisent.fields import warp
from medisent.networks.aligner import Aligner
from medisent.networks.vae import bounded
from medisent.networks.vectors import Encoder, Generator, dense

#: How far above its brightness a decoded image can go.
HEADROOM = 1.2
#: How much finer the residue's movement is than the aligner's usual one.
FINER = 6.0
#: How quickly the residue fades where the decoded image changes.
FADE = 2.0


def brightness(image: Tensor) -> Tensor:
    """Return `(B, C)`: the mean of the brightest fiftieth of the voxels."""
    return image.flatten(2).topk(-(-image[0, 0].numel() // 50))[0].mean(2).clamp(min=0.01)


class Flow(nn.Module):
    """A number `(B, 1)` as an invertible function of Gaussian noise, given its parents `(B, P)`.

    Its parents shift it, and a rational-quadratic spline shapes it.
    """

    def __init__(self, parents: int) -> None:
        import zuko  # slow to import

        super().__init__()
        self.shift = dense(parents, 16, 1) if parents else None
        self.spline = zuko.flows.NSF(1, parents, transforms=1, hidden_features=(16, 16))

    def _parts(self, parents: Tensor) -> tuple[Tensor | float, torch.distributions.Distribution]:
        if self.shift is None:
            return 0.0, self.spline()
        return self.shift(parents), self.spline(parents)

    def negative_log_likelihood(self, value: Tensor, parents: Tensor) -> Tensor:
        """Return each value's negative log-density."""
        shift, spline = self._parts(parents)
        return -spline.log_prob(value - shift)

    def rerun(self, value: Tensor, parents: Tensor, others: Tensor) -> Tensor:
        """Return the counterfactual value: the same exogenous noise, with other parents."""
        (shift, spline), (new_shift, new_spline) = self._parts(parents), self._parts(others)
        return new_spline.transform.inv(spline.transform(value - shift)) + new_shift  # type: ignore[attr-defined]


class Choice(nn.Module):
    """A category, one-hot, as the largest of its logits plus Gumbel noise (Oberst 2019)."""

    #: How many draws of the noise vote on a counterfactual.
    DRAWS = 256

    def __init__(self, parents: int, levels: int) -> None:
        super().__init__()
        self.logits = dense(parents + 1, 16, levels)

    def _logs(self, parents: Tensor) -> Tensor:
        return self.logits(nn.functional.pad(parents, (0, 1), value=1)).log_softmax(1)

    def negative_log_likelihood(self, value: Tensor, parents: Tensor) -> Tensor:
        """Return each value's negative log-probability."""
        return -(value * self._logs(parents)).sum(1)

    def rerun(self, value: Tensor, parents: Tensor, others: Tensor) -> Tensor:
        """Return the likeliest category with other parents, under noise that gave this one."""
        shape, generator = (self.DRAWS, 1, 1 + value.shape[1]), torch.Generator().manual_seed(0)
        first, rest = (
            torch.empty(shape).exponential_(generator=generator).to(value).tensor_split([1], 2)
        )
        # As a race of exponential clocks: the winner's time, and the others' beyond it.
        times = first + (1 - value) * rest / (logs := self._logs(parents)).exp()
        winners = (times.log() + logs - self._logs(others)).argmin(2)
        levels = value.shape[1]
        return nn.functional.one_hot(
            nn.functional.one_hot(winners, levels).sum(0).argmax(1), levels
        ).to(value)


class CausalModel(nn.Module):
    """Works on attributes as lists: a standardised `(B, 1)` for a number, or one-hot.

    Args:
        levels: For each attribute, causes before effects: its categories, or 0 for a number.
        parents: The indices of each one's parents, and last those of the image's.
        channels: Of the image.
        size: Of the image.
        widths: The networks' channels at each level.
        latents: The length of the image's own noise.
    """

    def __init__(
        self,
        levels: Sequence[int],
        parents: Sequence[Sequence[int]],
        channels: int,
        size: Sequence[int],
        widths: Sequence[int],
        latents: int,
    ) -> None:
        super().__init__()
        self.levels, self.parents = list(levels), list(parents)
        *inputs, given = (sum(levels[at] or 1 for at in causes) for causes in parents)
        self.mechanisms = nn.ModuleList(
            Choice(count, level_count) if level_count else Flow(count)
            for level_count, count in zip(levels, inputs, strict=True)
        )
        self.encoder = Encoder(channels, size, widths, 2 * latents, context=given)
        self.generator = Generator(latents + given, size, widths, channels)
        self.gain = nn.Linear(given, channels)
        for weights in self.gain.parameters():
            nn.init.zeros_(weights)
        self.aligner = Aligner()
        self.reader = Encoder(channels, size, [max(w // 2, 4) for w in widths], given)

    def causes(self, values: Sequence[Tensor], of: int = -1) -> Tensor:
        """Join the parents of an attribute, or by default of the image."""
        return torch.cat([values[0][:, :0], *(values[at] for at in self.parents[of])], 1)

    def intervene(self, values: Sequence[Tensor], fixed: Mapping[int, Tensor]) -> list[Tensor]:
        """Set some attributes, and recompute their descendants with the noise that they had."""
        after, changed = list(values), set(fixed)
        for at, mechanism in enumerate(self.mechanisms):
            if at in fixed:
                after[at] = fixed[at]
            elif changed & set(self.parents[at]):
                causes = self.causes(values, at), self.causes(after, at)
                after[at] = mechanism.rerun(values[at], *causes)  # type: ignore[operator]
                changed.add(at)
        return after

    def scale(self, causes: Tensor) -> Tensor:
        """Return the image's brightness factor, given its parent attributes.

        It is linear in logarithms, so it also holds where no training image has such parents.
        """
        logs = self.gain(causes).detach().float()
        return logs.exp().view(*logs.shape, *[1] * len(self.generator.size))

    def read(self, image: Tensor) -> list[Tensor]:
        """Predict the image's parent attributes from its shapes, ignoring its brightness."""
        level = brightness(image).view(*image.shape[:2], *[1] * (image.ndim - 2))
        sizes = [self.levels[at] or 1 for at in self.parents[-1]]
        return list(self.reader(image / level).split(sizes, 1))

    def encode(self, image: Tensor, causes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log-variance of the image's own noise."""
        mean, log_var = self.encoder(image / self.scale(causes), causes).chunk(2, 1)
        return mean, bounded(log_var)

    def decode(self, noise: Tensor, causes: Tensor) -> Tensor:
        """Return the mean image."""
        shapes = (self.generator(torch.cat([noise, causes], 1)) - 1).sigmoid()
        return HEADROOM * self.scale(causes) * shapes

    def reliance(self) -> Tensor:
        """Return the summed size of the decoder's weights for each number among its parents.

        A category is free, or the decoder would drop it and have the code carry it.
        """
        sizes = [self.levels[at] or 1 for at in self.parents[-1]]
        weights = next(self.generator.parameters())[:, -sum(sizes) :].split(sizes, 1)
        return torch.stack([weight.norm() * (weight.shape[1] == 1) for weight in weights]).sum()

    def change(self, image: Tensor, causes: Tensor, others: Tensor) -> Tensor:
        """Return the change of an image that new values of its parent attributes cause.

        What the decoder leaves out moves with what it draws, and fades where that changes.
        Otherwise old edges would stay as ghosts.
        """
        noise, old, new = self.encode(image, causes)[0], self.scale(causes), self.scale(others)
        before, after = self.decode(noise, causes) / old, self.decode(noise, others) / new
        field = self.aligner(before, after, [FINER] * (image.ndim - 2))
        pool = nn.functional.max_pool2d if image.ndim == 4 else nn.functional.max_pool3d
        kept = (-FADE * pool((after - before).abs(), 3, 1, 1)).exp()
        change = new * (after + kept * warp(image / old - before, field)) - image
        return change * (causes != others).any(1).view(-1, *[1] * (image.ndim - 1))

    def forward(self, image: Tensor) -> Tensor:
        """Reconstruct an image, with the parent attributes that are predicted from it."""
        read = zip(self.read(image), self.parents[-1], strict=True)
        causes = torch.cat(
            [reading.softmax(1) if self.levels[at] else reading for reading, at in read], 1
        )
        return self.decode(self.encode(image, causes)[0], causes)
