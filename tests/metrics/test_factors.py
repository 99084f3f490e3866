"""The scores of vector codes, against the values that their definitions give."""

from functools import partial

import numpy as np
import pytest

from medisent import MedisentError, metrics
from medisent.metrics import factors as scores


def sample(count):
    random = np.random.default_rng(0)
    factors, noise = random.integers(10, size=(count, 5)), random.normal(size=(count, 10))
    return factors, np.c_[factors / 3 - 1.5, 0.01 * noise[:, :5]], noise


FACTORS, PERFECT, RANDOM = sample(15_000)
SCORES = {
    "z_diff": (metrics.z_diff, 1, 0.21, 0.03),
    "z_min": (metrics.z_min, 1, 0.21, 0.03),
    "z_max": (metrics.z_max, 1, 0.20, 0.03),
    "mig": (metrics.mig, 0.996, 0, 0.003),
    "sap": (metrics.sap, 1, 0, 0.003),
    "sap by svm": (partial(metrics.sap, discrete=True), 0.09, 0.002, 0.015),
    "modularity": (metrics.modularity, 1, 0.24, 0.05),
    "explicitness": (metrics.explicitness, 1, 0.5, 0.01),
    "unibound": (metrics.unibound, 1, 0, 0.02),
    "dci": (metrics.dci, (1, 1, 1), (0.01, 0.01, 0.10), 0.015),
}


@pytest.mark.parametrize("name", SCORES)
def test_the_tabulated_values(name):
    score, perfect, random, within = SCORES[name]
    rows = slice(3000 if name in ("dci", "unibound") else None)  # these two are slow
    assert score(PERFECT[rows], FACTORS[rows]) == pytest.approx(perfect, abs=within)
    assert score(RANDOM[rows], FACTORS[rows]) == pytest.approx(random, abs=within)


def test_unused_dimensions_spoil_two_scores_unless_they_are_pruned():
    assert metrics.modularity(PERFECT, FACTORS, prune=0) == pytest.approx(0.63, abs=0.05)
    assert metrics.z_max(PERFECT, FACTORS, prune=0) < 0.6


def test_a_duplicated_dimension_holds_nothing_of_its_own():
    twice = np.tile(PERFECT[:1500, :5], 2)
    assert metrics.unibound(twice, FACTORS[:1500]) < 0.01
    assert metrics.mig(twice, FACTORS[:1500]) == 0


def test_unibound_sees_what_two_other_dimensions_hold_jointly_and_mig_does_not():
    factor, key = np.random.default_rng(0).integers(2, size=(2, 900))
    codes = np.c_[factor, key, factor ^ key]
    assert metrics.mig(codes, factor) > 0.99
    assert metrics.unibound(codes, factor) < 0.05


@pytest.mark.parametrize("name", sorted(set(SCORES) - {"sap by svm"}))
def test_order_and_scale_do_not_count(name):
    random = np.random.default_rng(1)
    factors = random.integers(4, size=(600, 3))
    codes = factors @ (np.eye(3, 5) + 0.3 * random.normal(size=(3, 5))) + 0.4 * RANDOM[:600, :5]
    score, exact = SCORES[name][0], name not in ("dci", "unibound")  # trees break ties by order
    wanted = pytest.approx(score(codes, factors), abs=0.003 if exact else 0.02)
    assert score(codes[:, [3, 0, 4, 2, 1]], factors) == wanted
    if name != "z_diff":  # it compares plain distances
        assert score(codes * [0.5, 3, -2, 40, 1] + 7, factors) == wanted


@pytest.mark.parametrize(("lasso", "alike", "unlike"), [(False, 0.91, 0.015), (True, 0.9, 0)])
def test_udr(lasso, alike, unlike):
    codes = RANDOM[:1000, :5]
    same = codes[:, [2, 4, 0, 1, 3]] * [-1, 1, 5, -0.2, 1]
    assert metrics.udr([codes, same], lasso=lasso) == pytest.approx([alike] * 2, abs=0.02)
    unrelated = metrics.udr(np.split(RANDOM[:8000, :5], 8), lasso=lasso)
    assert unrelated.mean() == pytest.approx(unlike, abs=0.007)
    kls = [[1] * 5 + [0] * 5, [1] * 5]
    assert metrics.udr([RANDOM[:1000], same], kls=kls, lasso=lasso)[0] > alike - 0.02


def test_information_is_that_of_a_noisy_channel():
    bit, flips = np.random.default_rng(0).random((2, 40_000)) < [[0.5], [0.1]]
    nats = np.log(2) + 0.1 * np.log(0.1) + 0.9 * np.log(0.9)
    assert scores.information_matrix(bit ^ flips, bit) == pytest.approx(nats, abs=0.005)


def test_a_code_that_only_names_the_subject_predicts_nothing_of_new_ones():
    subjects = np.arange(90).repeat(10)
    codes, factors = RANDOM[subjects], FACTORS[subjects, :2] % 2
    assert metrics.dci(codes, factors, rounds=40).informativeness > 0.95
    assert metrics.dci(codes, factors, rounds=40, subjects=subjects).informativeness < 0.7


@pytest.mark.parametrize(
    ("codes", "factors", "words"),
    [
        (RANDOM[:50], FACTORS[:49], "50"),
        (RANDOM[:50], np.ones(50), "never varies"),
        (RANDOM[:50] * np.nan, FACTORS[:50], "NaN"),
        (RANDOM[:50], ["a", "b"] * 25, "text"),
    ],
)
def test_bad_arrays_are_refused(codes, factors, words):
    with pytest.raises(MedisentError, match=words):
        metrics.mig(codes, factors)
