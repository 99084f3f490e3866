"""The objectives of the `vae` bundle. `docs/concepts/vae.md` explains each."""

import math
from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import gumbel_softmax

from medisent.apps.representation import ip_irm
from medisent.apps.representation.settings import VAESettings
from medisent.apps.representation.structured import DearVAE, GroupifiedVAE
from medisent.data.settings import DataSettings
from medisent.data.view_sampler import ViewBatch
from medisent.engine import regularisers
from medisent.engine.method import Update
from medisent.engine.regularisers import Regulariser, capacity_gap
from medisent.engine.view_method import ViewMethod
from medisent.losses import latent
from medisent.losses.disentanglement import Posterior, gaussian_kl
from medisent.metrics.similarity import psnr
from medisent.networks.vae import VAE, CausalVAE, LadderVAE, LieVAE

#: What an objective gives: the rebuilt image, the code that a critic judges, and its terms.
Made = tuple[Tensor, Tensor, dict[str, Tensor]]
#: RF-VAE's weight of a dimension's KL, if it is irrelevant and if it is relevant.
RELEVANCE = (10.0, 0.1)
NETWORKS: dict[str, type[nn.Module]] = {
    "pro_vlae": LadderVAE,
    "lie": LieVAE,
    "groupified": GroupifiedVAE,
    "ip_irm": ip_irm.ContrastiveEncoder,
}


def vae_network(
    objective: str, latents: int, categories: int, concepts: int, has_time: bool, **shape: Any
) -> nn.Module:
    """Return the network of an objective. `shape` has its `channels`, `size` and `widths`."""
    network: nn.Module
    if supervised := {"causal": CausalVAE, "dear": DearVAE}.get(objective):
        network = supervised(**shape, latents=latents, concepts=concepts)
    elif kind := NETWORKS.get(objective):
        network = kind(**shape, latents=latents)
    else:
        network = VAE(**shape, latents=latents, categories=categories * (objective == "joint"))
    if objective == "rf":
        network.relevance = nn.Parameter(torch.zeros(latents))
    if has_time:
        network.direction = nn.Parameter(torch.randn(latents) / latents**0.5)
    return network


