"""Scoring pseudo-healthy images, beside a copy, classical fills and real lesion-free slices."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage

from medisent.apps.pseudo_healthy import realism
from medisent.apps.pseudo_healthy.inpainting_baselines import biharmonic_fill, mean_fill
from medisent.apps.pseudo_healthy.model import PseudoHealthyModel
from medisent.apps.pseudo_healthy.report import (
    HEADINGS,
    SynthesisView,
    synthesis_blocks,
    synthesis_view,
)
from medisent.apps.pseudo_healthy.symmetry import find_reflection
from medisent.apps.segmentation.evaluation import evaluate as evaluate_masks
from medisent.apps.segmentation.model import Segmenter
from medisent.data.grid import intensity_scale
from medisent.data.loading import RowReader
from medisent.data.manifests.classes import to_indices
from medisent.data.manifests.manifest import Row
from medisent.data.orientation import Orientation
from medisent.errors import RunError
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.evaluation.scoring import Supplement, best_to_worst
from medisent.inference.inputs import Input
from medisent.inference.model import Model
from medisent.io.volume import Volume
from medisent.metrics.similarity import slice_ssim
from medisent.progress import track
from medisent.reports.page import Block

OURS, COPY, INPAINTED, REAL = "pseudo-healthy", "copy", "inpainting", "real lesion-free slices"
UNDEFORMED = "pseudo-healthy, no deformation"
KINDS = OURS, UNDEFORMED, COPY, "mean fill", INPAINTED, REAL
#: The most scans that the edge classifier learns from.
MAX_SCANS = 80
#: The fewest voxels of a slice's filled region whose texture is compared.
LEAST_VOXELS = 20


class SynthesisScores(NamedTuple):
    """The scores of each kind of image, and `leakage`: the share of the lesion reconstructed."""

    table: pd.DataFrame
    leakage: dict[str, float]
    views: list[SynthesisView]


class _Scan(NamedTuple):
    """A scan with its slice axis last, and its true lesion."""

    volume: Volume
    orientation: Orientation
    image: np.ndarray
    lesion: np.ndarray
    zero: float
    unit: float

    @classmethod
    def read(cls, row: Row, model: PseudoHealthyModel, reader: RowReader) -> "_Scan":
        volume, label = reader.channels(row)[0].at(0), reader.label(row).array
        if row.classes:
            label = to_indices(label, row.classes, [n for n in model.classes if n in row.classes])
        orientation = Orientation.of(volume)
        image = orientation.apply(volume.array).astype(np.float32)
        scale = intensity_scale(
            image, model.settings.data.model_copy(update={"normalisation": "percentile"})
        )
        return cls(volume, orientation, image, orientation.apply(label > 0), *scale)

    @property
    def sick(self) -> np.ndarray:
        return self.lesion.sum((0, 1)) > 0

    @property
    def well(self) -> np.ndarray:
        """The lesion-free slices that hold enough tissue not to be told by their size alone."""
        areas = (self.scaled(self.image) > 0.1).sum((0, 1))
        return ~self.sick & (areas > 0.5 * areas.max())

    @property
    def value_range(self) -> float:
        low, high = float(self.image.min()), float(self.image.max())
        whole = np.array_equal(self.image, self.image.round())
        return 255.0 if whole and low >= 0 and high <= 255 else high - low

    def scaled(self, image: np.ndarray) -> np.ndarray:
        return (image - self.zero) / self.unit

    def as_volume(self, image: np.ndarray) -> Volume:
        return replace(self.volume, array=self.orientation.undo(image))


def evaluate(model: PseudoHealthyModel, request: EvaluationRequest) -> Evaluation:
    """Score the lesions' masks, and the images without them."""
    return evaluate_masks(model, request, SynthesisQuality(model, request))


