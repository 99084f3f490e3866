"""Scores of a vector code against known factors. `docs/reference/metrics.md` defines each.

`codes` is `(n, D)` and `factors` `(n, K)`. A factor is taken as classes, but a column of floats
with more than 20 values is first cut into 10 bins of equal count. A score that fits a model tests
it on a third of the samples, and keeps those with one entry of `subjects` on one side.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import entropy, rankdata
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.metrics import mutual_info_score, roc_auc_score
from sklearn.svm import LinearSVC

from medisent.errors import MedisentError
from medisent.metrics.arrays import as_array, paired_samples

BINS, MOST_CLASSES, FACTOR_BINS = 20, 20, 10
#: The samples or pairs behind one vote, and the votes for each factor.
GROUP, VOTES = 64, 200
#: A dimension with a lower deviation is unused.
PRUNE = 0.05
FEWEST = 12


class DCI(NamedTuple):
    """Disentanglement, completeness and informativeness, each from 0 to 1."""

    disentanglement: float
    completeness: float
    informativeness: float


def _matrices(a: Any, b: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        a, b = (array.reshape(len(array), -1) for array in paired_samples(a, b, least=FEWEST))
    except TypeError:
        raise MedisentError("An input holds text. Give each category a number.") from None
    return a.astype(float), b


def _classes(factors: np.ndarray) -> np.ndarray:
    columns = []
    for number, factor in enumerate(factors.T):
        if (count := len(np.unique(factor))) < 2:
            raise MedisentError(f"Factor {number}, counted from 0, never varies. Leave it out.")
        if factor.dtype.kind == "f" and count > MOST_CLASSES:
            factor = (rankdata(factor) - 0.5) * FACTOR_BINS // len(factor)
        columns.append(np.unique(factor, return_inverse=True)[1])
    return np.transpose(columns)


def checked(codes: Any, factors: Any, *, least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes as floats, and the factors as the indices of their classes."""
    codes, factors = _matrices(codes, factors)
    if factors.shape[1] < least:
        raise MedisentError("This score compares factors with each other. Give two or more.")
    return codes, _classes(factors)


def _split(count: int, subjects: Any, seed: int) -> tuple[np.ndarray, np.ndarray]:
    owners = np.arange(count) if subjects is None else as_array(subjects)
    names, owners = np.unique(owners, return_inverse=True)
    if owners.shape != (count,) or len(names) < 3:
        raise MedisentError("`subjects` needs an entry for each sample, and three different ones.")
    tested = (np.random.default_rng(seed).permutation(len(names)) < len(names) / 3)[owners]
    return np.flatnonzero(~tested), np.flatnonzero(tested)


def _standardised(codes: np.ndarray) -> np.ndarray:
    varies = np.ptp(codes, axis=0) > 0
    return (codes - codes.mean(0)) * varies / np.where(varies, codes.std(0), 1)


def _fitted(estimator: Any, inputs: np.ndarray, targets: np.ndarray) -> Any:
    if targets.dtype.kind != "f" and len(np.unique(targets)) < 2:
        raise MedisentError(
            "A factor varies in too few subjects to fit a model. Give more subjects."
        )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")
        return estimator.fit(inputs, targets)


def _gaps(matrix: np.ndarray) -> np.ndarray:
    """Return each column's largest entry minus its second largest."""
    ordered = np.sort(np.vstack([matrix, np.zeros_like(matrix[:1])]), 0)
    return ordered[-1] - ordered[-2]


def _entropies(classes: np.ndarray) -> np.ndarray:
    return np.array([entropy(np.bincount(factor)) for factor in classes.T])


def information_matrix(codes: Any, factors: Any) -> np.ndarray:
    """Return `(D, K)`: the nats that each dimension, in 20 equal bins, shares with each factor."""
    codes, classes = checked(codes, factors)
    shares = (codes - codes.min(0)) / np.where(np.ptp(codes, axis=0) > 0, np.ptp(codes, axis=0), 1)
    # Rounding keeps a value that lies on an edge in its bin, whatever the scale.
    binned = np.minimum((shares * BINS).round(9).astype(int), BINS - 1)
    return np.array([[mutual_info_score(code, of) for of in classes.T] for code in binned.T])


def information_shares(codes: Any, factors: Any) -> np.ndarray:
    """Return the mutual information of dimensions and factors, over each factor's entropy."""
    return information_matrix(codes, factors) / _entropies(checked(codes, factors)[1])


def mig(codes: Any, factors: Any) -> float:
    """The mutual information gap (Chen et al. 2018).

    Example:
        >>> factors = np.indices((4, 4)).reshape(2, -1).T
        >>> round(mig(factors[:, ::-1], factors), 3)
        1.0
    """
    return float(_gaps(information_shares(codes, factors)).mean())


def modularity(codes: Any, factors: Any, *, prune: float = PRUNE) -> float:
    """Return how far each used dimension describes one factor alone (Ridgeway and Mozer 2018)."""
    codes, classes = checked(codes, factors, least=2)
    squares = information_matrix(codes, classes)[codes.std(0) >= prune] ** 2
    best = squares.max(1)
    others = (squares.sum(1) - best) / ((classes.shape[1] - 1) * np.maximum(best, 1e-300))
    return float(np.mean((1 - others) * (best > 0))) if len(best) else 0.0


