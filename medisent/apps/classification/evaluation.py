"""Scoring a `midnet` run, slice by slice."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from medisent.apps.classification.model import ClassificationModel
from medisent.apps.classification.report import roc_block
from medisent.data.loading import RowReader
from medisent.engine.ranks import ALONE
from medisent.errors import ManifestError
from medisent.evaluation.findings import Findings, publish
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.evaluation.summary import ALL
from medisent.inference.batch import for_each, refuse_if_all_failed
from medisent.inference.inputs import Input
from medisent.inference.view_model import view_table
from medisent.metrics.classification import class_scores

TEXT = (
    "The area under the ROC curve and the balanced accuracy, over slices. Both are n/a where "
    "only one class occurs."
)


def evaluate(model: ClassificationModel, request: EvaluationRequest) -> Evaluation:
    """Run `assess`, and write its tables and report."""
    return publish(model, request, assess)


def assess(model: ClassificationModel, inputs: Sequence[Input], *_: Any) -> Findings:
    """Score the slices whose class is known."""
    reader, columns = RowReader(), [f"p_{name}" for name in model.outputs]

    def work(scan: Input) -> pd.DataFrame:
        frames = model.views_of(scan, reader, known=True)
        table = view_table(scan, [frame.slices() for frame in frames])
        table["truth"] = np.concatenate([frame.values[:, 0] for frame in frames])
        table[columns] = model.classified(frames).by_slice.astype(float)
        return table

    results, failures = for_each(inputs, work, "Classifying", ALONE)
    refuse_if_all_failed(failures, len(inputs))
    if not len(table := pd.concat(results.values(), ignore_index=True).dropna(subset="truth")):
        raise ManifestError(
            f"None of these scans has a value for {model.options.names()[0]}. Give a manifest "
            "that has one, or choose another --split."
        )

    def summed(domain: str, slices: pd.DataFrame) -> dict[str, Any]:
        chances, truth = slices[columns].to_numpy(), slices["truth"].to_numpy()
        found = {"domain": domain, "subjects": slices["subject"].nunique(), "slices": len(slices)}
        found |= class_scores(chances, truth)
        if not model.detects:
            scans = slices.groupby("case")[[*columns, "truth"]].mean().to_numpy()
            found |= {f"scan_{k}": v for k, v in class_scores(scans[:, :-1], scans[:, -1]).items()}
        return found

    domains = [(str(name), slices) for name, slices in table.groupby("domain") if name]
    summary = pd.DataFrame([summed(*group) for group in [(ALL, table), *domains]])
    curves = {
        name: roc_curve(table["truth"] == index, table[columns[index]])[:2]
        for index, name in enumerate(model.outputs)
        if 0 < (table["truth"] == index).mean() < 1 and (index or len(columns) > 2)
    }
    table["truth"] = np.array(model.outputs)[table["truth"].astype(int)]
    headline = {name.replace("_", " "): value for name, value in summary.iloc[0, 1:5].items()}
    return Findings(table, summary, failures, TEXT, [roc_block(curves)], headline)
