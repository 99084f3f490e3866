"""Undoing a known push, and fitting a fill in, with no network."""

import numpy as np
import pytest
from scipy import ndimage

from medisent.apps.pseudo_healthy.blending import blended
from medisent.apps.pseudo_healthy.mass_effect import mass_effect
from medisent.apps.pseudo_healthy.symmetry import Reflection, find_reflection


def pushed_head(seed, size=96, radius=12, push=0.4):
    """Return a head whose lesion has pushed tissue aside, its brain, the lesion and the true field.

    The push is a Gaussian bump, which is not the shape that is fitted. The sides differ a little.
    """
    random, (x, y, _) = np.random.default_rng(seed), np.indices((size, size, 3))
    folds, uneven = ndimage.gaussian_filter(random.normal(size=(2, *x.shape)), (0, 1.5, 1.5, 0))
    edge = np.hypot(x - (size - 1) / 2, (y - (size - 1) / 2) / 1.1) / (0.44 * size)
    tissue = 90 + 45 * (folds + folds[::-1] + 0.5 * uneven)
    healthy = np.select([edge < 0.92, edge < 0.96, edge < 1], [tissue, 15, 250])
    offsets = np.stack([x - 0.32 * size, y - random.uniform(0.42, 0.58) * size])

    def field(places):
        squares = np.square(places).sum(0) / (1.5 * radius) ** 2
        return push * places * np.exp(-squares / 2) * np.interp(edge, (0.7, 0.92), (1, 0))

    back = np.zeros_like(offsets)
    for _ in range(20):
        back = -field(offsets + back)
    places = np.indices(x.shape) + np.concatenate([back, 0 * back[:1]])
    image = ndimage.map_coordinates(healthy, places, order=3, mode="nearest").clip(0, 255)
    return image, edge < 0.92, np.hypot(*offsets) < radius, field(offsets)


def found_in(image, lesion):
    image = np.where(lesion, 190, image) / 255
    return mass_effect(image, lesion, find_reflection(image, lesion), (2, 2))


def test_over_half_of_a_known_push_is_undone_and_the_skull_stays():
    shares = []
    for seed in range(4):
        image, brain, lesion, truth = pushed_head(seed)
        found, pushed = found_in(image, lesion), (np.hypot(*truth) > 1) & ~lesion
        shares.append(
            1 - np.hypot(*(found - truth))[pushed].mean() / np.hypot(*truth)[pushed].mean()
        )
        assert not found[:, ~ndimage.binary_dilation(brain)].any()
    print(f"Undone: {np.round(shares, 2)}")
    assert min(shares) > 0.5


@pytest.mark.parametrize("seed", range(3))
def test_a_lesion_that_has_pushed_nothing_moves_nothing(seed):
    image, _, lesion, _ = pushed_head(seed, push=0)
    assert np.abs(found_in(image, lesion)).max() < 0.5


def test_nothing_moves_in_an_organ_with_no_symmetry():
    for seed in range(8):
        image, brain, lesion, _ = pushed_head(seed)
        folds = ndimage.gaussian_filter(
            np.random.default_rng(seed).normal(size=image.shape), (1.5, 1.5, 0)
        )
        assert not found_in(np.where(brain, 90 + 70 * folds, image), lesion).any()


def test_a_fill_loses_its_stripes_across_slices_and_gets_the_other_sides_grain():
    random, gate = np.random.default_rng(0), np.zeros((48, 48, 8))
    gate[4:20, 12:36] = 1
    tissue = 0.4 + random.normal(0, 0.03, gate.shape)
    fill = 0.4 + 0.6 * (tissue - 0.4) + 0.05 * (-1) ** np.arange(8)
    image, inner = np.where(gate, fill, tissue), np.s_[8:16, 16:32]
    made = blended(image, gate, Reflection(np.diag([-1.0, 1]), np.array([47.0, 0])))
    assert np.array_equal(made[gate == 0], image[gate == 0])
    assert made[inner].mean((0, 1))[1:-1].std() < 0.01
    assert made[inner].std((0, 1)).mean() == pytest.approx(0.03, rel=0.2)