def explicitness(codes: Any, factors: Any, *, subjects: Any = None, seed: int = 0) -> float:
    """The mean area under the ROC curve of a linear classifier of each factor (Ridgeway 2018)."""
    codes, classes = checked(codes, factors)
    (train, test), codes, areas = _split(len(codes), subjects, seed), _standardised(codes), []
    for factor in classes.T:
        model = _fitted(LogisticRegression(max_iter=300), codes[train], factor[train])
        pairs = zip(
            factor[test] == model.classes_[:, None], model.predict_proba(codes[test]).T, strict=True
        )
        found = [roc_auc_score(*pair) for pair in pairs if 0 < pair[0].mean() < 1]
        areas += [np.mean(found)] if found else []
    return float(np.mean(areas)) if areas else np.nan


def sap(
    codes: Any, factors: Any, *, discrete: bool = False, subjects: Any = None, seed: int = 0
) -> float:
    """The gap between the two dimensions that best predict each factor (Kumar et al. 2018).

    They do so by squared correlation, or if `discrete` by the test accuracy of a linear SVM.
    """
    (codes, factors), classes = _matrices(codes, factors), checked(codes, factors)[1]
    if not discrete:
        correlations = _standardised(codes).T @ _standardised(factors.astype(float)) / len(codes)
        return float(_gaps(correlations**2).mean())
    train, test = _split(len(codes), subjects, seed)

    def accuracy(code: np.ndarray, factor: np.ndarray) -> float:
        model = LinearSVC(C=0.01, class_weight="balanced", random_state=seed)
        return _fitted(model, code[train, None], factor[train]).score(
            code[test, None], factor[test]
        )

    return float(_gaps(np.array([[accuracy(a, b) for b in classes.T] for a in codes.T])).mean())


def dci(codes: Any, factors: Any, *, rounds: int = 10, subjects: Any = None, seed: int = 0) -> DCI:
    """Return disentanglement, completeness and informativeness (Eastwood and Williams 2018)."""
    codes, classes = checked(codes, factors)
    (train, test), codes = _split(len(codes), subjects, seed), _standardised(codes)
    importances, accuracies = [], []
    for factor in classes.T:
        model = GradientBoostingClassifier(n_estimators=rounds, random_state=seed)
        importances.append(np.abs(_fitted(model, codes[train], factor[train]).feature_importances_))
        accuracies.append(model.score(codes[test], factor[test]))

    def focus(rows: np.ndarray) -> float:
        if rows.shape[1] < 2:
            return np.nan
        spread = entropy(rows + 1e-11, base=rows.shape[1], axis=1)
        return float(((1 - spread) * rows.sum(1)).sum() / (rows.sum() or 1))

    matrix = np.array(importances)
    return DCI(focus(matrix.T), focus(matrix), float(np.mean(accuracies)))


def unibound(codes: Any, factors: Any, *, subjects: Any = None, seed: int = 0) -> float:
    """Return a bound on one dimension's unique information about each factor (Tokui 2022).

    Only the most telling dimension can have a bound above 0. Information is a factor's entropy
    less the test cross-entropy of a random forest.
    """
    codes, classes = checked(codes, factors)
    (train, test), codes = _split(len(codes), subjects, seed), _standardised(codes)

    def share(inputs: np.ndarray, factor: np.ndarray) -> float:
        if not inputs.shape[1]:
            return 0.0
        leaf = int(np.clip(len(train) / 8 / (factor.max() + 1), 1, 15))
        forest = RandomForestClassifier(
            20, min_samples_leaf=leaf, max_features=0.7, random_state=seed
        )
        chances = _fitted(forest, inputs[train], factor[train]).predict_proba(inputs[test])
        prior = (np.bincount(factor) / len(factor))[factor[test]]
        right = (chances * (factor[test, None] == forest.classes_)).sum(1)
        return max(1 - np.log(0.995 * right + 0.005 * prior).mean() / np.log(prior).mean(), 0)

    ranked, bounds = np.argsort(-information_matrix(codes[train], classes[train]), 0), []
    for dims, factor in zip(ranked.T, classes.T, strict=True):
        # A forest learns less from many inputs, so the runner-up alone bounds the others too.
        others = max(share(codes[:, dims[1:]], factor), share(codes[:, dims[1:2]], factor))
        bounds.append(max(share(codes[:, dims[:1]], factor) - others, 0))
    return float(np.mean(bounds))


def _runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an order in which equal rows are neighbours, and each place's run: start, length."""
    _, ids, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    return (
        np.argsort(ids, kind="stable"),
        (counts.cumsum() - counts).repeat(counts),
        counts.repeat(counts),
    )


