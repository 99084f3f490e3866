import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.exposure import match_histograms

from medisent.data.augmentation.regions import LEVELS, in_style, style_of


def scan(seed, means, radius=14, dims=2, noise=0.04, blur=0.0):
    """A disc in a ring, with a texture of its own."""
    distance = np.hypot(*(np.indices((64, 64)) - 32))
    regions = (distance < radius + 9).astype(int) + (distance < radius)
    regions = regions if dims == 2 else np.stack([regions] * 3, -1)
    image = np.take(means, regions) + np.random.default_rng(seed).normal(0, noise, regions.shape)
    image = ndimage.gaussian_filter(image, blur)
    return torch.tensor(image).float()[None, None], torch.tensor(regions)[None]


@pytest.mark.parametrize("dims", [2, 3])
def test_a_style_is_each_regions_quantiles_and_its_own_changes_nothing(dims):
    image, regions = scan(0, (0.3, 0.5, 0.9), dims=dims)
    style = style_of(image, regions, 3)
    for index in range(3):
        expected = np.quantile(image[:, 0][regions == index], LEVELS)
        assert style.quantiles[0, 0, index].numpy() == pytest.approx(expected, abs=0.006)
    assert torch.allclose(in_style(image, regions, style), image, atol=1e-4)


@pytest.mark.parametrize("dims", [2, 3])
def test_regions_change_apart_and_keep_their_texture(dims):
    """The donor's ring is the brighter, which no one curve could give."""
    image, regions = scan(0, (0.3, 0.3, 0.8), dims=dims)
    drawn = in_style(image, regions, style_of(*scan(1, (0.2, 0.9, 0.5), 10, dims), 3))
    for index, mean in enumerate((0.2, 0.9, 0.5)):
        core = ndimage.minimum_filter(regions[0] == index, 7)
        assert drawn[0, 0][core].mean() == pytest.approx(mean, abs=0.02)
        assert np.corrcoef(drawn[0, 0][core], image[0, 0][core])[0, 1] > 0.9


def test_with_one_region_it_is_histogram_matching():
    image, regions = scan(0, (0.3, 0.4, 0.5), noise=0.1, blur=1)
    donor = 0.1 + 3 * image.flip(2) ** 2
    drawn = in_style(image, 0 * regions, style_of(donor, 0 * regions, 1))
    assert np.abs(drawn.numpy() - match_histograms(image.numpy(), donor.numpy())).mean() < 0.01


def test_a_blurred_donor_blurs():
    image, regions = scan(0, (0.3, 0.5, 0.9))
    donor = scan(1, (0.3, 0.5, 0.9), noise=0.16, blur=1.2)[0]  # as wide a histogram
    drawn = in_style(image, regions, style_of(donor, regions, 3))
    assert drawn[0, 0, :8].diff().std() < 0.6 * image[0, 0, :8].diff().std()


def test_padding_stays_but_single_zeros_and_what_a_donor_lacks_follow_the_rest():
    image, regions = scan(0, (0.3, 0.4, 0.5))
    image[..., :6], image[..., 2, 40] = 0, 0
    donor, donor_regions = scan(1, (0.7, 0.8, 0.9))
    drawn = in_style(image, regions, style_of(donor, donor_regions.clamp(max=1), 3))
    assert not drawn[..., :6].any()
    assert drawn[0, 0, 2, 40] > 0.2
    assert drawn[0, 0, 28:36, 28:36].mean() == pytest.approx(0.9, abs=0.05)


def test_empty_and_unlabelled_patches_give_numbers():
    image, regions = scan(0, (0.3, 0.5, 0.9))
    empty = style_of(0 * image, regions, 3)
    assert torch.allclose(in_style(image, regions, empty), image, atol=1e-4)
    assert not in_style(0 * image, regions, style_of(image, regions, 3)).any()
    assert in_style(image, 0 * regions - 1, style_of(image, regions, 3)).isfinite().all()