class VAEMethod(ViewMethod):
    """Trains a VAE. Objectives that change the step are methods here; others are regularisers."""

    Settings = VAESettings
    MODEL = "medisent.apps.representation.model:RepresentationModel"
    model: VAESettings
    network: Any

    def __init__(self, model: VAESettings, data: DataSettings, network: nn.Module) -> None:
        super().__init__(model, data, network)
        objective = model.objective
        self.is_regulariser = objective in get_args(regularisers.Kind)
        borrowed = {"rf": "factor", "groupified": "tc"}.get(objective, "plain")
        regulariser: Any = objective if self.is_regulariser else borrowed
        self.splitter = None
        if objective == "ip_irm":
            self.splitter = nn.Linear(model.latents, ip_irm.PARTITIONS)
        self.regulariser = Regulariser(
            regulariser, model.latents, capacity=model.capacity, population=model.population or 1
        )

    def groups(self) -> dict[str, list[nn.Module]]:
        """FactorVAE's critic and IP-IRM's partitions have optimizers of their own."""
        partitions: Any = {"partitions": [self.splitter]} if self.splitter else {}
        return super().groups() | self.regulariser.groups() | partitions

    def step(self, batch: ViewBatch, progress: float) -> Iterator[Update]:
        """Yield the reconstruction loss and the objective's further losses."""
        if self.splitter:
            yield from ip_irm.updates(self.network, self.splitter, batch.image)
            return
        name = "regularised" if self.is_regulariser else self.model.objective
        rebuilt, sample, terms = getattr(self, f"_{name}")(batch, progress)
        error = latent.gaussian_error(rebuilt, batch.image, self.model.deviation)
        if batch.visits is not None:
            codes = self.network(batch.visits.flatten(0, 1))[:, : self.model.latents]
            earlier, later = codes.unflatten(0, (-1, 2)).unbind(1)
            terms["projection"] = latent.projection_loss(earlier, later, self.network.direction)
        yield Update("network", {"reconstruction": error} | terms)
        yield from self.regulariser.updates(sample)

    def _regularised(self, batch: ViewBatch, progress: float) -> Made:
        code = Posterior.draw(*self.network.encode(batch.image)[:2])
        return self.network.decode(code.sample), code.sample, self.regulariser(code, progress)

    def _joint(self, batch: ViewBatch, progress: float) -> Made:
        *gaussian, logits = self.network.encode(batch.image)
        sample = torch.cat([Posterior.draw(*gaussian).sample, gumbel_softmax(logits, tau=0.67)], 1)
        most = math.log(self.model.categories)
        terms = {
            "capacity": capacity_gap(gaussian_kl(*gaussian), self.model.capacity, progress),
            "category_capacity": capacity_gap(latent.category_kl(logits), most, progress),
        }
        return self.network.generator(sample), sample, terms

    def _ml(self, batch: ViewBatch, progress: float) -> Made:
        size, shared = self.model.group_size, self.model.group_latents
        mean, log_var, _ = self.network.encode(batch.image)
        content = Posterior.draw(*latent.pool_groups(mean[:, :shared], log_var[:, :shared], size))
        style = Posterior.draw(mean[:, shared:], log_var[:, shared:])
        sample = torch.cat([content.sample.repeat_interleave(size, 0), style.sample], 1)
        kl = gaussian_kl(*style[:2]) + gaussian_kl(*content[:2]) / size
        return self.network.decode(sample), sample, {"beta_kl": kl}

    def _rf(self, batch: ViewBatch, progress: float) -> Made:
        code = Posterior.draw(*self.network.encode(batch.image)[:2])
        logits, (high, low) = 10 * self.network.relevance, RELEVANCE
        share = logits.sigmoid()
        kls = (code.mean.square() + code.log_var.expm1() - code.log_var).mean(0) / 2
        terms = {
            "kl": ((high + (low - high) * share) * kls).sum(),
            "critic_tc": self.regulariser.total_correlation(share * code.sample),
            "relevance": share.sum(),
            "relevance_entropy": (nn.functional.softplus(logits) - share * logits).sum(),
        }
        return self.network.decode(code.sample), share * code.sample, terms

    def _pro_vlae(self, batch: ViewBatch, progress: float) -> Made:
        """Train a ladder VAE level by level: each fades in during an equal share of the run."""
        shares = self.network.shares
        stage = min(progress, 0.999) * len(shares)
        fades = [min(max(2 * (stage - rung), 0), 1) for rung in range(1, len(shares))]
        code = Posterior.draw(*self.network.encode(batch.image, fades)[:2])
        active = sum(shares[: int(stage) + 1])
        terms = {
            name: gaussian_kl(code.mean[:, part], code.log_var[:, part])
            for name, part in (("beta_kl", slice(active)), ("waiting_kl", slice(active, None)))
        }
        return self.network.decode(code.sample, fades), code.sample, terms

    def _causal(self, batch: ViewBatch, progress: float) -> Made:
        network, noise = self.network, Posterior.draw(*self.network.encode(batch.image)[:2])
        code, graph = network.propagate(noise.sample), network.adjacency()
        labels, known = self._concepts(batch.attributes)
        concepts = code[:, : network.concepts]
        terms = {
            "kl": gaussian_kl(*noise[:2]),
            "concept_prior": ((concepts - labels) * known).square().sum(1).mean(),
            "graph_fit": ((labels - labels @ graph) * known).square().sum(1).mean(),
            "mask": (concepts - network.linear(noise.sample)).square().sum(1).mean(),
            "acyclicity": latent.acyclicity(graph),
        }
        return network.decode(code), code, terms

    def _concepts(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attributes scaled to about 1, and a mask of the known attributes."""
        pairs = zip(self.model.attributes or (), values.unbind(1), strict=False)
        scaled = [attribute.standardised(column) for attribute, column in pairs]
        return (torch.stack(scaled, 1) if scaled else values).nan_to_num(), ~values.isnan()

    def _lie(self, batch: ViewBatch, progress: float) -> Made:
        *gaussian, feature = self.network.encode(batch.image)
        element = self.network.element(sample := Posterior.draw(*gaussian).sample)
        direct = torch.rand(len(feature), 1, device=feature.device) < 0.2
        products, commutators = latent.algebra_penalties(self.network.basis)
        terms = {
            "kl": gaussian_kl(*gaussian),
            "group_feature": (feature - element).square().sum(1).mean(),
            "hessian": products,
            "commutator": commutators,
        }
        return self.network.generator(torch.where(direct, feature, element)), sample, terms

    def _groupified(self, batch: ViewBatch, progress: float) -> Made:
        rebuilt, sample, terms = self._regularised(batch, progress)
        abel, order = self.network.group_errors(sample[: len(sample) // 16 + 1].detach())
        return rebuilt, sample, terms | {"abel": abel, "order": order}

    def _dear(self, batch: ViewBatch, progress: float) -> Made:
        network, code = self.network, Posterior.draw(*self.network.encode(batch.image)[:2])
        labels, known = self._concepts(batch.attributes)
        errors = (code.mean[:, : network.concepts] - labels) * known
        terms = {"kl": network.prior_kl(*code[:2]), "concept_prior": errors.square().sum(1).mean()}
        return network.decode(code.sample), code.sample, terms

    def measure(self, image: Tensor, attributes: Tensor) -> dict[str, Tensor]:
        """Return each view's reconstruction PSNR; with no decoder, whether its two copies match."""
        if self.splitter:
            logits = self.network.compared(image)[1]
            return {"matched": (logits.diagonal() >= logits.amax(1)).float()}
        return {"psnr": psnr(self.network.decode(self.network(image)), image)}
