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
from torch import Tensor, nn

from medisent.data.cutting import cut_mirrored
from medisent.data.grid import NetworkGrid, normalise
from medisent.data.loading import RowReader
from medisent.data.orientation import Orientation
from medisent.data.swatches import THRESHOLD
from medisent.engine.ranks import ALONE
from medisent.errors import ManifestError
from medisent.evaluation.findings import Findings, thinned
from medisent.evaluation.readers import fit_reader
from medisent.io.volume import Volume
from medisent.losses.texture import band_energies
from medisent.metrics.segmentation import dice
from medisent.networks.critics import domain_critic
from medisent.networks.midnet import code_maps
from medisent.reports.changes import change_of, changes_block
from medisent.tasks.harmoniser import Harmoniser
from medisent.tasks.inputs import Input
from medisent.tasks.model import Model
from medisent.tasks.outcome import for_each, refuse_if_all_failed
from medisent.tasks.segmenter import Segmenter
from medisent.tasks.transforms import load_scan

VERSIONS = ("original", "outline", "histogram matching", "harmonised")
#: The slices of each scan that the probes see, their size, and the most scans of either part.
SLICES, SIZE, MOST_SCANS = 10, (64, 64), 200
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
    """Each version is normalised anew, or the units alone would give the site away."""
    data = model.settings.data
    image = NetworkGrid.of(volume, data.spacing_mm or ()).image([volume], data).numpy()
    places = np.unique((np.linspace(0.2, 0.8, SLICES) * image.shape[3]).astype(int))
    middle = [n // 2 for n in image.shape[1:3]]
    return torch.tensor(np.stack([cut_mirrored(image, [*middle, at], SIZE) for at in places]))


def _features(slices: Tensor) -> np.ndarray:
    values, bands = slices.flatten(1), band_energies(slices).flatten(2)
    counts = torch.stack([own.histc(20, 0, 1) / len(own) for own in values]).sqrt()
    texture = (bands.quantile(torch.tensor([0.25, 0.5, 0.75, 0.95]), 2) + 1e-3).log()
    return torch.cat([counts, texture.movedim(1, 0).flatten(1)], 1).numpy()


def _linear(slices: Tensor, sites: Tensor) -> Callable[[Tensor], np.ndarray]:
    classifier = LogisticRegression(C=0.1, class_weight="balanced", max_iter=1000)
    fitted = make_pipeline(StandardScaler(), classifier).fit(_features(slices), sites.numpy())
    return lambda others: fitted.predict(_features(others))


def _network(slices: Tensor, sites: Tensor) -> Callable[[Tensor], np.ndarray]:
    def loss(network: nn.Module, chosen: Tensor) -> Tensor:
        x, y = torch.randint(SIZE[0] // 4 + 1, (2,)).tolist()
        crops = slices[chosen, :, x : x + SIZE[0] * 3 // 4, y : y + SIZE[1] * 3 // 4]
        return nn.functional.cross_entropy(network(crops), sites[chosen])

    def build() -> nn.Module:
        return code_maps(2, 1, [16, 24], 32).append(domain_critic(32, int(sites.max()) + 1))

    read = fit_reader(build, loss, 1 / sites.bincount()[sites], "Learning the sites")
    return lambda others: read(others).argmax(1).numpy()


def _dice(judge: Segmenter, own: Input, volume: Volume, reader: RowReader) -> float:
    label, mask = reader.label(own.row).array, judge.segment(volume, modality=own.row.modality)
    shared = [name for name in own.row.classes if name in judge.classes]
    if not shared:
        raise ManifestError("The judge has none of this row's `classes`. Give another --judge.")
    pairs = ((mask.array == judge.classes[n], np.isin(label, own.row.classes[n])) for n in shared)
    return float(pd.Series([dice(*pair) for pair in pairs]).mean())


def assess(
    model: Harmoniser, inputs: Sequence[Input], others: Sequence[Input], judge: Model | None
) -> Findings:
    """Harmonise to the default site. Probes learn from `others`, and are tested on `inputs`."""
    segmenter, reader, data = (
        judge.needs(Segmenter) if judge else None,
        RowReader(),
        model.settings.data,
    )
    site, inputs, others = (
        model.site(None),
        thinned(inputs, MOST_SCANS),
        thinned(others, MOST_SCANS),
    )
    domains = sorted({own.row.domain for own in inputs} & {own.row.domain for own in others} - {""})
    if len(domains) < 2:
        raise ManifestError(
            "A site classifier needs two domains that each have subjects to test, and others to "
            "learn from. Give the whole manifest, with its `domain` and `split` columns."
        )

    def normalised(own: Input) -> Volume:
        return replace(
            volume := load_scan(own.read(reader)[0]).at(0), array=normalise(volume.array, data)
        )

    wanted: dict[str, np.ndarray] = {}
    for modality in {own.row.modality for own in inputs}:
        alike = [own for own in others if own.row.modality == modality]
        chosen = [own for own in alike if own.row.domain == site] or alike or list(inputs)
        wanted[modality] = np.mean([tissue_quantiles(normalised(own).array) for own in chosen], 0)
    tested, shown = {own.row.case for own in inputs}, {own.row.case for own in thinned(inputs, 8)}

    def work(own: Input) -> tuple[list[Tensor], list[float], Any]:
        volume, plain = load_scan(own.read(reader)[0]).at(0), normalised(own)
        matched = replace(plain, array=match_histogram(plain.array, wanted[own.row.modality]))
        turned = Orientation.of(plain)
        shape = replace(plain, array=turned.undo(outline(turned.apply(plain.array))))
        versions = volume, shape, matched, model.harmonise(volume, site, modality=own.row.modality)
        overlaps = [np.nan] * len(VERSIONS)
        if segmenter and own.row.label and own.row.case in tested:
            overlaps = [
                np.nan if v is shape else _dice(segmenter, own, v, reader) for v in versions
            ]
        name = f"{own.row.case}\n{own.row.domain}"
        picture = (
            change_of(name, volume, versions[-1], rescaled=True) if own.row.case in shown else None
        )
        return [_slices(model, version) for version in versions], overlaps, picture

    results, failures = for_each([*inputs, *others], work, "Harmonising", ALONE)
    refuse_if_all_failed({k: v for k, v in failures.items() if k in tested}, len(inputs))
    records = []
    for modality in sorted(wanted):
        test, fit = (
            [
                o.row
                for o in part
                if o.row.case in results and o.row.modality == modality and o.row.domain in domains
            ]
            for part in (inputs, others)
        )
        if not test or len({row.domain for row in fit}) < 2:
            continue
        for index, version in enumerate(VERSIONS):
            slices = [results[row.case][0][index] for row in fit]
            sites = torch.tensor([domains.index(row.domain) for row in fit])
            given = torch.cat(slices), sites.repeat_interleave(torch.tensor(list(map(len, slices))))
            probes = {"linear": _linear(*given), "network": _network(*given)}
            for row in test:
                own, overlaps, _ = results[row.case]
                hits = {
                    k: (p(own[index]) == domains.index(row.domain)).mean()
                    for k, p in probes.items()
                }
                about = {
                    name: getattr(row, name) for name in ("case", "subject", "domain", "modality")
                }
                records.append(about | {"scans": version} | hits | {"dice": overlaps[index]})
    if not records:
        raise ManifestError("No modality has scans of two domains. Check those two columns.")
    scores = pd.DataFrame(records)
    summary = _summary(scores)
    last = summary[summary["scans"] == VERSIONS[-1]]
    headline = {
        f"{k} margin removed": f"{last[f'{k}_removed'].mean():.0%}" for k in ("linear", "network")
    }
    pictures = [own for _, _, own in results.values() if own]
    return Findings(
        scores, summary, failures, TEXT, [changes_block(pictures)], {"site": site} | headline
    )


def _summary(scores: pd.DataFrame) -> pd.DataFrame:
    keys, probes = ["modality", "scans"], ["linear", "network"]
    by_site = scores.groupby([*keys, "domain"], sort=False)[probes].mean().groupby(keys, sort=False)
    table = by_site.mean().assign(chance=1 / by_site.size())
    for probe in probes:
        margin = table[probe] - table["chance"]
        first = margin.groupby("modality").transform("first")
        table[f"{probe}_removed"] = 1 - margin / first.where(first > 0)
    return table.assign(dice=scores.groupby(keys, sort=False)["dice"].mean()).reset_index()