class SynthesisQuality(Supplement):
    """Scores the pseudo-healthy images as well as the lesion masks."""

    LEADS = True

    def __init__(self, model: PseudoHealthyModel, request: EvaluationRequest) -> None:
        self.model, self.rows, self.judge = model, request.rows, check_judge(model, request.judge)

    def complete(
        self, result: Evaluation, scans: Sequence[Input], observed: Sequence[None]
    ) -> Evaluation:
        """Fill in `synthesis` and `leakage`."""
        shown = best_to_worst(result.scores)
        self.scores = score_synthesis(
            self.model, scans, judge=self.judge, others=self.rows, shown=shown
        )
        return replace(result, synthesis=self.scores.table, leakage=self.scores.leakage)

    def blocks(self, result: Evaluation) -> list[Block]:
        """Return the table and the pictures."""
        return synthesis_blocks(*self.scores)


def check_judge(model: PseudoHealthyModel, judge: Model | None) -> Segmenter | None:
    """Refuse a judge that cannot be fair."""
    if judge is None:
        return None
    if isinstance(judge, PseudoHealthyModel):
        raise RunError(
            "The --judge model must be trained apart from any generator. Give a unet run."
        )
    if not set(judge.classes) & set(model.classes) or len(judge.channels or [0]) > 1:
        raise RunError(
            f"The --judge model must segment {' or '.join(model.classes)} from a single channel. "
            "Train that model on the same manifest."
        )
    return judge.needs(Segmenter)


