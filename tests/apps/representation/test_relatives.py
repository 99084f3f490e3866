"""The own idea of each later system, against a closed form or another library."""

import numpy as np
import pytest
import torch
from torch import distributions
from torch.nn import functional
from torch.testing import assert_close

from medisent.apps.representation import generators, ip_irm, phantoms
from medisent.apps.representation.infogan import simplicity
from medisent.apps.representation.structured import ORDER
from medisent.metrics import counterfactual_generativeness, unconfoundedness
from tests.apps.test_methods import batch_for, build


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def terms_of(bundle, **model):
    method = build(bundle, **model)[1]
    return method, next(method.step(batch_for(method), 0.5)).terms


def test_sprites_have_the_area_place_and_symmetry_of_their_factors():
    for levels in phantoms.sprite_levels(60):
        shape, size, turn, x, y = levels
        sprite, radius = phantoms.draw_sprite(levels), phantoms.RADIUS * (0.5 + size / 10)
        assert not np.pad(np.zeros((62, 62), bool), 1, constant_values=True)[sprite].any()
        turned = phantoms.draw_sprite([shape, size, (turn + 10) % 40, x, y])
        assert ((sprite != turned).sum() <= 2) == (shape == 0)
        if shape < 2:
            assert sprite.sum() == pytest.approx((4, 0.91 * np.pi)[shape] * radius**2, rel=0.15)
            centre = 15.5 + 32 * np.array([x, y]) / 31
            np.testing.assert_allclose(np.argwhere(sprite).mean(0), centre, atol=0.55)


def test_groupified_steps_come_round_and_commute_only_if_the_encoder_undoes_the_decoder():
    method, terms = terms_of("vae", objective="groupified")
    network, code = method.network, torch.randn(5, 10)
    assert {"abel", "order", "total_correlation"} <= set(terms)
    assert_close(network.decode(code + ORDER * torch.eye(10)[3]), network.decode(code))
    network.decode, network.forward = torch.clone, torch.clone
    assert [float(error) for error in network.group_errors(code)] == pytest.approx([0, 0], abs=1e-6)
    network.forward = lambda image: 2 * image  # then the first step counts twice
    assert float(network.group_errors(0 * code)[0]) == 2
    assert float(network.group_errors(0 * code)[1]) == 1


def test_dears_prior_is_the_gaussian_of_its_causal_model():
    network = build("vae", objective="dear", concepts="a,b,c", latents=3)[1].network
    graph, scales = torch.tensor([[0, 2.0, 0], [0, 0, -1.5], [0, 0, 0]]), torch.tensor([1, 0.2, 3])
    network.edges.data, network.noise_log_var.data = graph + torch.ones(3, 3).tril(), scales.log()
    mixing, (mean, log_var) = (torch.eye(3) - graph).inverse(), torch.randn(2, 6, 3)
    prior = distributions.MultivariateNormal(torch.zeros(3), mixing.T @ scales.diag() @ mixing)
    code = distributions.MultivariateNormal(mean, log_var.exp().diag_embed())
    wanted = distributions.kl_divergence(code, prior).mean()
    assert_close(network.prior_kl(mean, log_var), wanted, rtol=1e-4, atol=0)
    change = network.intervene(mean, 1, mean[:, 1:2] + 1) - mean
    assert_close(change, torch.tensor([0, 1, -1.5]).expand(6, 3))


def test_ip_irms_risk_is_infonce_within_a_subset_and_its_slope_is_autograds():
    logits, members = torch.randn(8, 8), torch.arange(8) % 3 > 0
    scale = torch.ones((), requires_grad=True)
    wanted = functional.cross_entropy(scale * logits[members][:, members], torch.arange(5))
    risks, slopes = ip_irm.subset_risks(logits, members[None].float())
    assert_close(risks[0], wanted, atol=1e-4, rtol=0)
    assert_close(slopes[0], torch.autograd.grad(wanted, scale)[0], atol=1e-4, rtol=0)


