"""The objectives that any Gaussian code can have: a VAE's, or SDNet's style."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from medisent.engine.method import Update
from medisent.losses.disentanglement import Posterior, gaussian_kl
from medisent.losses.latent import covariance_penalty, kl_parts, shuffle_each
from medisent.networks.vectors import dense

Kind = Literal["plain", "beta", "annealed", "dip_i", "dip_ii", "factor", "tc"]
#: The share of the run over which a capacity rises, as 100,000 of 300,000 steps do.
RISE = 2 / 3


def capacity_gap(kl: Tensor, capacity: float, progress: float) -> Tensor:
    """Return how far a KL is from a capacity that rises from 0."""
    return (kl - capacity * min(progress / RISE, 1)).abs()


class Regulariser(nn.Module):
    """The losses that regularise a Gaussian code, in place of the plain KL.

    Args:
        kind: Which.
        latents: The code's length.
        capacity: For `annealed`, in nats.
        population: For `tc`: how many samples the data set has.
    """

    def __init__(self, kind: Kind, latents: int, *, capacity: float, population: int) -> None:
        super().__init__()
        self.kind, self.capacity, self.population = kind, capacity, population
        self.critic = dense(latents, 128, 128, 128, 1) if kind == "factor" else None

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules of FactorVAE's critic, if the objective has a critic."""
        return {"code_critic": [self.critic]} if self.critic else {}

    def forward(self, code: Posterior, progress: float) -> dict[str, Tensor]:
        """Return the objective's losses by name."""
        kl = gaussian_kl(code.mean, code.log_var)
        match self.kind:
            case "beta":
                return {"beta_kl": kl}
            case "annealed":
                return {"capacity": capacity_gap(kl, self.capacity, progress)}
            case "dip_i":
                return {
                    "kl": kl,
                    "dip_i": covariance_penalty(code, with_variances=False, diagonal=10),
                }
            case "dip_ii":
                return {
                    "kl": kl,
                    "dip_ii": covariance_penalty(code, with_variances=True, diagonal=1),
                }
            case "factor":
                return {"kl": kl, "critic_tc": self.total_correlation(code.sample)}
            case "tc":
                names = "code_information", "total_correlation", "dimension_kl"
                return dict(zip(names, kl_parts(code, self.population), strict=True))
        return {"kl": kl}

    def total_correlation(self, sample: Tensor) -> Tensor:
        """Estimate the total correlation by the critic's logit, a log ratio of densities."""
        assert self.critic is not None
        return self.critic(sample).float().mean()

    def updates(self, sample: Tensor) -> Iterator[Update]:
        """Train FactorVAE's critic to tell codes from codes with shuffled dimensions."""
        if self.critic is not None:
            both = torch.cat([sample.detach(), shuffle_each(sample.detach())])
            joint, shuffled = self.critic(both).float().chunk(2)
            yield Update(
                "code_critic", {"code_critic": (softplus(-joint) + softplus(shuffled)).mean()}
            )
