import numpy as np
import pytest
import torch
from scipy.stats import rankdata
from torch.nn.functional import one_hot
from torch.testing import assert_close

import medisent
from medisent.apps.harmonisation.method import HarmonisationMethod
from medisent.apps.harmonisation.sampler import DARK, SIDE, TISSUE, SitePatches
from medisent.apps.pseudo_healthy.method import PseudoHealthyMethod
from medisent.apps.pseudo_healthy.sampler import CyclePatches, PseudoHealthyBatch
from medisent.apps.registration.method import RegistrationMethod
from medisent.apps.registration.sampler import RegistrationBatch
from medisent.apps.segmentation.batch import Batch, Streams
from medisent.apps.segmentation.sdnet.explanation import changed_share, encode, solidity
from medisent.apps.translation.method import MUNITMethod
from medisent.apps.translation.sampler import MUNITBatch, UnpairedBatch
from medisent.catalogue.bundles import bundle_names, find_bundle, read_recipe
from medisent.catalogue.settings import check_settings
from medisent.data.augmentation.appearance import apply_gamma
from medisent.data.view_sampler import ViewBatch
from medisent.engine.view_method import ViewMethod
from medisent.networks.tissues import relative_intensities
from tests.helpers import TINY, TRAINED, blob, read_rows

MASKLESS = ("counterfactual", "harmonisation", "infogan", "midnet", "vae", "sequential_vae")
OBJECTIVES = "plain", "beta", "annealed", "dip_i", "dip_ii", "factor", "joint", "ml", "rf"
OBJECTIVES += "pro_vlae", "causal", "lie", "groupified", "dear", "ip_irm"


def build(bundle, *layers, **model):
    widths = {} if bundle == "registration" else {"widths": [8, 16]}
    data = {"classes": ["a", "b"]} if bundle not in MASKLESS else {"patch_size": 16}
    data |= {"spacing_mm": [1] * model.get("spatial_dims", 2)} if "equivariance" in model else {}
    given = {"model": widths | model, "data": data}
    settings = check_settings(find_bundle(bundle), *layers, given)
    return settings, settings.build()


def batch_for(method, unlabelled=1, device="cpu"):
    """A random batch of the method's own type."""
    torch.manual_seed(0)
    model, streams = method.model, getattr(method, "streams", Streams())
    unlabelled *= bool(streams.unlabelled)
    count, size = 3 + unlabelled, [16] * model.spatial_dims
    count += count == 3 and model.TASK == "encoding"  # a whole group
    restyled = streams.restyled and min(streams.restyled + unlabelled, count)
    label, annotated = torch.randint(3, (count, *size)), torch.ones(count, 2, dtype=bool)
    label[:unlabelled], annotated[:unlabelled] = -1, False
    image, domain = torch.rand(count, 1 + model.FUSES, *size), torch.zeros(count, dtype=int)
    pairs, hinted = torch.rand(1, 2, *size), torch.rand(3, 3, *size)
    tiles = torch.rand(count, TISSUE + DARK, SIDE, SIDE)
    attributes = (torch.rand(count, 3 if model.TASK == "counterfactual" else 2) < 0.5).float()

    def on_device(*tensors):
        return [tensor.to(device) for tensor in tensors]

    if isinstance(method, ViewMethod):
        visits = (
            [image[:4].unflatten(0, (2, 2))]
            if hasattr(model, "clip") or getattr(model, "time", 0)
            else []
        )
        return ViewBatch(*on_device(image, domain, attributes, *visits))
    patches = Batch(*on_device(image, label, annotated, image[:restyled] ** 2, domain), unlabelled)
    unpaired = UnpairedBatch(
        *on_device(image[:2], image[:2] ** 2, torch.arange(2), label[-1:], annotated[-1:])
    )
    if isinstance(method, HarmonisationMethod):
        return SitePatches(*on_device(image, tiles, torch.arange(count) % 2))
    if isinstance(method, RegistrationMethod):
        return RegistrationBatch(unpaired, pairs.to(device))
    if isinstance(method, PseudoHealthyMethod):
        lesions = CyclePatches(*on_device(hinted[:1], annotated[-1:, 0], hinted[1:], label[-2:]))
        return PseudoHealthyBatch(patches if model.paired else None, lesions)
    return MUNITBatch(patches, unpaired) if isinstance(method, MUNITMethod) else patches