def test_ip_irms_partition_finds_the_groups_that_are_told_apart_worst():
    class Known:
        def compared(self, image):
            return image, 3.0 * (image[:, :1] == image[:, 0])

    code = torch.cat([torch.arange(32.0)[:, None] % 2, torch.randn(32, 2)], 1)
    splitter = torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(splitter.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        list(ip_irm.updates(Known(), splitter, code))[1].terms["partition"].backward()
        optimizer.step()
    first, *others = splitter.weight[0].abs()
    assert first > 3 * max(others)


def test_a_style_modulates_and_demodulates_each_samples_weights():
    layer, features, style = (
        generators.Modulated(2, 3, 5),
        torch.randn(2, 3, 6, 6),
        torch.randn(2, 128),
    )
    for image, scales, made in zip(
        features, 1 + layer.scales(style), layer(features, style), strict=True
    ):
        weight = layer.conv.weight * scales[:, None, None]
        weight = weight / weight.square().sum((1, 2, 3), keepdim=True).sqrt()
        assert_close(made, functional.conv2d(image, weight, padding=1), atol=1e-5, rtol=1e-4)
    generator = build("infogan", generator="style")[1].network.generator
    assert isinstance(generator.blocks[0], generators.Modulated)


def test_ib_gan_draws_from_a_noisy_layer_and_pays_its_kl():
    method = build("infogan", bottleneck=True, noise_dims=0)[1]
    network, given = method.network, []
    network.squeezed = lambda code: (0 * code + 3, 0 * code + np.log(4))
    network.generator.seed.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    batch = batch_for(method)._replace(image=torch.zeros(400, 1, 16, 16))
    wanted = distributions.kl_divergence(distributions.Normal(3, 2), distributions.Normal(0, 1))
    assert_close(next(method.step(batch, 0.5)).terms["bottleneck"], 5 * wanted)
    assert (given[0].mean().item(), given[0].std().item()) == pytest.approx((3, 2), abs=0.15)
    assert (network(batch.image[:2]) == 3).all()


def test_ps_sc_changes_only_a_box_and_forgives_what_a_pair_misreads_in_opposite_ways():
    method, terms = terms_of("infogan", generator="constricted", simple=True, noise_dims=0)
    generator, code = method.network.generator, torch.zeros(2, 5)
    code[1, -1] = 1
    generator.edges[-1].weight.data.zero_()
    generator.edges[-1].bias.data = 50 * torch.eye(4)[[1, 0, 2, 1]].flatten()  # starts, then ends
    changed = generator.coarsest(code).diff(dim=0)[0].abs().amax(0) > 1e-6
    assert changed.nonzero().tolist() == [[1, 0], [1, 1], [2, 0], [2, 1]]
    first, second, error = torch.tensor([[[0.0, 0]], [[1, 0]], [[0.5, 2]]])
    assert simplicity(first + error, second - error, first, second, second) == 0.25
    assert simplicity(first + error, second + error, first, second, second) == 4.25
    assert "simplicity" in terms


def test_finegans_codes_each_reach_only_their_own_stage():
    method, terms = terms_of("infogan", generator="fine")
    generator, code = method.network.generator, torch.randn(1, 7)
    stages = generator.stages(code)

    def changed_by(dim):
        moved = generator.stages(code + torch.eye(7)[dim])
        return [not a.equal(b) for a, b in zip(stages, moved, strict=True)]

    shape, appearance, background = [False, True, True], [False, False, True], [True, False, False]
    assert list(map(changed_by, range(7))) == [shape] * 4 + [appearance] + [background] * 2
    assert_close(generator(code), (1 - stages[1]) * stages[0] + stages[1] * stages[2])
    assert "shape" in terms


GRID = np.indices((4, 4, 4)).reshape(3, -1).T


def test_unconfoundedness_counts_the_pairs_of_factors_that_share_a_dimension():
    assert unconfoundedness(GRID[:, ::-1], GRID) == 1
    shared = np.c_[GRID[:, 0] + GRID[:, 1], GRID[:, 2], 0.001 * GRID[:, 0]]
    assert unconfoundedness(shared, GRID) == pytest.approx(1 - 1 / 3)
    assert unconfoundedness(np.repeat(GRID, 2, 1), GRID, count=2) == 1


@pytest.mark.parametrize(("leak", "wanted"), [(0, 1), (0.25, 0.5), (0.5, 0)])
def test_generativeness_is_the_gap_between_two_effects(leak, wanted):
    """The classifier follows a factor's own dimension, but for a share that follows the next."""
    factors = np.indices((2, 2, 2, 2)).reshape(4, -1).T

    def chances(codes):
        moved = np.roll(np.abs(codes - factors), 1, 1)
        right = (1 - leak) * (codes == factors) + leak * (1 - moved)
        second = np.where(factors == 1, right, 1 - right)
        return [np.c_[1 - column, column] for column in second.T]

    assert counterfactual_generativeness(factors, factors, chances) == pytest.approx(wanted)
