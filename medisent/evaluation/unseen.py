"""Keeping the subjects that a model was trained on out of its scores."""

import logging
from collections.abc import Sequence

from medisent.data.loading import RowReader
from medisent.errors import ManifestError
from medisent.inference.batch import noting_failure
from medisent.inference.inputs import Input
from medisent.io.volume import voxel_digest
from medisent.progress import map_in_threads
from medisent.runs.subjects import ROLES, Cohort

logger = logging.getLogger(__name__)

#: The splits that ask for training subjects by their name.
ASKING = ("train", "training", "all")


def unseen(
    inputs: Sequence[Input], cohorts: Sequence[Cohort], split: str | None
) -> tuple[list[Input], list[str]]:
    """Return the scans that the model was not trained on, and notices about any others."""
    trained, validated = _seen(inputs, cohorts)
    total, notices = len({scan.row.person for scan in inputs}), []
    if trained and str(split).strip().lower() in ASKING:
        notices.append(
            f"The model was trained on {len(trained)} of these {total} subjects, so the scores "
            "are higher than they will be on new ones."
        )
    elif trained:
        remedy = (
            "--split all scores those subjects too. If they are other people with the same ids, "
            "give them another `domain`."
        )
        if len(trained) == total:
            raise ManifestError(
                f"The model was trained on all {total} of these subjects. Give a manifest of "
                f"other subjects. {remedy}"
            )
        inputs = [scan for scan in inputs if scan.row.person not in trained]
        notices.append(
            f"Left out {len(trained)} of {total} subjects, since the model was trained on them. "
            + remedy
        )
    if validated := validated - trained:
        notices.append(
            f"{len(validated)} of the scored subjects validated the model and helped to choose "
            "its weights, so their scores are not an independent test."
        )
    for notice in notices:
        logger.warning(notice)
    return list(inputs), notices


def _seen(inputs: Sequence[Input], cohorts: Sequence[Cohort]) -> list[set[tuple[int, str]]]:
    """Return the training subjects and the validation subjects, matched by id or by voxels."""
    reader = RowReader()

    def digests(scan: Input) -> list[str]:
        with noting_failure(scan.row.case, {}):  # scoring lists those that cannot be read
            return list(map(voxel_digest, scan.read(reader))) if cohorts else []
        return []

    scans = list(zip(inputs, map_in_threads(digests, inputs, "Checking scans"), strict=True))
    return [
        {
            scan.row.person
            for scan, voxels in scans
            if any(cohort.holds(role, scan.row, voxels) for cohort in cohorts)
        }
        for role in ROLES
    ]
