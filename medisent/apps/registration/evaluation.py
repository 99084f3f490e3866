"""Scoring a registration by the moving scan's warped label."""

from medisent.apps.registration.model import RegistrationModel
from medisent.data.loading import RowReader
from medisent.data.manifests.classes import label_values, numbered_classes
from medisent.evaluation.predictions import Pair, compare
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.evaluation.scoring import Supplement, score_masks
from medisent.inference.inputs import Input
from medisent.metrics.segmentation import dice


class BeforeAndFolds(Supplement):
    """Puts the Dice before registration, and the folds, at the top of the report."""

    def headline(self, result: Evaluation) -> dict[str, object]:
        """Return their means."""
        return {
            "mean Dice before registration": float(result.scores["dice_before"].mean()),
            "of the voxels are folded": f"{result.scores['folded_share'].mean():.3%}",
        }


def evaluate(model: RegistrationModel, request: EvaluationRequest) -> Evaluation:
    """Score each pair, beside its Dice before registration and the share of its folds."""

    def predict(scan: Input, reader: RowReader) -> Pair:
        fixed, moving = scan.row, scan.moving
        assert moving is not None
        channels, label = scan.read(reader), reader.label(fixed)
        found = model.register(reader.channels(moving)[0], channels[0], modality=moving.modality)
        moving_label = reader.label(moving)
        classes = moving.classes or numbered_classes(label_values(moving_label.array))
        after, before = (
            compare(fixed, channels, label, found.warp_label(moving_label, displaced=on), classes)
            for on in (True, False)
        )
        values = range(1, len(after.names) + 1)
        extras = {
            "dice_before": [dice(before.prediction == n, before.reference == n) for n in values],
            "folded_share": [found.folded_share] * len(values),
        }
        return after._replace(extras=extras)

    return score_masks(request, predict, [BeforeAndFolds()])
