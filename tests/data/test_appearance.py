"""The augmentations for other scanners and other shapes, each against its definition."""

import numpy as np
import pytest
import torch
from scipy import fft, ndimage

from medisent.data import augmentation
from medisent.data.augmentation import RandStain, RandWarp, appearance, warps
from medisent.data.settings import DataSettings


@pytest.fixture(params=[(3, 2, 20, 16), (3, 1, 16, 20, 4)], ids=["2D", "3D"])
def images(request):
    torch.manual_seed(0)
    return torch.rand(request.param), torch.rand(request.param) ** 3


def each(image, value):
    return appearance.uniform(image, value, value)


def test_gin_keeps_the_norm_and_is_new_for_each_image(images):
    image = images[0][:1].expand_as(images[0])
    torch.testing.assert_close(appearance.gin(image, each(image, 0)), image, atol=1e-4, rtol=0)
    changed, mean = appearance.gin(image, each(image, 1)), image.flatten(2).mean(2, keepdim=True)
    norms = [(x.flatten(2) - mean).norm(dim=2) for x in (image, changed)]
    torch.testing.assert_close(*norms, atol=1e-3, rtol=0)
    assert (changed[0] - changed[1]).abs().mean() > 0.05


def test_a_curve_is_numpys_interpolation(images):
    image, knots = images[0], torch.tensor([0, 0.8, 0.7, 1])
    found = appearance.apply_curve(image, knots.expand(*image.shape[:2], 4))[1, 0]
    low, high = image[1, 0].aminmax()
    expected = np.interp(image[1, 0], np.linspace(low, high, 4), low + knots * (high - low))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_fourier_swap_takes_low_amplitudes_and_keeps_the_phase(images):
    image, other = images
    for reference, share in ((other, 0), (image, 1)):
        same = appearance.swap_amplitudes(image, reference, each(image, share), 0.1)
        torch.testing.assert_close(same, image)
    mixed = appearance.swap_amplitudes(image, other, each(image, 1), 0.1)
    original, theirs, found = (fft.fftn(x[0, 0].numpy()) for x in (image, other, mixed))
    low, high = (1, 1, 0)[: original.ndim], (5, 1, 0)[: original.ndim]
    assert abs(found[low]) == pytest.approx(abs(theirs[low]), rel=1e-3)
    assert np.angle(found[low]) == pytest.approx(np.angle(original[low]), abs=1e-3)
    assert found[high] == pytest.approx(original[high], rel=1e-3)


def test_dct_bands_get_the_references_histogram_and_the_rest_stay():
    image, other = torch.rand(2, 1, 1, 32, 24, generator=torch.manual_seed(0))

    def bands(x):
        return fft.dctn(x[0, 0].numpy().reshape(4, 8, 3, 8), axes=(1, 3), norm="ortho")

    original, theirs, found = map(
        bands, (image, other, appearance.match_bands(image, other, [0, 3]))
    )
    for u, v in np.ndindex(8, 8):
        a, b, c = (x[:, u, :, v].ravel() for x in (original, theirs, found))
        wanted = np.sort(b)[a.argsort().argsort()] if (u, v) in ((0, 0), (2, 0)) else a
        np.testing.assert_allclose(c, wanted, atol=1e-5)


def test_no_dct_band_is_no_change_at_any_size(images):
    torch.testing.assert_close(appearance.match_bands(*images, []), images[0])


def test_the_blur_is_scipys(images):
    expected = ndimage.gaussian_filter(images[0], 1.2, mode="nearest", radius=4, axes=(2, 3))
    np.testing.assert_allclose(
        appearance.blur(images[0], each(images[0], 1.2)), expected, atol=1e-5
    )


@pytest.mark.parametrize("option", ["RandGIN", "RandCurve", "RandFourier", "RandDCT", "RandBigAug"])
def test_an_option_changes_its_share_of_the_patches(option):
    image = torch.rand(200, 1, 16, 16, generator=torch.manual_seed(0))
    changed = getattr(augmentation, option)(prob=0.2)(image)
    share = ((changed - image).abs().amax((1, 2, 3)) > 1e-4).float().mean()
    assert share == pytest.approx(1 - 0.8**6 if option == "RandBigAug" else 0.2, abs=0.09)


def test_resolution_takes_the_scans_own_spacings_or_a_range():
    def sizes(**data):
        given = DataSettings(spacing_mm=[2, 2]), np.random.default_rng(0), [1, 3]
        return 2 * RandWarp(resolution=1, **data).matrices(99, *given)[:, 0, 0]

    assert set(sizes()) == {1, 3}
    drawn = sizes(resolution_mm=(0.8, 1.4))
    assert (drawn.min(), drawn.max()) == pytest.approx((0.8, 1.4), abs=0.03)


def rings(count):
    distance = torch.tensor(np.hypot(*(np.indices((64, 80)) - [[[31.5]], [[39.5]]])))
    return ((distance < 14).long() + (distance < 9)).expand(count, -1, -1)


@pytest.mark.parametrize("kind", ["elastic", "swell"])
def test_bends_move_image_and_label_together_and_do_not_fold(kind):
    torch.manual_seed(0)
    label = rings(40)
    bends = warps.random_bends(40, [64, 80], 1)
    bends = warps.random_swellings(label, 1) if kind == "swell" else bends
    (xx, yx), (xy, yy) = (slope.unbind(1) for slope in torch.gradient(bends, dim=(2, 3)))
    assert ((1 + xx) * (1 + yy) - xy * yx > 0).float().mean() > 0.999
    same = torch.eye(2).expand(40, 2, 2)
    image, moved = warps.warp(label[:, None].float(), label, same, [64, 80], bends)
    assert (image[:, 0].round() != moved).float().mean() < 0.005
    assert (moved != label).float().mean() > 0.01


def test_swelling_changes_a_cavity_against_its_wall():
    torch.manual_seed(0)
    label, same = rings(60), torch.eye(2).expand(60, 2, 2)
    bends = warps.random_swellings(label, 1)
    moved = warps.warp(label[:, None].float(), label, same, [64, 80], bends)[1]
    ratios = (moved == 2).sum((1, 2)) / (moved == 1).sum((1, 2))  # 0.7, under any affine warp
    assert ratios.min() < 0.4
    assert ratios.max() > 1.1


def test_stains_move_blobs_of_a_class_towards_another_and_leave_the_background():
    torch.manual_seed(0)
    label = torch.zeros(64, 48, 48, dtype=torch.long)
    label[:, 8:24], label[:, 24:40] = 1, 2
    image = torch.tensor([0.5, 0.2, 0.8])[label][:, None]
    change = (RandStain(prob=1)(image, label, 3) - image)[:, 0]
    assert change[:, :3].abs().max() < 1e-4
    assert change[:, 12:20].min() > -1e-4
    assert 0.5 < change[:, 12:20].max() < 0.8
    assert change[:, 28:36].max() < 1e-4
    assert torch.equal(RandStain(prob=0)(image, label, 3), image)
