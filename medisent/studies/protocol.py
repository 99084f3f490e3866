"""What a paper's methods section must say of a study."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from medisent.catalogue.settings import PATHS
from medisent.reports.page import Block
from medisent.reports.typeset import Table
from medisent.runs.folder import read_provenance
from medisent.studies.design import Contender, Design
from medisent.studies.folds import UNNAMED
from medisent.studies.schedule import Run

PROTOCOLS = {
    "leave_one_out": "Each {by} was held out in turn, and all of its subjects were tested",
    "one_source": "Each {by} was trained on in turn, and the subjects of the others were tested",
    "official": "The data set's own split into training and test subjects was used",
    "kfold": "The training subjects were cross-validated, in folds balanced over the {by}",
}
#: Each training run, with its `provenance.json`.
Recorded = list[tuple[Run, dict[str, Any]]]


def amount_of_labels(level: Any) -> str:
    """Put a value of `data.labelled` into words.

    Example:
        >>> [amount_of_labels(level) for level in (1, 1.0, 0.05, ["a", "b"], None)]
        ['1 subject', 'all', '5%', '2 subjects', 'all']
    """
    if level is None or isinstance(level, float):
        return "all" if level in (None, 1) else f"{100 * level:g}%"
    count = len(level) if isinstance(level, list) else level
    return f"{count} subject{'s' * (count != 1)}"


def protocol_block(design: Design, runs: Sequence[Run], folder: Path) -> Block:
    """Return a paragraph that a paper's methods section can take, and the same facts as a table."""
    recorded = _recorded(runs, folder)
    sentences = [
        *_data(design, runs),
        *_labels(design, recorded),
        *(
            _method(method, [facts for run, facts in recorded if run.method is method])
            for method in design.methods.values()
        ),
        "Masks were scored on each scan's own grid, by the Dice coefficient, the Hausdorff "
        "distance and its 95th percentile, the average symmetric surface distance, and the surface "
        f"Dice at a tolerance of {design.file.tolerance_mm:g} mm.",
        "The unit of analysis was the subject, whose scans and seeds were averaged; each class and "
        "each domain counted equally. Means have Student's 95% confidence intervals, stratified by "
        "domain.",
    ]
    if len(design.methods) > 1:
        sentences.append(
            f"Each method was compared with {design.baseline} by a two-sided paired t-test, with "
            "Holm's correction of the p-values within each table; intervals were not corrected."
        )
    return Block("Protocol", " ".join(sentences), table=protocol_table(design, runs, folder))


def _protocol(design: Design) -> str:
    if design.file.splits:
        name = Path(design.file.splits).name
        return f"The training subjects were cross-validated in the folds of {name}"
    return PROTOCOLS[design.file.protocol].format(by=design.file.by)


def _recorded(runs: Sequence[Run], folder: Path) -> Recorded:
    found = ((run, read_provenance(folder / "runs" / run.place())) for run in runs if run.trains)
    return [(run, facts) for run, facts in found if facts]


def _counts(recorded: Recorded, role: str) -> str:
    return _span(facts["subjects"][role] for _, facts in recorded) if recorded else ""


def _data(design: Design, runs: Sequence[Run]) -> list[str]:
    folds = list({run.fold.name: run.fold for run in runs}.values())
    rows = {row.case: row for fold in folds for row in (*fold.sources, *fold.tests)}.values()
    domains = sorted({row.domain for row in rows} - {"", UNNAMED})
    origin = f", from {_listed(domains)}" if domains else ""
    tested = _span(len({row.person for row in fold.tests}) for fold in folds)
    subjects, count = len({r.person for r in rows}), f"{len(folds)} fold{'s' * (len(folds) > 1)}"
    return [
        f"The data were {len(rows):,} images of {subjects:,} subjects{origin}.",
        f"{_protocol(design)}: {count} of {tested} test subjects.",
        "No subject was both trained on and tested in one fold.",
    ]


def _labels(design: Design, recorded: Recorded) -> list[str]:
    if not recorded:
        return []
    amounts = [
        _counts(of_level, "labelled")
        + f" ({amount_of_labels(level)})" * (isinstance(level, float) and level < 1)
        for name, level in design.levels.items()
        if (of_level := [(run, facts) for run, facts in recorded if run.level == name])
    ]
    validating = _counts(recorded, "validation")
    further = f"The labels of {validating} further subjects were used for validation."
    return [
        f"Training used the labels of {' or '.join(amounts)} subjects, with the "
        f"seed{'s' * (len(design.seeds) > 1)} {_listed(design.seeds)}.",
        "No subject was used for validation." if validating == "0" else further,
    ]


def _method(method: Contender, done: Sequence[dict[str, Any]]) -> str:
    """Say how one method was trained, with which settings, and which weights were kept."""
    if method.settings is None:
        return f"The masks of {method.name} were made by another program."
    given = {
        f"{part}.{key}": value
        for part, values in method.given.items()
        for key, value in values.items()
        if (part, key) not in PATHS
    }
    changes = _listed(f"{key} = {value}" for key, value in given.items())
    if method.weights_of:
        adapted = ["batch norms re-estimated on each test domain"] * method.adapt_norm
        changes = _listed(filter(None, [changes, *adapted])) or "no change"
        return f"The method {method.name} used the weights of {method.weights_of}, with {changes}."
    if not done:
        return f"No run of {method.name} finished."
    validated = any(facts["subjects"]["validation"] for facts in done)
    is_best = validated and method.settings.training.keep == "best"
    kept = "the weights with the highest validation Dice" if is_best else "the last weights"
    return (
        f"The method {method.name} was the bundle {method.settings.bundle.name} of medisent "
        f"{done[0]['versions']['medisent']}, with settings planned from its training scans"
        f"{f', except {changes}' * bool(changes)}; it trained for "
        f"{_span(facts['steps'] for facts in done)} steps on {done[0]['device']}, and kept {kept}."
    )


def protocol_table(design: Design, runs: Sequence[Run], folder: Path) -> Table:
    """Return the protocol as planned, and the budgets and versions as the runs recorded them."""
    folds = {run.fold.name: run.fold for run in runs}.values()
    recorded = _recorded(runs, folder)
    rows = {
        "Protocol": _protocol(design),
        "Folds": _listed(fold.name for fold in folds),
        "Tested subjects in each": _span(len({row.person for row in f.tests}) for f in folds),
        "Labelled training subjects": _listed(map(amount_of_labels, design.levels.values())),
        "Further subjects that validate": _counts(recorded, "validation"),
        "Seeds": _listed(design.seeds),
    }
    for name, method in design.methods.items():
        if method.settings and (done := [facts for run, facts in recorded if run.method is method]):
            budget = method.settings.training
            limits = [f"{budget.minutes:g} minutes"] if budget.minutes else []
            limits += [f"{budget.steps:,} steps"] if budget.steps else []
            rows[f"Budget of {name}"] = (
                f"{' or '.join(limits)} a run; {_span(facts['steps'] for facts in done)} steps "
                f"were taken, on {_span(facts['subjects']['training'] for facts in done)} subjects"
            )
    rows["Device"] = _listed(facts["device"] for _, facts in recorded)
    versions = (pair for _, facts in recorded for pair in facts["versions"].items())
    rows["Versions"] = _listed(" ".join(pair) for pair in versions)
    return [["Of the study", "Value"], *([name, text] for name, text in rows.items() if text)]


def _listed(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def _span(values: Iterable[int]) -> str:
    low, *others = sorted(set(values))
    return f"{low:,} to {others[-1]:,}" if others else f"{low:,}"
