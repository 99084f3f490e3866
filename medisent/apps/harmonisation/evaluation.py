"""Scoring a `harmonisation` run: can a fresh classifier still name the site, and do masks stay?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from medisent.apps.harmonisation.model import HarmonisationModel
from medisent.apps.harmonisation.sampler import THRESHOLD
from medisent.data.cutting import cut_mirrored
from medisent.data.grid import NetworkGrid, normalise
from medisent.data.loading import RowReader
from medisent.data.orientation import Orientation
from medisent.engine.ranks import ALONE
from medisent.errors import ManifestError
from medisent.evaluation.findings import Findings, publish
from medisent.evaluation.readers import fit_domain_reader
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.inference.batch import for_each, refuse_if_all_failed
from medisent.inference.inputs import Input, thinned
from medisent.inference.model import Model
from medisent.inference.transforms import load_scan
from medisent.io.volume import Volume
from medisent.losses.texture import band_energies
from medisent.metrics.segmentation import dice
from medisent.reports.changes import change_of, changes_block

VERSIONS = ("original", "outline", "histogram matching", "harmonised")
#: The slices of each scan that the classifiers see, their size, and the most scans of a split.
SLICES, SIZE, MOST_SCANS = 10, (64, 64), 200
IDENTITY = ("case", "subject", "domain", "modality")
QUANTILES = np.linspace(0, 1, 101)
TEXT = (
    "Two classifiers learn the site afresh from each version of the other subjects' scans: a "
    "linear one on histograms and texture, and a network. Their accuracy is over slices, with each "
    "site counting alike. `removed` is the share of the margin over chance that is gone. "
    "`outline` is the body's silhouette: what that gives away, no change of contrast can hide."
)


def tissue_quantiles(image: np.ndarray) -> np.ndarray:
    """Return the percentiles of a normalised scan, without its air."""
    return np.quantile(image[image >= min(THRESHOLD, image.max())], QUANTILES)


def match_histogram(image: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Give a normalised scan's tissue these percentiles."""
    return np.interp(image, [0, *tissue_quantiles(image)], [0, *wanted]).astype(np.float32)


def outline(image: np.ndarray) -> np.ndarray:
    """Return the silhouette of a normalised, oriented scan, slice by slice."""
    in_plane = np.zeros((3, 3, 3), bool)
    in_plane[..., 1] = ndimage.generate_binary_structure(2, 1)
    return ndimage.binary_fill_holes(image >= THRESHOLD, in_plane).astype(np.float32)


