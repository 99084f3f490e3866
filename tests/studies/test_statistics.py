import numpy as np
import pandas as pd
import pytest
from scipy import stats

from medisent.evaluation.comparison import MEASURES, differences, summarise
from medisent.metrics.statistics import estimate_mean
from medisent.reports.typeset import as_latex, as_markdown


def scores_of(method, domain, dice, seed=0):
    rows = [
        {"method": method, "labelled": "1.0", "seed": seed, "fold": domain, "domain": domain}
        | {"case": f"{domain}{n}", "person": f"{domain}{n}", "class": "lv"}
        | dict.fromkeys(MEASURES, value)
        for n, value in enumerate(dice)
    ]
    return pd.DataFrame(rows)


def overall(table):
    return table[table["domain"] == "all"].iloc[-1]


@pytest.mark.parametrize("sizes", [[5], [7], [20], [5, 7], [3, 20], [1] * 6])
@pytest.mark.parametrize("shape", ["normal", "dice"])
def test_the_interval_covers_the_truth_and_agrees_with_the_test(sizes, shape):
    random, strata = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    size = 1200, len(strata)
    draws = random.normal(size=size) if shape == "normal" else random.beta(17, 3, size) - 0.85
    found = np.array([estimate_mean(values, strata) for values in draws])
    covers = (found[:, 1] <= 0) & (found[:, 2] >= 0)
    assert 0.925 <= covers.mean() <= 0.97
    assert (covers == (found[:, 3] >= 0.05)).all()


def test_the_mean_of_two_domains_has_welchs_interval():
    a, b = np.random.default_rng(1).normal(0.2, [[3], [1]], (2, 9))
    test = stats.ttest_ind(a[:5] / 2, -b / 2, equal_var=False)
    found = estimate_mean(np.r_[a[:5], b], np.repeat([0, 1], [5, 9]))
    assert found[1:] == pytest.approx((*test.confidence_interval(), test.pvalue))


def test_more_scans_and_seeds_of_the_same_subjects_narrow_nothing():
    once = scores_of("m", "a", [0.5, 0.6, 0.7, 0.8, 0.9])
    often = pd.concat([once.assign(seed=seed, case=once["case"] + "x" * seed) for seed in range(9)])
    a, b = (overall(summarise(scores, 1)) for scores in (once, often))
    assert a["dice_low"] < 0.62
    assert (b["dice_low"], b["subjects"]) == (pytest.approx(a["dice_low"]), 5)


def test_domains_count_equally_and_four_subjects_get_no_interval():
    scores = pd.concat([scores_of("m", "a", [0.9] * 20), scores_of("m", "b", [0.4, 0.6] * 2)])
    table = summarise(scores, 2).query("`class` == 'all'").set_index("domain")
    assert table["dice"].to_dict() == pytest.approx({"a": 0.9, "b": 0.5, "all": 0.7})
    assert table["dice_low"].isna().to_dict() == {"a": False, "b": True, "all": False}
    assert "all" not in set(summarise(scores, 3)["domain"])


def test_differences_are_paired_and_corrected():
    base = np.linspace(0.2, 0.9, 8)
    methods = {"base": base, "up": base + np.linspace(0, 0.02, 8), "same": base + [0.05, -0.05] * 4}
    scores = pd.concat(scores_of(name, "a", dice) for name, dice in methods.items())
    pairs = [("up", "base"), ("same", "base")]
    table = differences(scores.sample(frac=1, random_state=0), pairs, by_class=False)
    table = table.set_index("method")
    up = table.loc["up", ["difference", "low", "high", "p", "p_holm"]].tolist()
    test = stats.ttest_rel(methods["up"], base)
    assert up == pytest.approx([0.01, *test.confidence_interval(), test.pvalue, 2 * test.pvalue])
    assert table.loc["same", "p_holm"] > 0.9


def test_a_false_structure_counts_against_a_method_whose_baseline_rightly_has_none():
    scores = pd.concat([scores_of("base", "a", [np.nan] * 2), scores_of("m", "a", [0.0, np.nan])])
    found = overall(differences(scores, [("m", "base")], by_class=False))
    assert found[["subjects", "difference"]].tolist() == [1, -1]


def test_a_missed_structure_is_counted_beside_the_difference_of_distances():
    scores = pd.concat(
        [scores_of("base", "a", [1, 2, np.inf]), scores_of("m", "a", [2, np.inf, 1])]
    )
    found = differences(scores, [("m", "base")]).set_index("measure").loc["hd95_mm"]
    assert found[["class", "subjects", "difference", "left_out"]].tolist() == ["lv", 1, 1, 2]


def test_each_class_counts_equally_also_if_some_subjects_lack_one():
    rare = scores_of("m", "a", [0.2, 0.4]).assign(**{"class": "scar"})
    row = overall(summarise(pd.concat([scores_of("m", "a", [0.9] * 6), rare]), 1))
    assert (row["dice"], row["subjects"]) == (pytest.approx(0.6), 6)


def test_a_subject_of_two_domains_counts_once():
    dice = np.array([0.5, 0.7, 0.6, 0.9, 0.8])
    both = [scores_of("m", name, dice).assign(person=list("vwxyz")) for name in "ab"]
    row = overall(summarise(pd.concat(both), 2))
    assert row[["dice", "dice_low"]].tolist() == pytest.approx(estimate_mean(dice)[:2])


def test_text_stays_text_in_typeset_tables():
    table = [["Domain", "Dice"], ["R&D_1|<b>\\x\n5%", 0.5]]
    assert as_markdown(table).splitlines()[2] == r"| R\&D_1\|\<b\>\\x 5% | 0.500 |"
    latex = r"R\&D\_1\textbar{}\textless{}b\textgreater{}\textbackslash{}x 5\% & 0.500 \\"
    assert latex in as_latex(table).splitlines()
