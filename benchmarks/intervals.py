"""How often the 95% intervals of `compare` and of a study hold the true mean.

    python -m benchmarks.intervals [SCORES.csv]

With the `scores.csv` of a comparison, subjects are also drawn from its first two methods.
"""

import sys

import numpy as np
import pandas as pd

from medisent.metrics.statistics import estimate_mean

TRIALS, POPULATION = 10_000, 1_000_000
#: The numbers of subjects in each domain.
SIZES = [5], [7], [10], [20], [50], [5, 7], [3, 20]


def populations(random, scores=None):
    def dice():
        return random.beta(17, 3, POPULATION)

    failed = random.random(POPULATION) < 0.05
    yield "normal differences", random.normal(size=POPULATION)
    yield "heavy-tailed differences (t, 4 degrees of freedom)", random.standard_t(4, POPULATION)
    yield "Dice, as Beta(17, 3)", dice()
    yield "differences of two such Dice", dice() - dice()
    yield "such Dice, but 5% of masks fail", np.where(failed, 0.2 * dice(), dice())
    if scores:
        table = pd.read_csv(scores).pivot_table("dice", "subject", "method").to_numpy()
        yield "the file's Dice", table[:, 0]
        yield "the file's differences", table[:, 1] - table[:, 0]


def main(scores=None):
    random, rows = np.random.default_rng(0), {}
    for name, values in populations(random, scores):
        rows[name], truth = {}, values.mean()
        for sizes in SIZES:
            strata = np.repeat(range(len(sizes)), sizes)
            found = [estimate_mean(x, strata) for x in random.choice(values, (TRIALS, len(strata)))]
            covered = [estimate.low <= truth <= estimate.high for estimate in found]
            rows[name]["+".join(map(str, sizes))] = 100 * np.mean(covered)
    print(pd.DataFrame(rows).T.round(1).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
