"""Each method for few labels or unseen domains, by a test that fails without its idea."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import medisent
from medisent.apps.segmentation.cycles import Cycles
from medisent.apps.segmentation.pseudo_labels import MISTAKEN, PseudoLabels
from medisent.apps.segmentation.sdnet.options import Equivariance
from medisent.bundle.launch import build_trainer
from medisent.catalogue.settings import nest
from medisent.data.augmentation import Augmentation, RandWarp
from medisent.data.settings import DataSettings
from medisent.engine.devices import seed_step
from medisent.losses.disentanglement import excess_rank, hsic
from medisent.losses.segmentation import soft_dice_distance
from medisent.networks.adaptation import AdaptingInferer, reestimate_norms
from medisent.networks.blocks import binarise, mix_styles, standardise_locally
from medisent.networks.decoders import adain
from medisent.networks.inference import WindowInferer
from medisent.networks.vmfnet import fit_kernels
from medisent.runs.session import Session
from tests.apps.test_methods import batch_for, build
from tests.helpers import TINY, TRAINED, blob, oblique, provenance, read_rows, save, write_rows

CPU = torch.device("cpu")


def trainer_of(bundle, manifest, folder, overrides):
    given = {"device": "cpu", "resume": False, "trust": False}
    session = Session(bundle, manifest, folder, None, nest(overrides), **given)
    session.prepare()
    trainer = build_trainer(session)
    trainer.begin()
    return trainer


def draw(trainer, step=0):
    return trainer.dataset.draw(seed_step(99, step, CPU), CPU)


def gradient(term, module):
    slopes = torch.autograd.grad(term, [*module.parameters()], retain_graph=True, allow_unused=True)
    return torch.cat([slope.flatten() for slope in slopes if slope is not None])


@pytest.mark.parametrize("bundle", ["dgnet", "vmfnet"])
def test_the_bundle_learns_the_blobs(bundle, blobs, tmp_path):
    run = medisent.train(bundle, blobs, tmp_path, overrides=TRAINED | {"training.steps": 120})
    assert medisent.evaluate(blobs, run).scores["dice"].mean() > 0.8


def test_pseudo_labels_are_guessed_and_trained_on(blobs, tmp_path):
    options = {"data.labelled": ["s0"], "model.pseudo_labels": 0.5, "training.steps": 120}
    trainer = trainer_of("unet", blobs, tmp_path, TRAINED | options)
    assert draw(trainer).pseudo_labelled == 0
    trainer.run()
    pseudo_labels = trainer.dataset.pseudo_labels.pool
    assert sorted(pseudo_label.case for pseudo_label in pseudo_labels) == [0, 1, 2]
    for pseudo_label in pseudo_labels:  # each scan has a disc of radius 5 in a ring of radius 9
        label = pseudo_label.label(trainer.dataset.unlabelled[pseudo_label.case].shape[1:])
        assert (label == 2).sum() / 4 == pytest.approx(np.pi * 5**2, rel=0.25)
    batch = draw(trainer)
    assert batch.pseudo_labelled == 2
    assert batch.annotated.all()
    assert batch.image[:2, 0][batch.label[:2] == 2].mean() > batch.image[:2].mean()


def test_a_guess_is_cleaned_and_leaves_doubt_and_the_next_slice_open():
    method = build("unet", largest_component=True, pseudo_confidence=0.7)[1]
    image = np.zeros((1, 16, 16, 5), np.float32)
    image[0, 2:8, 2:8, 1:3], image[0, 12:14, 12:14, 1], image[0, 8, 2:8, 1] = 1, 1, 0.52
    method.network.forward = lambda x: torch.cat([0.5 - x, x - 0.5, x - 9], 1) * 10
    pseudo_label = method.pseudo_label(image)
    assert pseudo_label[4, 4].tolist() == [-1, 1, 1, -1, 0]
    assert (pseudo_label[8, 4, 1], pseudo_label[12, 12, 1]) == (-1, MISTAKEN)


def test_what_the_clean_up_removed_is_background_that_patches_are_placed_on():
    label = np.zeros((40, 40, 2), np.int16)
    label[:10, :10], label[30:, 30:] = 1, MISTAKEN
    case = SimpleNamespace(frames=1, shape=(1, 40, 40, 2), image=lambda frame: None)
    pseudo_labels = PseudoLabels([case])
    pseudo_labels.renew(lambda image: label, 1)
    (stored,) = pseudo_labels.pool
    assert np.array_equal(stored.label(label.shape), label.clip(min=0))
    assert np.mean([label[tuple(point)] == MISTAKEN for point in stored.points]) == 0.5


def test_labelled_patches_take_the_styles_of_another_modality(blobs, tmp_path):
    """There, the ring is the brightest."""
    rows = [row | {"modality": "cine"} for row in read_rows(blobs)[:2]]
    label = blob(2)[1]
    image = np.take([0.1, 1.0, 0.5], label) + np.random.default_rng(0).normal(0, 0.01, label.shape)
    path = save(tmp_path / "lge.nii", image, oblique((1.5, 1.5, 6.0), 2))
    other = rows[0] | {"subject": "x", "image": path, "label": "", "modality": "lge"}
    plain = {"data.gamma": 1, "data.gain": 1, "data.gin": 0, "data.validation": 0}
    plain |= {"model.real_styles": None}

    def share_with_bright_ring(name, rows):
        manifest = write_rows(tmp_path / f"{name}.csv", rows)
        sampler = trainer_of("sdnet", manifest, tmp_path / name, TINY | plain).dataset
        sampler.renew_pseudo_labels(
            lambda image: (image[0] > 0.75) + 2 * (abs(image[0] - 0.5) < 0.25)
        )
        sampler.batch_size = 100
        batch = sampler.draw(np.random.default_rng(0), torch.device("cpu"))
        patches = zip(batch.image[40:, 0], batch.label[40:], strict=True)
        return np.mean([bool(x[y == 1].mean() > x[y == 2].mean()) for x, y in patches])

    assert share_with_bright_ring("two", [*rows, other]) == pytest.approx(0.4, abs=0.2)
    assert share_with_bright_ring("one", [*rows, other | {"modality": "cine"}]) == 0


def test_a_run_with_every_option_resumes_to_the_same_weights(blobs, tmp_path, monkeypatch):
    chances = ["gin", "curve", "fourier", "dct", "bigaug", "elastic", "swell", "resolution"]
    options = TINY | {f"data.{name}": 0.5 for name in chances} | {"data.labelled": 2}
    options |= {"model.pseudo_labels": 0.5, "model.factors": 1, "model.mixstyle": 0.5}
    options |= {"model.domain_adversary": True, "model.equivariance": True, "training.steps": 8}
    whole = medisent.train("sdnet", blobs, tmp_path / "a", overrides=options)
    with monkeypatch.context() as patch:
        patch.setattr(Session, "_publish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            medisent.train("sdnet", blobs, tmp_path / "b", overrides=options)
    resumed = medisent.train("sdnet", blobs, tmp_path / "b", overrides=options, resume=True)
    assert provenance(resumed)["weights_sha256"] == provenance(whole)["weights_sha256"]


@pytest.mark.parametrize("bundle", ["unet", "sdnet", "dgnet", "vmfnet"])
def test_consistency_compares_each_patch_with_its_own_copy(bundle):
    method = build(bundle, consistency=1, norm="group")[1]
    batch = batch_for(method)
    same = batch._replace(restyled=batch.image[: len(batch.restyled)])
    assert next(method.step(same, 0.5)).terms["consistency"] < 1e-9
    term = next(method.step(batch, 0.5)).terms["consistency"]
    assert term > 1e-7
    assert gradient(term, method.network).any()


def test_the_domain_adversary_learns_while_the_encoder_unlearns():
    method = build("unet", domain_adversary=True, domains=2)[1]
    batch = batch_for(method)._replace(domain=torch.tensor([0, 1, 0, 1]))
    term = next(method.step(batch, 0.1)).terms["domain_adversary"]
    logits = method.domain_critic(method.network.with_bottleneck(batch.image)[1])
    plain = torch.nn.functional.cross_entropy(logits, batch.domain)
    ramp = 2 / (1 + np.exp(-10 * 0.1)) - 1
    for part, factor in ((method.domain_critic, 1), (method.network, -ramp)):
        torch.testing.assert_close(gradient(term, part), factor * gradient(plain, part))


def test_mixstyle_keeps_the_pattern_and_blends_the_statistics_in_training_only():
    torch.manual_seed(0)
    features = torch.randn(16, 2, 8, 8) + 5 * torch.arange(16.0).view(-1, 1, 1, 1)
    mixed, pattern = mix_styles(features), torch.nn.functional.instance_norm
    torch.testing.assert_close(pattern(mixed), pattern(features), atol=1e-3, rtol=0)
    assert (mixed - features).abs().mean() > 3
    network, image = build("unet", mixstyle=1, norm="group")[1].network, features[:, :1]
    assert not network(image).equal(network(image))
    assert network.eval()(image).equal(network(image))


def test_local_contrast_ignores_gain_and_offset():
    image = torch.rand(2, 1, 24, 20, generator=torch.manual_seed(0))
    plain, changed = (standardise_locally(x, 6) for x in (image, 3 * image + 2))
    torch.testing.assert_close(plain, changed, atol=0.01, rtol=0)
    assert plain.std() == pytest.approx(1, abs=0.05)


def test_equivariance_is_zero_for_a_pointwise_encoder_and_not_for_a_shifted_one():
    torch.manual_seed(0)
    image = torch.tensor(blob(0, (32, 32, 4))[0]).movedim(2, 0)[:, None] / 400.0
    turns = Augmentation(
        [RandWarp(rotation_degrees=180, zoom=1.4)], DataSettings(spacing_mm=[1, 1])
    )
    option = Equivariance()
    moved = option.images(SimpleNamespace(image=image, restyled=image), turns)
    assert option.mismatch(1 - image, 1 - moved) < 1e-6
    assert option.mismatch(image.roll(4, 2), moved.roll(4, 2)) > 0.01


def test_factor_augmentation_gives_a_patch_another_scans_style(model):
    method = build("sdnet", factors=1)[1]
    image = torch.tensor(blob(30)[0][None, None, ..., 0]).float()
    image /= image.max()
    method.bank.styles = model.network.decompose(image**0.5).style.expand(64, -1)
    rendered = method.bank.rerender(model.network, image)
    model.network.eval()
    assert (rendered - image**0.5).abs().mean() < 0.8 * (image - image**0.5).abs().mean()

    def loss(styles):
        method.bank.styles = styles
        return next(method.step(batch_for(method), 0.5)).terms["segmentation"]

    assert loss(torch.zeros(64, 16)) != loss(torch.full((64, 16), 3.0))


@pytest.fixture(scope="module")
def cines(blobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cines")
    cine = np.stack([blob(40, radius=radius)[0] for radius in (8, 6, 4, 2, 5, 7)], -1)
    row = {"subject": "c", "image": save(folder / "c.nii", cine, oblique((1.5, 1.5, 6)))}
    return write_rows(folder / "m.csv", [*read_rows(blobs), row])


def test_the_temporal_network_beats_copying_the_earlier_anatomy(cines, blobs, tmp_path):
    with pytest.raises(medisent.MedisentError, match="needs cines"):
        medisent.train("sdnet", blobs, tmp_path, overrides=TINY | {"model.temporal": 1})
    options = {"model.temporal": 4, "training.steps": 150, "training.ramped": []}
    trainer = trainer_of("sdnet", cines, tmp_path, TRAINED | options)
    cycles, random = Cycles(), np.random.default_rng(0)
    pairs = {tuple(cycles.pair(trainer.dataset.cines[0], random)[0]) for _ in range(200)}
    assert {(0, 3), (1, 2), (5, 4), (4, 3)} < pairs
    assert all(np.diff(np.take((8, 6, 4, 2, 5, 7), pair)) < 0 for pair in pairs)
    trainer.run()
    method, errors = trainer.learner.method.eval(), []
    with torch.no_grad():
        for motion in (draw(trainer, step).motion for step in range(8)):
            logits = method.network.anatomy_encoder(torch.cat(motion[:2]))
            earlier, later = method.network.binarise(logits).binary.chunk(2)
            guesses = method.temporal(earlier, motion.times), earlier
            errors.append([soft_dice_distance(guess, later) for guess in guesses])
    predicted, copied = np.mean(errors, 0)
    assert predicted < 0.9 * copied


def test_an_episode_holds_one_domain_apart(blobs, tmp_path):
    trainer = trainer_of("dgnet", blobs, tmp_path, TINY)
    drawn = {tuple(draw(trainer, step).domain.tolist()) for step in range(12)}
    assert drawn == {(0, 0, 1, 1), (1, 1, 0, 0)}


def test_dgnets_domain_code_learns_a_difference_in_contrast(blobs, tmp_path):
    rows = read_rows(blobs)
    for n, row in enumerate(rows[1::2]):
        image = medisent.read_volume(row["image"])
        row["image"] = save(tmp_path / f"{n}.nii", 500 - image.array, image.affine)
    manifest, options = write_rows(tmp_path / "m.csv", rows), TRAINED | {"training.steps": 80}
    run = medisent.train("dgnet", manifest, tmp_path / "run", overrides=options)
    last = [float(row["domain"]) for row in read_rows(run / "history.csv")[-20:]]
    assert np.mean(last) < np.log(2)  # half of chance, since an episode adds two such terms


def meta_gradient(**model):
    method = build("dgnet", norm="group", **model)[1].double()
    batch = batch_for(method)
    batch = batch._replace(
        image=batch.image.double(), restyled=batch.restyled.double(), meta_test=2
    )

    def loss():
        torch.manual_seed(0)
        terms = next(method.step(batch, 0.5)).terms
        return sum(method.weights[name] * term for name, term in terms.items())

    return method, batch, loss, gradient(loss(), method.network)


def test_dgnets_gradient_is_plain_with_no_inner_step_and_exact_at_second_order():
    method, batch, _, still = meta_gradient(inner_rate=0)
    torch.manual_seed(0)
    terms = next(method.step(batch._replace(image=batch.image[:2], meta_test=0), 0.5)).terms
    rest = method._task_terms(method.network.codes(batch.image[2:]), batch, slice(2, 4))
    both = sum(method.weights[name] * term for name, term in [*terms.items(), *rest.items()])
    torch.testing.assert_close(still, gradient(both, method.network))

    first = meta_gradient(inner_rate=0.3)[3]
    method, _, loss, second = meta_gradient(inner_rate=0.3, second_order=True)
    assert (first - still).norm() > 0.01 * still.norm()
    bias = method.network.task[2].bias  # no ReLU follows, so finite differences are smooth
    (exact,) = torch.autograd.grad(loss(), bias)
    values = []
    for step in (0.01, -0.02):
        bias.data[0] += step
        values.append(loss().item())
    assert exact[0].item() == pytest.approx((values[0] - values[1]) / 0.02, rel=0.02)
    assert (first - second).norm() > 0.01 * second.norm()


def test_the_hsic_loss_is_the_metric_and_the_rank_loss_sees_a_channel_too_many():
    a, noise = torch.randn(2, 60, 4, generator=torch.manual_seed(0))
    assert hsic(a, a**2).item() == pytest.approx(medisent.metrics.hsic(a, a**2), rel=0.02)
    assert hsic(a, a**2) > 2 * hsic(a, noise)

    def content(used):
        return 30.0 * torch.nn.functional.one_hot(torch.randint(used, (2, 40, 40)), 6).movedim(3, 1)

    assert excess_rank(content(3), 3) < 1e-3
    assert excess_rank(content(4), 3).item() == pytest.approx(500**0.5, rel=0.1)


def test_adain_sets_each_channels_mean_and_deviation():
    styled = adain(torch.rand(1, 2, 9, 9) * 7, torch.tensor([[1.0, -4, 0.5, 2]]))[0].flatten(1)
    assert styled.mean(1).tolist() == pytest.approx([0.5, 2], abs=1e-4)
    assert styled.std(1, correction=0).tolist() == pytest.approx([2, 3], abs=1e-3)


def test_kernels_are_fitted_to_the_clusters_of_the_features():
    torch.manual_seed(0)
    centres = torch.eye(8)[:4]
    features = torch.nn.functional.normalize(centres.repeat(200, 1) + 0.05 * torch.randn(800, 8))
    assert (centres @ fit_kernels(features, 4, 30).T).amax(1).min() > 0.999


def test_vmfnet_sees_only_likelihoods_and_revives_a_dead_kernel():
    method = build("vmfnet")[1]
    network, batch = method.network, batch_for(method)
    assert set(next(method.step(batch, 0.0)).terms) == {"reconstruction"}
    cluster = next(method.step(batch, 0.5)).terms["cluster"]
    assert gradient(cluster, network).numel() == network.kernels.numel()
    method.usage[3], before = 0, network.kernels.detach().clone()
    next(method.step(batch, 0.5))
    assert (network.kernels != before).any(1).nonzero().tolist() == [[3]]
    network.kernels.data[:] = 1  # equal kernels tell no two voxels apart
    torch.testing.assert_close(network.eval()(batch.image[:1]), network(batch.image[1:2]))


def test_adapting_rebuilds_a_scan_better_and_leaves_no_trace(run, model):
    scans = [medisent.Volume(blob(n)[0] ** 0.4, oblique((1.5, 1.5, 6))) for n in (50, 51)]
    image = model.prepare(scans[:1])["image"]
    slices, windows = image.movedim(-1, 0), WindowInferer([72, 72])
    before = model.network.reconstruct(slices)
    still, tuned = (
        AdaptingInferer(windows, steps=steps, rate=1e-3).adapt(model.network, image)
        for steps in (0, 40)
    )
    assert still.reconstruct(slices).equal(before)
    assert model.network.reconstruct(slices).equal(before)
    # The gain is small, since the decoder stays fixed and cannot draw the phantom's noise.
    assert (tuned.reconstruct(slices) - slices).abs().mean() < 0.95 * (before - slices).abs().mean()
    adapting = medisent.load(run, overrides={"model.adapt_steps": 10, "model.adapt_rate": 0.001})
    first, _, again = (adapting.segment(scans[n]).array for n in (0, 1, 0))
    np.testing.assert_array_equal(first, again)
    assert adapting.fingerprint != model.fingerprint


def test_reestimated_norms_hold_the_new_statistics():
    network = torch.nn.Sequential(torch.nn.BatchNorm2d(1)).eval()
    batches = 5 + 3 * torch.randn(4, 8, 1, 16, 16, generator=torch.manual_seed(0))
    adapted = reestimate_norms(network, batches)(batches.flatten(0, 1))
    assert (adapted.mean().item(), adapted.std().item()) == pytest.approx((0, 1), abs=0.01)
    assert network[0].running_mean.item() == 0


def test_adapt_writes_a_run_that_differs_only_in_its_statistics(run, blobs, tmp_path, cli):
    scans = [save(tmp_path / f"site/{n}.nii", blob(n)[0] ** 0.4) for n in range(3)]
    assert cli("adapt", run, tmp_path / "site", "-o", tmp_path / "new")[0] == 0
    old, new = (medisent.load(folder).network.state_dict() for folder in (run, tmp_path / "new"))
    changed = {name.split(".")[-1] for name in old if not old[name].equal(new[name])}
    assert changed == {"running_mean", "running_var", "num_batches_tracked"}
    assert provenance(tmp_path / "new")["adapted"]["scans"] == len(scans)
    assert cli("adapt", run, tmp_path / "site", "-o", tmp_path / "new")[0] == 2
    assert cli("adapt", run, tmp_path / "site", "-o", run, "--overwrite")[0] == 2


def test_a_divided_background_beats_a_less_likely_class():
    logits = torch.tensor([[0.4, 0.0, 0.25, 0.35], [0.3, 0.55, 0.1, 0.05]]).log()[..., None]
    plain, tied = (binarise(logits, "argmax", sample=False, tied=n)[0].argmax(1) for n in (0, 2))
    assert (plain.flatten().tolist(), tied.flatten().tolist()) == ([0, 1], [3, 1])


@pytest.mark.parametrize("protected", [True, False])
def test_losses_on_appearance_leave_protected_channels_alone(protected):
    method = build("sdnet", protected=protected, tissues=False)[1]
    terms = next(method.step(batch_for(method), 0.5)).terms
    loss = terms["reconstruction"] + terms["invariance"] + terms["smoothness"]
    (slopes,) = torch.autograd.grad(loss, method.network.anatomy_encoder.head.bias)
    assert slopes[2:].all()
    assert slopes[:2].any() != protected
