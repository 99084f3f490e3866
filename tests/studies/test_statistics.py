import numpy as np
import pandas as pd
import pytest
from scipy import stats

from medisent.metrics.statistics import mean_interval, sign_flip_p_value
from medisent.reports.typeset import as_latex, as_markdown
from medisent.studies.comparison import MEASURES, differences, summarise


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


def test_the_interval_is_the_normal_one_for_many_subjects():
    values = np.random.default_rng(0).normal(0.8, 0.1, 400)
    mean, low, high = mean_interval(values, np.ones(400))
    assert (mean - low, high - mean) == pytest.approx([1.96 * stats.sem(values)] * 2, rel=0.1)


def test_the_p_value_is_the_t_tests_for_many_subjects():
    values = np.random.default_rng(1).normal(0.2, 1, 200)
    expected = stats.ttest_1samp(values, 0).pvalue
    assert sign_flip_p_value(values, np.ones(200)) == pytest.approx(expected, abs=0.01)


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
    methods = {"base": base, "up": base + 0.01, "same": base + [0.05, -0.05] * 4}
    scores = pd.concat(scores_of(name, "a", dice) for name, dice in methods.items())
    table = differences(scores.sample(frac=1, random_state=0), "base").set_index("method")
    up = table.loc["up", ["difference", "low", "high", "p", "p_holm"]].tolist()
    assert up == pytest.approx([0.01, 0.01, 0.01, 2 / 2**8, 4 / 2**8])
    assert table.loc["same", "p_holm"] > 0.9


def test_a_false_structure_counts_against_a_method_whose_baseline_rightly_has_none():
    scores = pd.concat([scores_of("base", "a", [np.nan] * 2), scores_of("m", "a", [0.0, np.nan])])
    assert overall(differences(scores, "base"))[["subjects", "difference"]].tolist() == [1, -1]


def test_text_stays_text_in_typeset_tables():
    table = [["Domain", "Dice"], ["R&D_1|<b>\\x\n5%", 0.5]]
    assert as_markdown(table).splitlines()[2] == r"| R\&D_1\|\<b\>\\x 5% | 0.500 |"
    latex = r"R\&D\_1\textbar{}\textless{}b\textgreater{}\textbackslash{}x 5\% & 0.500 \\"
    assert latex in as_latex(table).splitlines()
