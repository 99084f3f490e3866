"""What a paper's methods section must say of a study."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from medisent.reports.typeset import Table
from medisent.runs.folder import read_provenance
from medisent.studies.design import Design
from medisent.studies.schedule import Run

PROTOCOLS = {
    "leave_one_out": "Each value of `{by}` is held out in turn",
    "one_source": "Each value of `{by}` trains in turn, and the others are tested",
    "official": "The manifest's own split",
    "kfold": "Cross-validation by subject, balanced over `{by}`. Rows marked test take no part",
}


def protocol_table(design: Design, runs: Sequence[Run], folder: Path) -> Table:
    """Return the protocol as planned, and the budgets and versions as the runs recorded them."""
    folds = {run.fold.name: run.fold for run in runs}.values()
    recorded = [(run, read_provenance(folder / "runs" / run.place())) for run in runs if run.trains]
    recorded = [(run, facts) for run, facts in recorded if facts]
    rows = {
        "Protocol": PROTOCOLS[design.file.protocol].format(by=design.file.by),
        "Folds": _listed(fold.name for fold in folds),
        "Tested subjects in each": _span(len({row.person for row in f.tests}) for f in folds),
        "Labelled": _listed(design.levels),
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