def _pair_steps(codes: np.ndarray, keys: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return `(VOTES, GROUP, D)`: differences between two samples that have equal keys."""
    order, starts, lengths = _runs(keys)
    if not len(paired := np.flatnonzero(lengths > 1)):
        return np.empty((0, GROUP, codes.shape[1]))
    first = random.choice(paired, (VOTES, GROUP))
    start, length = starts[first], lengths[first]
    return (
        codes[order[first]]
        - codes[order[start + (first - start + random.integers(1, length)) % length]]
    )


def _votes(
    vote: Callable[[np.ndarray, np.ndarray, int, np.random.Generator], np.ndarray],
    codes: np.ndarray,
    classes: np.ndarray,
    subjects: Any,
    seed: int,
) -> list[tuple[np.ndarray, np.ndarray]] | None:
    """Return the training and the test votes, with their factors; None if a factor gets none."""
    random, parts = np.random.default_rng(seed), []
    for rows in _split(len(codes), subjects, seed):
        votes = [vote(codes[rows], classes[rows], k, random) for k in range(classes.shape[1])]
        if not all(map(len, votes)):
            return None
        parts.append((np.concatenate(votes), np.arange(len(votes)).repeat(VOTES)))
    return parts


def z_diff(codes: Any, factors: Any, *, subjects: Any = None, seed: int = 0) -> float:
    """The beta-VAE score: accuracy in naming the factor that pairs share (Higgins et al. 2017)."""
    parts = _votes(
        lambda z, y, k, random: np.abs(_pair_steps(z, y[:, k], random)).mean(1),
        *checked(codes, factors, least=2),
        subjects,
        seed,
    )
    if parts is None:
        return np.nan
    return float(_fitted(LogisticRegression(max_iter=300), *parts[0]).score(*parts[1]))


def _majority(vote: Any, codes: Any, factors: Any, prune: float, subjects: Any, seed: int) -> float:
    codes, classes = checked(codes, factors, least=2)
    if not (used := (codes.std(0) >= prune) & (np.ptp(codes, axis=0) > 0)).any():
        return 0.0
    if (parts := _votes(vote, _standardised(codes[:, used]), classes, subjects, seed)) is None:
        return np.nan
    table, (dims, truth) = np.zeros((used.sum(), classes.shape[1])), parts[1]
    np.add.at(table, parts[0], 1)
    return float(np.mean(table.argmax(1)[dims] == truth))


def z_min(
    codes: Any, factors: Any, *, prune: float = PRUNE, subjects: Any = None, seed: int = 0
) -> float:
    """The FactorVAE score: the least variable dimension votes for the fixed factor (Kim 2018)."""

    def vote(z: np.ndarray, y: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
        order, starts, lengths = _runs(y[:, k])
        if not len(shared := np.flatnonzero(lengths > 1)):
            return shared
        first = random.choice(shared, (VOTES, 1))
        members = starts[first] + random.integers(lengths[first], size=(VOTES, GROUP))
        return z[order[members]].var(1).argmin(1)

    return _majority(vote, codes, factors, prune, subjects, seed)


def z_max(
    codes: Any, factors: Any, *, prune: float = PRUNE, subjects: Any = None, seed: int = 0
) -> float:
    """Accuracy in naming the one varied factor by the most variable dimension (Kim et al. 2019).

    It needs samples that differ in one factor only, and is NaN without them.
    """

    def vote(z: np.ndarray, y: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
        single = np.unique(y, axis=0, return_index=True)[1]
        steps = _pair_steps(z[single], np.delete(y[single], k, 1), random)
        return np.square(steps).mean(1).argmax(1)

    return _majority(vote, codes, factors, prune, subjects, seed)


def udr(codes: Any, *, kls: Any = None, lasso: bool = False) -> np.ndarray:
    """Rank models by how well their codes match one to one (Duan et al. 2020). Needs no factors.

    Args:
        codes: For each of two models or more, its `(n, D)` of the same samples.
        kls: For each model, the mean KL of each dimension. Those up to 0.01 are left out.
        lasso: Match dimensions by Lasso weights, and not by Spearman's correlation.

    Returns:
        Each model's median score against the others.
    """
    if len(codes) < 2:
        raise MedisentError("UDR compares models with each other. Give the codes of two or more.")
    models = [_matrices(model_codes, codes[0])[0] for model_codes in codes]
    if kls is not None:
        used = [as_array(kl) > 0.01 for kl in kls]
        if [marks.shape for marks in used] != [model.shape[1:] for model in models]:
            raise MedisentError("`kls` needs a number for each dimension of each model.")
        models = [model[:, kept] for model, kept in zip(models, used, strict=True)]
    models = [model[:, np.ptp(model, axis=0) > 0] for model in models]
    models = [_standardised(model if lasso else rankdata(model, axis=0)) for model in models]
    scores = np.full((len(models), len(models)), np.nan)
    for (i, a), (j, b) in itertools.permutations(enumerate(models), 2):
        scores[i, j] = 0
        if a.size and b.size:
            match = np.atleast_2d(
                np.abs(_fitted(Lasso(0.1), a, b).coef_ if lasso else a.T @ b / len(a))
            )
            sides = (
                matrix.max(1) ** 2 / np.maximum(matrix.sum(1), 1e-12) for matrix in (match, match.T)
            )
            scores[i, j] = sum(side.mean() for side in sides) / 2
    return np.nanmedian(scores, 1)