def updates(method, batch):
    """Those of each stage."""
    stages = (0.1, 0.9) if hasattr(method.model, "translator_share") else (0.5,)
    return (update for progress in stages for update in method.step(batch, progress))


VARIANTS = [(name, {}) for name in bundle_names()] + [
    ("sdnet", {"adversary": True, "binarisation": "gumbel", "decoder": "spade"}),
    ("sdnet", {"tissues": False, "consistency": 2, "equivariance": True}),
    ("sdnet", {"cross_style": False, "equivariance": True}),
    ("sdnet", {"adversary": True, "binarisation": "round", "tied": False, "cross_style": False}),
    ("sdnet", {"consistency": 3, "domain_adversary": True, "mixstyle": 1, "factors": 1}),
    ("unet", {"consistency": 1, "domain_adversary": True, "local_contrast": 4}),
    ("munit", {"strategy": "translation", "decoder": "spade", "consistency": 1}),
    ("registration", {"diffeomorphic": True}),
    ("pseudo_healthy", {"paired": False, "gated": False, "adversary": "wgan_gp"}),
    ("dafnet", {"matched": "anatomy", "fusion": "learned"}),
    ("dafnet", {"fusion": "max", "aligned": False}),
    ("dafnet", {"fusion": "weighted"}),
    ("midnet", {"independence": "mine"}),
    ("midnet", {"plain": True}),
    ("infogan", {"contrastive": True, "orojar": True, "categories": 3}),
    ("infogan", {"generator": "style", "bottleneck": True, "orojar": True}),
    ("infogan", {"generator": "constricted", "simple": True}),
    ("infogan", {"generator": "fine", "categories": 2}),
    ("vae", {"time": "year"}),
    *(("vae", {"objective": name}) for name in OBJECTIVES),
    *(("sdnet", {"regulariser": name}) for name in (*OBJECTIVES[1:6], "tc")),
]


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize(("bundle", "model"), VARIANTS)
def test_contract(bundle, model, dims):
    """Each group is updated, by weighted scalars that reach all of its parameters."""
    settings, method = build(bundle, spatial_dims=dims, **model)
    batch, groups = batch_for(method), method.groups()
    for update in updates(method, batch):
        assert set(update.terms) <= set(settings.training.weights)
        assert all(term.shape == () and term.isfinite() for term in update.terms.values())
        weights = [weight for module in groups.pop(update.group) for weight in module.parameters()]
        assert all(
            g.isfinite().all() for g in torch.autograd.grad(sum(update.terms.values()), weights)
        )
    assert not groups
    image = torch.rand(3, settings.model.channels(settings.data), *[16] * dims)
    output, channels = method.network.eval()(image), len(settings.model.outputs(settings.data))
    size = () if settings.model.OUTPUT == "vector" else image.shape[2:]
    assert output.shape == (len(image), channels, *size)
    assert torch.equal(output, method.network(image))


@pytest.mark.parametrize(("bundle", "model"), VARIANTS)
def test_no_tensor_is_made_on_the_wrong_device(bundle, model, monkeypatch):
    method = build(bundle, **model)[1].to("meta")
    # These two need values, which the meta device lacks.
    monkeypatch.setattr(method, "_tend_kernels", lambda _: None, raising=False)
    monkeypatch.setattr(torch, "pdist", lambda rows: rows.sum(1))
    made = list(updates(method, batch_for(method, device="meta")))
    assert all(term.is_meta for update in made for term in update.terms.values())


