"""`medisent.evaluate`: scoring a model of any bundle, or a folder of masks, against a manifest."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from medisent.apps.cardiac.evaluation import CardiacAgreement
from medisent.data.manifests.manifest import Manifests, read_manifest
from medisent.engine.ranks import ALONE, join
from medisent.errors import MedisentError, MedisentWarning
from medisent.evaluation.masks import MaskFolder
from medisent.evaluation.request import Evaluation, EvaluationRequest, evaluate_model
from medisent.evaluation.scoring import score_masks
from medisent.inference.channel_files import rows_of_masks
from medisent.inference.inputs import inputs_of_rows, of_modality
from medisent.io.volume import PathLike

if TYPE_CHECKING:
    from medisent.inference.model import Model

logger = logging.getLogger(__name__)


def evaluate(
    manifest: Manifests,
    model: PathLike | Sequence[PathLike] | Model | None = None,
    *,
    masks: PathLike | None = None,
    output_dir: PathLike | None = None,
    split: str | None = None,
    judge: PathLike | Model | None = None,
    modality: str | None = None,
    classes: str | None = None,
    tolerance_mm: float = 2.0,
    dataset_dir: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    distributed: bool = False,
    trust: bool = False,
) -> Evaluation:
    """Score a model, or a folder of masks, against a manifest's labels. Classes match by name.

    A run that makes no masks has measures of its own, which its page of the docs describes.

    Args:
        manifest: A table's path, a `DataFrame` or a data set's folder, or a list of them.
        model: A run's folder, a list of them for their ensemble, or a loaded model. A
            registration's warped labels are scored.
        masks: Instead of a model, a folder of masks named `<case>.nii.gz`.
        output_dir: Where to write `scores.csv`, `summary.csv` and `report.html`, if anywhere.
        split: `train`, `val`, `test` or `all`. By default `test`, or all if no row is marked so.
            Subjects that the model was trained on are left out, unless this is `train` or `all`.
        judge: A separately trained model, for the scans that a `pseudo_healthy`,
            `harmonisation` or `counterfactual` model makes.
        modality: Score only the rows of this one, and take rows that name none to be of it.
        classes: What the masks' values mean, such as `lv=1 myo=2`, if not what the labels' do.
        tolerance_mm: For the surface Dice.
        dataset_dir: Where the manifest's relative paths start, if not at the manifest.
        device: For the model.
        overwrite: Whether existing outputs may be replaced.
        distributed: Under `torchrun`, share the scans out. Every rank must then call this.
        trust: Whether the runs may name any code, as for `load`.
    """
    if (model is None) == (masks is None):
        raise MedisentError("Give either a model (--model) or a folder of masks (--masks).")
    if classes and masks is None:
        raise MedisentError(
            "--classes describes a folder of masks, and a model knows its own classes. Leave "
            "--classes out."
        )
    if judge is not None and model is None:
        raise MedisentError(
            "--judge scores synthetic scans, so it needs a --model that makes scans."
        )
    rows = read_manifest(manifest, dataset_dir)
    request = partial(
        EvaluationRequest,
        rows=rows,
        output_dir=None if output_dir is None else Path(output_dir).expanduser(),
        overwrite=overwrite,
        tolerance_mm=tolerance_mm,
        ranks=join() if distributed else ALONE,
    )
    if model is None:
        rows = rows_of_masks(rows, path := Path(masks or "").expanduser(), modality)
        folder = MaskFolder(path, classes, rows)
        inputs = of_modality(inputs_of_rows(rows, None, split), modality)
        result = score_masks(
            request(inputs, scored=f"the masks in {folder.folder.resolve().name}"),
            folder.predict,
            [CardiacAgreement()],
        )
    else:
        from medisent.evaluation.unseen import unseen  # a folder of masks needs no torch
        from medisent.inference.loading import loaded

        model = loaded(model, device, trust=trust)
        inputs, notices = unseen(model.inputs(rows, split, modality), model.cohorts, split)
        if model.members:
            notices.append(
                f"These are the scores of one ensemble of {len(model.members)} models. To score "
                "models against each other, use `medisent compare`."
            )
            logger.info(notices[-1])
        judge = judge and loaded(judge, device, trust=trust)
        result = evaluate_model(
            model, request(inputs, judge=judge, notices=model.notices + notices)
        )
    if result.failures:
        message = f"{len(result.failures)} cases could not be scored, and count in no mean."
        warnings.warn(message, MedisentWarning, stacklevel=2)
    return result
