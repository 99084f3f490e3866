import pytest
import torch
from torch.testing import assert_close

from medisent.networks.blocks import binarise
from medisent.networks.decoders import FilmDecoder, SpadeDecoder, film
from medisent.networks.inference import WindowInferer
from medisent.networks.unet import UNet


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("norm", ["batch", "instance", "group"])
@pytest.mark.parametrize("size", [(17, 30), (9, 14, 3)])
def test_the_unet_takes_any_size(size, norm):
    strides = [[2, 2, 1][: len(size)]] * 3
    network = UNet(len(size), 2, 5, widths=[4, 6, 8], strides=strides, norm=norm)
    assert network(torch.rand(2, 2, *size)).shape == (2, 5, *size)


@pytest.mark.parametrize("how", ["argmax", "round", "gumbel"])
def test_anatomy_is_exactly_binary_yet_passes_a_gradient(how):
    logits = torch.randn(2, 4, 8, 8, requires_grad=True)
    hard, soft = binarise(logits, how, sample=True)
    assert hard.unique().tolist() == [0, 1]
    assert hard.sum(1).unique().tolist() == ([0, 1] if how == "round" else [1])
    (gradient,) = torch.autograd.grad(hard[:, 0].sum(), logits, retain_graph=True)
    assert gradient.all()
    if how != "gumbel":
        assert_close(gradient, torch.autograd.grad(soft[:, 0].sum(), logits)[0])


def test_gumbel_samples_follow_the_softmax_and_stop_at_inference():
    logits = torch.tensor([0.0, 1.0, 2.0]).view(1, 3, 1, 1).expand(1, 3, 150, 150)
    hard, soft = binarise(logits, "gumbel", sample=True)
    assert_close(hard.mean((2, 3)), soft.mean((2, 3)), atol=0.01, rtol=0)
    assert binarise(logits, "gumbel", sample=False)[0][:, 2].all()


def test_film_scales_and_shifts_each_channel():
    features = torch.rand(1, 2, 3, 3)
    assert_close(film(features, torch.zeros(1, 4)), features)
    assert_close(film(features, torch.tensor([[0.0, 2, 0, 5]]))[:, 1], 3 * features[:, 1] + 5)


@pytest.mark.parametrize("kind", [FilmDecoder, SpadeDecoder])
def test_decoders_use_both_codes(kind):
    decoder = kind(2, 3, 4, 1, width=8, blocks=2)
    codes = torch.rand(1, 3, 9, 11, requires_grad=True), torch.rand(1, 4, requires_grad=True)
    image = decoder(*codes)
    assert image.shape == (1, 1, 9, 11)
    assert all(gradient.abs().sum() > 1e-3 for gradient in torch.autograd.grad(image.sum(), codes))


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("window", [(8, 8), (64, 64), (8, 8, 2)])
def test_windows_and_flips_put_each_voxel_back_in_its_place(window, flips):
    def network(image):
        assert image.ndim == 2 + len(window)
        assert all(size <= limit for size, limit in zip(image.shape[2:], window, strict=True))
        return torch.cat([image, -image], 1)

    scan = torch.randn(1, 1, 19, 13, 5)
    assert_close(WindowInferer(window, flips=flips)(scan, network)[:, :1], (2 * scan).sigmoid())


def test_flips_make_a_lopsided_network_symmetric():
    network, scan = torch.nn.Conv2d(1, 2, 3, padding=1), torch.randn(1, 1, 8, 8, 2)
    for flips in (False, True):
        inferer = WindowInferer((8, 8), flips=flips)
        mirrored = inferer(scan.flip(2), network).flip(2)
        assert torch.allclose(mirrored, inferer(scan, network), atol=1e-6) == flips


def test_blending_trusts_the_middle_of_a_window_over_its_edge():
    def wrong_at_the_edges(image):
        logits = torch.zeros(len(image), 2, 16, 16)
        logits[:, 0], logits[:, 1, 2:-2, 2:-2] = 10, 20
        return logits

    found = WindowInferer((16, 16), overlap=0.5)(torch.zeros(1, 1, 48, 48, 1), wrong_at_the_edges)
    assert found[0, 1, 4:-4, 4:-4].min() > 0.95
