"""Which subjects to label next: those that a model doubts, and that are unlike the labelled."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from medisent.apps.segmentation.doubt import EXPECTED
from medisent.apps.segmentation.model import Segmenter
from medisent.data.grid import normalise
from medisent.data.loading import RowReader, first_channel
from medisent.data.manifest import Row
from medisent.data.orientation import Orientation
from medisent.engine.ranks import ALONE
from medisent.errors import ManifestError, SettingsError
from medisent.io.volume import voxel_ml
from medisent.tasks.batch import Failures, for_each, refuse_if_all_failed
from medisent.tasks.inputs import Input


class Traits(NamedTuple):
    """What a model's own mask says of a scan.

    Attributes:
        anatomy: For each class, the logs of its volume and of its number of slices.
        style: For the background and each class, the mean and the deviation of its intensities.
    """

    expected_dice: float
    anatomy: np.ndarray
    style: np.ndarray


def suggest(model: Segmenter, rows: Sequence[Row], count: int) -> tuple[pd.DataFrame, Failures]:
    """Return so many subjects that have no label, the most useful first; and the failed scans."""
    if not model.options.flags:
        raise SettingsError("The expected Dice needs model.flags. Add --set model.flags=true.")
    rows = [row for row in rows if row.split in ("train", "")]
    labelled = {row.person for row in rows if row.label}
    if not 1 <= count <= (left := len({row.person for row in rows} - labelled)):
        raise ManifestError(
            f"{count} subjects were asked for, but {left} have no label and are not marked val or "
            "test. Add rows with an empty `label`, or change -n."
        )
    inputs, reader = model.inputs(rows, "all", None), RowReader(model.series)
    traits, failures = for_each(inputs, lambda s: traits_of(model, s, reader), "Looking", ALONE)
    refuse_if_all_failed(failures, len(inputs))
    scans, subjects = defaultdict(list), {row.person: row for row in rows}
    for scan in inputs:
        if scan.row.case in traits:
            scans[scan.row.person].append(traits[scan.row.case])
    of_people = [Traits(*map(_mean, zip(*each, strict=True))) for each in scans.values()]
    table = rank(of_people, np.array([person in labelled for person in scans]), count)
    chosen = [subjects[list(scans)[index]] for index in table.index]
    table.insert(0, "subject", [row.subject for row in chosen])
    table.insert(1, "domain", [row.domain for row in chosen])
    return table.reset_index(drop=True), failures


def traits_of(model: Segmenter, scan: Input, reader: RowReader) -> Traits:
    """Segment a scan, or a cine's first frame. Labels are not read, so all are judged alike."""
    channels = [volume.at(0) for volume in scan.read(reader)]
    mask = model.segment(channels, modality=scan.row.modality)
    image = normalise(first_channel(channels).array, model.settings.data.of_channel(0))
    anatomy, style = [], []
    for value in (0, *model.classes.values()):
        region = mask.array == value
        style += [image[region].mean(), image[region].std()] if region.any() else [np.nan] * 2
        if value:
            slices = Orientation.of(mask).apply(region).any((0, 1)).sum()
            anatomy += [np.log1p(region.sum() * voxel_ml(mask)), np.log1p(slices)]
    return Traits(mask.checks[EXPECTED], np.array(anatomy), np.array(style))


def rank(people: Sequence[Traits], is_labelled: np.ndarray, count: int) -> pd.DataFrame:
    """Choose one at a time, and count it as labelled for the next, so that the choices differ.

    The score is the rank of the doubt, plus that of the distance to the nearest labelled one.
    """
    expected = np.array([person.expected_dice for person in people])
    doubt = 1 - np.nan_to_num(expected, nan=0.0)  # an empty mask may have missed everything
    anatomy, style = (_distances([person[part] for person in people]) for part in (1, 2))
    known, chosen = is_labelled.copy(), {}
    for _ in range(min(count, int((~known).sum()))):
        free = np.flatnonzero(~known)
        novelty = (anatomy + style)[free][:, known].min(1, initial=np.inf)
        best = free[np.argmax(rankdata(doubt[free]) + rankdata(novelty))]
        nearest = (
            apart[best, known].min() if known.any() else np.nan for apart in (anatomy, style)
        )
        chosen[best], known[best] = (expected[best], *nearest), True
    columns = [EXPECTED, "anatomy_distance", "style_distance"]
    return pd.DataFrame.from_dict(chosen, "index", columns=columns)


def _mean(values: Sequence[Any]) -> Any:
    return np.ma.masked_invalid(np.array(values, float)).mean(0, keepdims=True).filled(np.nan)[0]


def _distances(features: Sequence[Any]) -> np.ndarray:
    """Return each pair's, as the root mean square over the features, in their deviations."""
    table = pd.DataFrame(np.array(features))
    standard = ((table - table.mean()) / table.std()).fillna(0).to_numpy()
    return cdist(standard, standard) / np.sqrt(table.shape[1])