def test_the_published_recipe_has_the_published_terms():
    _, method = build("sdnet", read_recipe("sdnet_published"))
    network, critic = method.step(batch_for(method), 0.0)
    assert {"segmentation", "realism", "reconstruction", "latent", "kl"} <= set(network.terms)
    assert not {"tied", "invariance"} & set(network.terms)
    assert critic.group == "critic"


@pytest.mark.parametrize("bundle", ["munit", "pseudo_healthy"])
def test_the_other_published_recipes_take_a_step(bundle):
    once = {"critic_steps": 1} if bundle == "pseudo_healthy" else {}
    settings, method = build(bundle, read_recipe(f"{bundle}_published"), **once)
    network, critics = method.step(batch_for(method), 0.0)
    assert set(network.terms | critics.terms) <= set(settings.training.weights)
    assert sum((network.terms | critics.terms).values()).isfinite()


APPEARANCE = {"style_encoder", "decoder"}


@pytest.mark.parametrize(
    ("tissues", "term", "reached"),
    [
        (True, "segmentation", {"anatomy_encoder"}),
        (True, "realism", {"anatomy_encoder"}),
        (True, "reconstruction", {"tissue_head", *APPEARANCE}),
        (True, "edges", {"tissue_head", *APPEARANCE}),
        (True, "clustering", {"tissue_head"}),
        (True, "invariance", {"tissue_head"}),
        (True, "smoothness", {"tissue_head"}),
        (True, "latent", APPEARANCE),
        (True, "kl", {"style_encoder"}),
        (False, "segmentation", {"anatomy_encoder", "segmentor"}),
        (False, "realism", {"anatomy_encoder", "segmentor"}),
        (False, "reconstruction", {"anatomy_encoder", *APPEARANCE}),
        (False, "tied", {"anatomy_encoder"}),
    ],
)
def test_each_term_trains_the_networks_that_it_should(tissues, term, reached):
    method = build("sdnet", adversary=True, tissues=tissues)[1]
    next(method.step(batch_for(method), 0.5)).terms[term].backward()
    moved = {n for n, p in method.network.named_parameters() if p.grad is not None and p.grad.any()}
    assert {name.split(".")[0] for name in moved} == reached


@pytest.mark.parametrize("tissues", [True, False])
def test_unlabelled_patches_are_reconstructed_and_judged_but_not_supervised(tissues):
    method = build("sdnet", adversary=True, norm="group", unlabelled=2, tissues=tissues)[1]
    batch = batch_for(method)
    terms = next(method.step(batch._replace(image=batch.image.requires_grad_()), 0.5)).terms
    for term, used in {"segmentation": False, "reconstruction": True, "realism": True}.items():
        (gradient,) = torch.autograd.grad(terms[term], batch.image, retain_graph=True)
        assert gradient[0].any() == used, term


@pytest.mark.parametrize("tissues", [True, False])
def test_true_labels_are_learnt_when_the_first_patches_are_pseudo_labelled(tissues):
    method = build("sdnet", norm="group", tissues=tissues, consistency=2)[1]
    batch = batch_for(method)._replace(pseudo_labelled=2)
    terms = next(method.step(batch._replace(image=batch.image.requires_grad_()), 0.9)).terms
    (gradient,) = torch.autograd.grad(terms["segmentation"], batch.image)
    assert gradient.flatten(1).any(1).all()


def test_the_segmentor_sees_nothing_but_the_binary_anatomy():
    network, image = build("sdnet", tied=False)[1].network.eval(), torch.rand(1, 1, 16, 16)
    before = network(image)
    network.anatomy_encoder.head.register_forward_hook(lambda _, __, logits: 3 * logits)
    assert torch.equal(network(image), before)


@pytest.mark.parametrize("setting", [{"read_tied": False}, {"segmentor_widths": [8]}])
def test_a_setting_that_needs_the_segmentor_gets_one_or_is_refused(setting):
    assert build("sdnet", **setting)[1].network.segmentor
    with pytest.raises(medisent.MedisentError, match=f"{min(setting)}.* model.tissues=false"):
        build("sdnet", tissues=True, **setting)


