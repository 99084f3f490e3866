"""The cases in which two methods differ most, drawn in the viewer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd

from medisent.evaluation.comparison import paired_scores
from medisent.evaluation.predictions import Pair
from medisent.inference.batch import noting_failure
from medisent.reports.page import Block
from medisent.reports.viewer import viewer_of

#: The most cases that are drawn, and the size of each of a case's two viewers.
MOST_CASES, VIEWER_CHARACTERS = 4, 450_000
#: Returns a method's mask and the label of a case, given a row of scores for that case.
Reader = Callable[[str, pd.Series], Pair]


def differing_cases(
    scores: pd.DataFrame, pairs: Sequence[tuple[str, str]], read: Reader
) -> list[Block]:
    """Return two viewers for each of the cases whose mean Dice differs most within a pair."""
    cases = []
    for method, baseline in pairs:
        paired = paired_scores(scores, method, baseline)
        keys = [key for key in ("labelled", "seed", "fold", "case") if key in paired]
        by_case = paired.groupby(keys, sort=False, as_index=False)
        cases.append(by_case["dice"].mean().assign(method=method, baseline=baseline))
    table = pd.concat(cases).dropna(subset="dice").query("dice != 0")
    largest = table.sort_values("dice", key=abs, ascending=False).drop_duplicates("case")
    blocks: list[Block] = []
    for _, case in largest.head(MOST_CASES).iterrows():
        with noting_failure(case["case"], {}):  # a mask that was deleted costs only its picture
            blocks += _blocks(
                case, {name: read(name, case) for name in case[["baseline", "method"]]}
            )
    return blocks


def _blocks(case: pd.Series, masks: dict[str, Pair]) -> list[Block]:
    """Return a viewer for each method. Both open on the slice where the two masks differ most."""
    first, second = masks.values()
    focus = (first.prediction == first.reference) != (second.prediction == second.reference)
    title = f"{case['case']}: {case['method']} minus {case['baseline']}, Dice {case['dice']:+.3f}"
    blocks: list[Block] = []
    for name, pair in masks.items():
        classes = {label: value for value, label in enumerate(pair.names, 1)}
        arrays = {f"Mask of {name}": pair.prediction, "Reference": pair.reference}
        volumes = {key: replace(pair.image, array=a, classes=classes) for key, a in arrays.items()}
        viewer = viewer_of(
            {"scan": pair.image}, volumes, focus=focus, most_characters=VIEWER_CHARACTERS
        )
        blocks.append(Block("" if blocks else title, f"The mask of {name}:", viewer=viewer))
    return blocks
