"""Drawing and scoring a vector code, for `explain`."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path

from medisent.apps.representation.evaluation import MODEL
from medisent.apps.representation.model import RepresentationModel
from medisent.data.manifests.manifest import Row
from medisent.evaluation import findings
from medisent.evaluation.explain import Explanation
from medisent.io.atomic import write_json


def explain(
    model: RepresentationModel, rows: Sequence[Row], split: str | None, outputs: Sequence[Path]
) -> Explanation:
    """Return the evaluation's scores of the code, and walks along its dimensions."""
    inputs = model.inputs(rows, split, None)
    others = findings.other_subjects(model, rows, inputs)
    found = pkgutil.resolve_name(model.ASSESSMENT)(model, inputs, others)
    table = found.summary.set_index("code").astype(object)
    by_code = table.where(table.notna(), None).to_dict("index")
    scores = {"views": len(found.scores), **by_code.pop(MODEL, by_code), "failures": found.failures}
    if "matrix" in found.more:
        scores |= {"floor": by_code, "information": found.more["matrix"].to_dict()}
    if outputs:
        write_json(outputs[0], scores)
        findings.write_report(outputs[1], f"The code of {model.settings.bundle.name}", found)
    return Explanation(scores, found.more["walks"])