class _Tally:
    """Gathers each measure's values, slice by slice, for each kind of image."""

    def __init__(
        self,
        model: PseudoHealthyModel,
        judge: Segmenter | None,
        healthy_edges: Callable[[np.ndarray], np.ndarray] | None,
    ) -> None:
        self.model, self.judge, self.healthy_edges = model, judge, healthy_edges
        self.values: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.textures: dict[str, dict[object, list[np.ndarray]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self.rebuilt = np.zeros(3)

    def add(self, row: Row, scan: _Scan, title: str) -> SynthesisView:
        result, turn = self.model.pseudo_healthy(scan.volume), scan.orientation.apply
        region = turn(result.region)
        images = {
            OURS: turn(result.image.array),
            UNDEFORMED: turn(result.undeformed.array),
            COPY: scan.image,
            "mean fill": mean_fill(scan.image, region),
            INPAINTED: biharmonic_fill(scan.image, region),
        }
        for name, image in images.items():
            self._add_slices(name, image, scan)
        self._add_textures(images, region, scan, row.person)
        removed = (scan.image - images[UNDEFORMED]) * scan.lesion / scan.unit
        for index, mask in enumerate((result.lesion.array, 0 * result.lesion.array)):
            again = self.model.paint(
                result.undeformed, replace(result.lesion, array=mask), confined=False
            )
            self.rebuilt[index] += (
                (turn(again.array) - images[UNDEFORMED]) * removed
            ).sum() / scan.unit
        self.rebuilt[2] += (removed**2).sum()
        scored = map(scan.orientation.undo, (scan.lesion, images[INPAINTED]))
        return synthesis_view(title, scan.volume, result.image.array, result.lesion.array, *scored)

    def _add_slices(self, name: str, image: np.ndarray, scan: _Scan) -> None:
        sick, outside = scan.sick, ~scan.lesion
        similarity = slice_ssim(image * outside, scan.image * outside, scan.value_range)
        self.values[name, "identity"] += similarity[sick].tolist()
        self.values[name, "lesion_free_ssim"] += similarity[~sick].tolist()
        if self.judge:
            values = [v for n, v in self.judge.classes.items() if n in self.model.classes]
            found = np.isin(self.judge.segment(scan.as_volume(image)).array, values)
            counts = scan.orientation.apply(found).sum((0, 1))
            self.values[name, "found"] += counts[sick].tolist()
            if name == COPY:
                self.values[REAL, "found"] += counts[~sick].tolist()
        for kind, chosen in [(name, sick), *[(REAL, scan.well)] * (name == COPY)]:
            if self.healthy_edges and chosen.any():
                edges = realism.edge_maps(scan.scaled(image[..., chosen]))
                self.values[kind, "deformation_correction"] += self.healthy_edges(edges).tolist()

    def _add_textures(
        self, images: dict[str, np.ndarray], region: np.ndarray, scan: _Scan, person: object
    ) -> None:
        """Compare the filled voxels with the mirrored side, where that side is healthy tissue."""
        reflection = find_reflection(scan.image)
        abnormal = ndimage.maximum_filter(region | scan.lesion, (5, 5, 1))
        inside = ndimage.minimum_filter(region, (5, 5, 1)) & scan.sick
        inside &= reflection.apply(~abnormal & (scan.scaled(scan.image) > 0.1)) > 0.99
        textures = {name: realism.texture(scan.scaled(image)) for name, image in images.items()}
        other = np.stack(
            [reflection.apply(band) for band in np.moveaxis(textures[COPY], -1, 0)], -1
        )
        other, well = other.clip(min=1e-4), np.flatnonzero(scan.well)
        for z in np.flatnonzero(inside.sum((0, 1)) >= LEAST_VOXELS):
            places = [(name, texture, z) for name, texture in textures.items()]
            places += [(REAL, textures[COPY], n) for n in well[np.argsort(abs(well - z))[:1]]]
            for name, texture, number in places:
                pair = np.stack([side[:, :, number][inside[..., z]] for side in (texture, other)])
                self.values[name, "texture_error"].append(realism.texture_error(*pair))
                self.textures[name][person].append(pair[:, ::4])

    def table(self) -> pd.DataFrame:
        means = {key: float(np.mean(values)) for key, values in self.values.items() if values}
        rows: list[dict[str, Any]] = []
        for name in KINDS:
            row: dict[str, Any] = {key: means.get((name, key), np.nan) for key in HEADINGS}
            if means.get((COPY, "found")):
                row["healthiness"] = 1 - means.get((name, "found"), np.nan) / means[COPY, "found"]
            pairs = [np.concatenate(samples, 1) for samples in self.textures[name].values()]
            row["told_from_tissue"] = realism.told_apart(
                [p[0] for p in pairs], [p[1] for p in pairs]
            )
            rows.append(row | {"image": name})
        return pd.DataFrame(rows)


def _edge_classifier(
    model: PseudoHealthyModel, rows: Sequence[Row], reader: RowReader
) -> Callable[[np.ndarray], np.ndarray] | None:
    pools: tuple[list[np.ndarray], ...] = [], []
    for row in track(rows[:: len(rows) // MAX_SCANS + 1], "Finding edges"):
        scan = _Scan.read(row, model, reader)
        edges = realism.edge_maps(scan.scaled(scan.image))
        for pool, chosen in zip(pools, (scan.well, scan.sick), strict=True):
            pool.extend(edges[chosen])
    return realism.train_edge_classifier(*map(np.array, pools)) if all(pools) else None


def score_synthesis(
    model: PseudoHealthyModel,
    inputs: Sequence[Input],
    *,
    judge: Segmenter | None,
    others: Sequence[Row],
    shown: dict[str, str],
) -> SynthesisScores:
    """Score the labelled scans.

    Args:
        model: The run.
        inputs: The scans.
        judge: Without it, there is no healthiness.
        others: Rows of the manifest. The edge classifier learns from other subjects' among them.
        shown: The title of each case to draw.
    """
    reader, people = RowReader(), {scan.row.person for scan in inputs}
    modalities = {scan.row.modality for scan in inputs}
    others = [r for r in others if r.label and r.person not in people and r.modality in modalities]
    tally, views = _Tally(model, judge, _edge_classifier(model, others, reader)), {}
    for row in track([scan.row for scan in inputs], "Scoring the synthesis"):
        view = tally.add(row, _Scan.read(row, model, reader), shown.get(row.case, ""))
        if row.case in shown:
            views[row.case] = view
    shares = tally.rebuilt[:2] / (tally.rebuilt[2] or np.nan)
    leakage = dict(zip(("with_mask", "without_mask"), shares.tolist(), strict=True))
    return SynthesisScores(tally.table(), leakage, [views[case] for case in shown])
