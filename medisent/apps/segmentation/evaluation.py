"""Scoring a segmentation model's masks."""

import pkgutil
from functools import partial

from medisent.apps.segmentation.model import Segmenter
from medisent.data.loading import RowReader
from medisent.data.manifests.classes import ClassValues
from medisent.evaluation.predictions import Certainty, Pair, compare
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.evaluation.scoring import Supplement, score_masks
from medisent.evaluation.uncertainty import UncertaintyScores
from medisent.inference.inputs import Input


def evaluate(model: Segmenter, request: EvaluationRequest, *supplements: Supplement) -> Evaluation:
    """Score the masks, with the tables that the model's review adds, and any others."""
    reviews = [pkgutil.resolve_name(name)() for name in model.review.SUPPLEMENTS]
    added = [*supplements, *reviews, UncertaintyScores()]
    return score_masks(request, partial(predict, model), added, RowReader(model.series))


def predict(model: Segmenter, scan: Input, reader: RowReader) -> Pair:
    """Return a scan with its label and the model's mask."""
    channels, label = scan.read(reader), reader.label(scan.row)
    mask, (soft,) = model.segment_softly(channels, modality=scan.row.modality)
    classes: ClassValues = {name: (value,) for name, value in model.classes.items()}
    pair = compare(scan.row, channels, label, mask, classes)
    if len(pair.names) < len(classes):  # uncertainty about another class would count as misplaced
        return pair
    confidence = soft.confidence(model.to_indices(mask.array))
    return pair._replace(certainty=Certainty(confidence, soft.uncertainty()))