def test_levels_are_the_least_squares_fit_of_both_layers():
    encoder, random = build("sdnet", anatomy_channels=5)[1].network.style_encoder, torch.Generator()
    tissue, label = torch.randint(3, (2, 1, 200, 200), generator=random.manual_seed(0))
    layers = [one_hot(label, 3)[..., 1:], one_hot(tissue, 3)]
    anatomy = torch.cat(layers, -1).movedim(-1, 1).float()
    levels = torch.tensor([0.2, -0.1, 0.15, 0.5, 0.9])
    image = torch.einsum("bkxy,k->bxy", anatomy, levels)[:, None]
    assert_close(encoder.levels(anatomy, image).flatten(), levels, atol=2e-3, rtol=0)


def test_ranks_ignore_any_rising_curve_and_agree_with_scipy():
    image = torch.rand(1, 1, 40, 40, generator=torch.Generator().manual_seed(0))
    ranks, curved = (relative_intensities(x)[:, 0].flatten() for x in (image, 3 * image**2.5 + 1))
    assert_close(ranks, curved, atol=0.02, rtol=0)
    exact = 4 * (rankdata(image.flatten(), "min") - 1) / image.numel() - 2
    assert_close(ranks, torch.tensor(exact).float())


def test_both_bundles_have_the_same_encoder():
    shapes = [
        [weight.shape for weight in encoder.parameters()]
        for encoder in (build("unet")[1].network, build("sdnet")[1].network.anatomy_encoder)
    ]
    assert shapes[0] == shapes[1]


@pytest.fixture(scope="module")
def images():
    slices = np.stack([blob(seed)[0][None, ..., 0] for seed in range(20, 30)])
    return torch.tensor(slices / slices.max((1, 2, 3), keepdims=True)).float()


def test_the_anatomy_holds_what_the_classes_leave_out(model, images):
    """No label marks the bright bar, so only tissue channels can draw it."""
    marked = images.clone()
    marked[..., 1:4, 2:-2] = 0.7
    with torch.no_grad():
        anatomy, _, reconstruction = model.network.decompose(marked)
    assert (anatomy[:, len(model.classes) :].sum(1) == 1).all()
    bar, beside = (reconstruction[..., row, 3:-3].mean() for row in (2, -2))
    assert bar - beside > 0.7 * (0.7 - images[..., -2, 3:-3].mean())
    assert (reconstruction - marked).abs().mean() < 0.06


def test_the_style_carries_a_change_of_contrast(model, images):
    with torch.no_grad():
        plain, bright = (model.network.decompose(x) for x in (images, images**0.6))
        swapped = model.network.decoder(plain.anatomy, bright.style)
    assert (swapped - images**0.6).abs().mean() < 0.7 * (
        plain.reconstruction - images**0.6
    ).abs().mean()


def test_without_its_own_terms_the_anatomy_is_less_steady_and_less_solid(
    model, blobs, images, tmp_path
):
    off = {"model.cross_style": False, "training.weights.smoothness": 0}
    bare = medisent.load(medisent.train("sdnet", blobs, tmp_path, overrides=TRAINED | off))
    (low, high), (bare_low, bare_high) = (
        [encode(run.network, apply_gamma(images, gamma)).anatomy for gamma in (0.7, 1.5)]
        for run in (model, bare)
    )
    assert changed_share(bare_low, bare_high) > 2 * changed_share(low, high)
    assert solidity(low) > solidity(bare_low)


def test_the_critic_learns_to_tell_labels_from_untrained_predictions(blobs, tmp_path):
    frozen = {
        f"training.weights.{term}": 0 for term in find_bundle("sdnet").values["training"]["weights"]
    }
    overrides = (
        TINY
        | frozen
        | {"model.adversary": True, "training.weights.critic": 1, "training.steps": 30}
    )
    history = read_rows(
        medisent.train("sdnet", blobs, tmp_path, overrides=overrides) / "history.csv"
    )
    assert float(history[-1]["critic"]) < 0.6 * float(history[0]["critic"])