def _slices(model: Model, volume: Volume) -> Tensor:
    """Return slices of a scan for the site classifier.

    Each version is normalised anew, or the units alone would give the site away.
    """
    data = model.settings.data
    image = NetworkGrid.of(volume, data.spacing_mm or ()).image([volume], data).numpy()
    places = np.unique((np.linspace(0.2, 0.8, SLICES) * image.shape[3]).astype(int))
    middle = [n // 2 for n in image.shape[1:3]]
    return torch.tensor(np.stack([cut_mirrored(image, [*middle, at], SIZE) for at in places]))


def _features(slices: Tensor) -> np.ndarray:
    values, bands = slices.flatten(1), band_energies(slices).flatten(2)
    counts = torch.stack([of_slice.histc(20, 0, 1) / len(of_slice) for of_slice in values]).sqrt()
    texture = (bands.quantile(torch.tensor([0.25, 0.5, 0.75, 0.95]), 2) + 1e-3).log()
    return torch.cat([counts, texture.movedim(1, 0).flatten(1)], 1).numpy()


def _linear(slices: Tensor, sites: Tensor) -> Callable[[Tensor], np.ndarray]:
    classifier = LogisticRegression(C=0.1, class_weight="balanced", max_iter=1000)
    fitted = make_pipeline(StandardScaler(), classifier).fit(_features(slices), sites.numpy())
    return lambda others: fitted.predict(_features(others))


def _dice(judge: Model, scan: Input, volume: Volume, reader: RowReader) -> float:
    label, mask = reader.label(scan.row).array, judge.segment(volume, modality=scan.row.modality)
    shared = [name for name in scan.row.classes if name in judge.classes]
    if not shared:
        raise ManifestError("The judge has none of this row's `classes`. Give another --judge.")
    pairs = ((mask.array == judge.classes[n], np.isin(label, scan.row.classes[n])) for n in shared)
    return float(pd.Series([dice(*pair) for pair in pairs]).mean())


def evaluate(model: HarmonisationModel, request: EvaluationRequest) -> Evaluation:
    """Run `assess`, and write its tables and report."""
    return publish(model, request, assess)


def assess(
    model: HarmonisationModel, inputs: Sequence[Input], others: Sequence[Input], judge: Model | None
) -> Findings:
    """Harmonise to the default site. Classifiers learn from `others`, and test `inputs`."""
    segmenter = judge and judge.needs_to("segment")
    reader, data, site = RowReader(), model.settings.data, model.site(None)
    inputs, others = thinned(inputs, MOST_SCANS), thinned(others, MOST_SCANS)
    domains = sorted(
        {scan.row.domain for scan in inputs} & {scan.row.domain for scan in others} - {""}
    )
    if len(domains) < 2:
        raise ManifestError(
            "A site classifier needs two domains that each have subjects to test, and others to "
            "learn from. Give the whole manifest, with its `domain` and `split` columns."
        )

    def normalised(scan: Input) -> Volume:
        volume = load_scan(scan.read(reader)[0]).at(0)
        return replace(volume, array=normalise(volume.array, data))

    wanted: dict[str, np.ndarray] = {}
    for modality in {scan.row.modality for scan in inputs}:
        alike = [scan for scan in others if scan.row.modality == modality]
        chosen = [scan for scan in alike if scan.row.domain == site] or alike or list(inputs)
        wanted[modality] = np.mean([tissue_quantiles(normalised(scan).array) for scan in chosen], 0)
    tested = {scan.row.case for scan in inputs}
    shown = {scan.row.case for scan in thinned(inputs, 8)}

    def work(scan: Input) -> tuple[list[Tensor], list[float], Any]:
        volume, plain = load_scan(scan.read(reader)[0]).at(0), normalised(scan)
        matched = replace(plain, array=match_histogram(plain.array, wanted[scan.row.modality]))
        turned = Orientation.of(plain)
        shape = replace(plain, array=turned.undo(outline(turned.apply(plain.array))))
        harmonised = model.rendered(volume, model.look(site, scan.row.modality), scan.row.domain)
        versions = volume, shape, matched, harmonised
        overlaps = [np.nan] * len(VERSIONS)
        if segmenter and scan.row.label and scan.row.case in tested:
            overlaps = [
                np.nan if v is shape else _dice(segmenter, scan, v, reader) for v in versions
            ]
        name = f"{scan.row.case}\n{scan.row.domain}"
        picture = (
            change_of(name, volume, versions[-1], rescaled=True) if scan.row.case in shown else None
        )
        return [_slices(model, version) for version in versions], overlaps, picture

    results, failures = for_each([*inputs, *others], work, "Harmonising", ALONE)
    refuse_if_all_failed({k: v for k, v in failures.items() if k in tested}, len(inputs))
    done = [scan.row for scan in (*inputs, *others) if scan.row.case in results]
    usable, records = [row for row in done if row.domain in domains], []
    for modality in sorted(wanted):
        rows = [row for row in usable if row.modality == modality]
        test = [row for row in rows if row.case in tested]
        fit = [row for row in rows if row.case not in tested]
        if not test or len({row.domain for row in fit}) < 2:
            continue
        for index, version in enumerate(VERSIONS):
            slices = [results[row.case][0][index] for row in fit]
            sites = torch.tensor([domains.index(row.domain) for row in fit])
            given = torch.cat(slices), sites.repeat_interleave(torch.tensor(list(map(len, slices))))
            classifiers = {"linear": _linear(*given), "network": fit_domain_reader(*given)}
            for row in test:
                version_slices, overlaps, _ = results[row.case]
                hits = {
                    name: (classify(version_slices[index]) == domains.index(row.domain)).mean()
                    for name, classify in classifiers.items()
                }
                about = {key: getattr(row, key) for key in IDENTITY}
                records.append(about | {"scans": version} | hits | {"dice": overlaps[index]})
    if not records:
        raise ManifestError(
            "No modality has scans of two domains. Check the manifest's `modality` and `domain` "
            "columns."
        )
    scores = pd.DataFrame(records)
    summary = _summary(scores)
    last = summary[summary["scans"] == VERSIONS[-1]]
    headline = {
        f"{k} margin removed": f"{last[f'{k}_removed'].mean():.0%}" for k in ("linear", "network")
    }
    pictures = [change for _, _, change in results.values() if change]
    return Findings(
        scores, summary, failures, TEXT, [changes_block(pictures)], {"site": site} | headline
    )


def _summary(scores: pd.DataFrame) -> pd.DataFrame:
    keys, classifiers = ["modality", "scans"], ["linear", "network"]
    accuracies = scores.groupby([*keys, "domain"], sort=False)[classifiers].mean()
    by_site = accuracies.groupby(keys, sort=False)
    table = by_site.mean().assign(chance=1 / by_site.size())
    for classifier in classifiers:
        margin = table[classifier] - table["chance"]
        first = margin.groupby("modality").transform("first")
        table[f"{classifier}_removed"] = 1 - margin / first.where(first > 0)
    return table.assign(dice=scores.groupby(keys, sort=False)["dice"].mean()).reset_index()
