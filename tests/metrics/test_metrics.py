import math

import numpy as np
import pytest
import torch
from hypothesis import given
from monai import metrics as monai_metrics
from scipy import ndimage

from medisent import MedisentError, metrics
from tests.helpers import seeds


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(seed=seeds)
def test_scores_agree_with_monai_on_random_shapes(seed):
    random = np.random.default_rng(seed)
    masks = ndimage.gaussian_filter(random.normal(size=(2, 14, 12, 6)), (0, 2, 2, 1))
    masks, spacing = (
        masks > np.median(masks, (1, 2, 3), keepdims=True),
        random.uniform(0.5, 8, 3).tolist(),
    )
    pair = [torch.tensor(mask)[None, None] for mask in masks]
    options = {"include_background": True, "spacing": spacing}
    expected = [
        monai_metrics.compute_dice(*pair),
        monai_metrics.compute_hausdorff_distance(*pair, **options),
        monai_metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
        monai_metrics.compute_average_surface_distance(*pair, symmetric=True, **options),
        monai_metrics.compute_surface_dice(*pair, [2.0], **options),
    ]
    assert metrics.segmentation_scores(*masks, spacing) == pytest.approx(
        list(map(float, expected)), rel=1e-4
    )


def test_distances_are_in_mm():
    a, b = np.zeros((2, 8, 8, 8), bool)
    a[1, 1, 1] = b[4, 5, 2] = True
    assert metrics.segmentation_scores(a, b, (1.5, 1.5, 10)) == (0, 12.5, 12.5, 12.5, 0)
    assert metrics.segmentation_scores(a, b, (1.5, 1.5, 10), tolerance_mm=12.5).surface_dice == 1


def test_empty_masks():
    empty, full = np.zeros((3, 3, 3), bool), np.ones((3, 3, 3), bool)
    for pair in ((empty, full), (full, empty)):
        assert metrics.segmentation_scores(*pair, (1, 1, 1)) == (0, math.inf, math.inf, math.inf, 0)
    assert np.isnan(metrics.segmentation_scores(empty, empty, (1, 1, 1))).all()


@pytest.mark.parametrize(
    "arguments", [([1, 2], [1, 1], [1]), ([1], [1, 1], [1]), ([1], [1], [1, 1]), ([1], [1], [0])]
)
def test_masks_and_spacings_that_make_no_sense_are_refused(arguments):
    with pytest.raises(MedisentError):
        metrics.segmentation_scores(*arguments)


def test_distance_correlation_oracles():
    x = torch.arange(1.0, 6, requires_grad=True)
    assert metrics.distance_correlation(x, x**2) == pytest.approx(0.986916, abs=1e-6)
    assert metrics.distance_correlation(x, x**2, unbiased=True) == pytest.approx(0.993127, abs=1e-6)
    assert metrics.distance_correlation(x, 7 - 2 * x) == pytest.approx(1)
    assert metrics.distance_correlation(x, np.ones((5, 2, 2))) == 0
    with pytest.raises(MedisentError, match="same number"):
        metrics.distance_correlation(x, x[1:])


def test_shuffling_and_the_unbiased_form_expose_the_bias_of_long_codes():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(64, 64, 64)), random.normal(size=(64, 8))
    assert metrics.distance_correlation(a, b) == pytest.approx(0.76, abs=0.03)
    assert metrics.shuffled_distance_correlation(a, b) == pytest.approx(0.76, abs=0.03)
    assert abs(metrics.distance_correlation(a, b, unbiased=True)) < 0.07
    assert metrics.shuffled_distance_correlation(b, b) < 0.7


def test_hsic_and_alignment_of_two_clusters_in_closed_form():
    # The kernel is 1 within a cluster and exp(-1/2) across, so centred it is +-(1 - exp(-1/2)) / 2.
    a, crossed, entry = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), (1 - math.exp(-0.5)) / 2
    assert metrics.hsic(a, 5 * a) == pytest.approx(16 * entry**2 / 9)
    assert metrics.hsic(a, crossed) == pytest.approx(0, abs=1e-12)
    assert metrics.kernel_target_alignment(a, 5 * a) == pytest.approx(1)
    assert metrics.kernel_target_alignment(a, crossed) == pytest.approx(0, abs=1e-12)
    assert metrics.kernel_target_alignment(a, crossed, centred=False) > 0.9


def test_hsic_finds_a_dependence_that_correlation_misses():
    a, noise = np.random.default_rng(0).normal(size=(2, 100))
    assert metrics.hsic_p_value(a, a**2) == 1 / 200
    assert metrics.hsic_p_value(a, noise) > 0.05


def test_information_over_bias_matches_the_share_of_variance_that_a_code_explains():
    random = np.random.default_rng(0)
    known, unknown, noise = random.normal(size=(3, 1200, 1))
    images = (np.sqrt(3) * known + unknown)[..., None, None] + np.zeros((4, 4))
    assert metrics.information_over_bias(known, images).ratio == pytest.approx(4, rel=0.2)
    assert metrics.information_over_bias(noise, images).ratio == pytest.approx(1, abs=0.04)
    assert metrics.information_over_bias(noise * 0, images).ratio == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("size", [(8, 8), (4, 4, 4)])
def test_information_over_bias_of_spatial_codes(size):
    maps = np.random.default_rng(0).random((2, 80, 1, *size)) > 0.5
    assert metrics.information_over_bias(maps[0], maps[0], steps=80).ratio > 3
    assert metrics.information_over_bias(maps[1], maps[0], steps=80).ratio < 1.02


def test_content_agreement_is_numpys_correlation_and_its_mean_over_other_pairings():
    random = np.random.default_rng(0)
    layout = random.normal(size=(1, 1, 30))
    a = layout + random.normal(size=(4, 1, 30))
    b = a + random.normal(size=a.shape)
    by_shift = [np.corrcoef(a.ravel(), np.roll(b, n, 0).ravel())[0, 1] for n in range(4)]
    assert metrics.content_agreement(a, b) == pytest.approx((by_shift[0], np.mean(by_shift[1:])))
    assert metrics.content_agreement(np.ones((4, 2, 9), bool), np.ones((4, 2, 9), bool)) == (0, 0)
    assert metrics.content_agreement(*np.full((2, 5, 3, 8, 8), 0.1)) == (0, 0)
