"""Scoring a `vae` or `infogan` run's code against a manifest's attributes, beside PCA and ICA."""

import pkgutil
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import PCA, FastICA
from torch import Tensor

from medisent import metrics
from medisent.apps.representation.model import RepresentationModel
from medisent.apps.representation.report import Walks, vector_blocks
from medisent.data.loading import RowReader
from medisent.data.manifests.attributes import attribute_names, cell, describe, with_volumes
from medisent.data.manifests.numbers import as_number
from medisent.engine.ranks import ALONE
from medisent.errors import ManifestError, MedisentError, MedisentWarning
from medisent.evaluation.findings import Findings, publish
from medisent.evaluation.patches import middle_slices
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.inference.batch import Failures, for_each, refuse_if_all_failed
from medisent.inference.inputs import Input, thinned
from medisent.metrics import factors
from medisent.metrics.similarity import psnr
from medisent.progress import track

#: The most scans that are read, and the most voxels of views that are kept of them.
MOST_SCANS, MOST_VOXELS = 5000, 50_000_000
#: An attribute is a factor, if this share of the scans gives it.
FILLED = 0.8
MODEL, NEIGHBOURS = "model", 5
TEXT = (
    "Each score is from 0 to 1, and higher is better. PCA and ICA have as many dimensions, and "
    "learn from the other subjects. Z-max needs scans that differ in one factor alone."
)


class Seen(NamedTuple):
    """Views, their codes, and the scan that each is from."""

    images: Tensor
    codes: Tensor
    inputs: list[Input]
    places: list[tuple[int, int]]


def read_views(model: RepresentationModel, inputs: Sequence[Input]) -> tuple[Seen, Failures]:
    """Return the views of some of the scans, and which could not be read."""
    reader, size = RowReader(), int(np.prod(model.options.size(model.settings.data)))
    inputs = thinned(inputs, min(MOST_SCANS, max(MOST_VOXELS // size, 50)))
    share = max(min(MOST_VOXELS // size, 2 * MOST_SCANS) // len(inputs), 1)

    def work(scan: Input) -> list[tuple[Tensor, Tensor, Input, tuple[int, int]]]:
        frames = model.views_of(scan, reader)
        images = torch.cat([frame.images for frame in frames])
        codes = torch.from_numpy(model.codes_of(frames))
        numbered = enumerate(frames, scan.row.frame or 0)
        places = [(number, at) for number, frame in numbered for at in frame.slices()]
        step = -(-len(places) // share)
        kept = range((len(places) - 1) % step // 2, len(places), step)
        return [(images[n].clone(), codes[n], scan, places[n]) for n in kept]

    results, failures = for_each(inputs, work, "Reading scans", ALONE)
    refuse_if_all_failed(failures, len(inputs))
    images, codes, owners, places = zip(
        *(view for scan_views in results.values() for view in scan_views), strict=True
    )
    return Seen(torch.stack(images), torch.stack(codes), list(owners), list(places)), failures


def known_factors(inputs: Sequence[Input]) -> pd.DataFrame:
    """Return each scan's attributes that can be factors, and its labelled classes' volumes."""
    rows = list({scan.row.case: scan.row for scan in inputs}.values())
    rows = with_volumes(
        rows, [f"{name}_ml" for name in {n: 0 for row in rows for n in row.classes}]
    )
    found = {}
    for name in attribute_names(rows, varied=True):
        for row in rows:
            as_number(cell(row, name))  # refuses one that could mean two numbers
        try:
            about = describe(name, rows)
        except ManifestError:  # such as notes and ids
            continue
        values = pd.Series({row.case: about.parse(cell(row, name)) for row in rows}, dtype=float)
        if len(about.levels) <= factors.MOST_CLASSES and values.notna().mean() >= FILLED:
            found[name] = values
    return pd.DataFrame(found, [row.case for row in rows]).loc[[scan.row.case for scan in inputs]]


def all_scores(codes: np.ndarray, known: np.ndarray, subjects: np.ndarray) -> dict[str, float]:
    """Return every score. One that these factors do not allow is NaN."""
    given, found = {"subjects": subjects}, dict[str, float]()
    plans: dict[str, dict[str, Any]] = {"mig": {}, "sap": {}, "dci": given, "modularity": {}}
    plans |= dict.fromkeys(("explicitness", "unibound", "z_diff", "z_min", "z_max"), given)
    plans["unconfoundedness"] = {}
    for name, options in plans.items():
        try:
            value = getattr(metrics, name)(codes, known, **options)
        except MedisentError:
            value = factors.DCI(*[np.nan] * 3) if name == "dci" else np.nan
        found |= (
            {f"dci_{k}": v for k, v in value._asdict().items()} if name == "dci" else {name: value}
        )
    return found


def _floors(fit: Tensor, test: Tensor, count: int) -> dict[str, tuple[np.ndarray, Tensor]]:
    """Return the codes of PCA and ICA, on a unit scale, and their reconstructions."""
    known, flat = (images.flatten(1).numpy() for images in (fit, test))
    pca = PCA(min(count, len(known) - 1, known.shape[1]), whiten=True, random_state=0).fit(known)
    rebuilt = torch.from_numpy(pca.inverse_transform(codes := pca.transform(flat))).view(test.shape)
    with warnings.catch_warnings(action="ignore"):  # that it has not converged
        ica = FastICA(whiten=False, random_state=0).fit(pca.transform(known))
    return {"PCA": (codes, rebuilt), "ICA": (ica.transform(codes), rebuilt)}


def _decoded(model: RepresentationModel, codes: np.ndarray) -> Tensor:
    batches = np.array_split(codes, len(codes) // 64 + 1)
    return torch.cat([torch.from_numpy(model.decode(batch)) for batch in batches])


def _generativeness(
    model: RepresentationModel, images: Tensor, codes: np.ndarray, known: np.ndarray
) -> float:
    """Score generativeness, reading a decoded image's factors from its nearest real images."""
    classes, flat = factors.checked(codes, known)[1], images.flatten(1)
    some = slice(None, None, len(codes) // 500 + 1)
    if len(codes[some]) < factors.FEWEST or not np.ptp(classes[some], axis=0).all():
        return np.nan

    def chances(moved: np.ndarray) -> list[np.ndarray]:
        distances = torch.cdist(_decoded(model, moved).flatten(1), flat)
        nearest = distances.topk(NEIGHBOURS, largest=False)[1].numpy()
        return [(of[nearest][..., None] == np.unique(of[some])).mean(1) for of in classes.T]

    return metrics.counterfactual_generativeness(codes[some], classes[some], chances)


def _walks(
    model: RepresentationModel, images: Tensor, codes: np.ndarray, rebuilt: Tensor | None
) -> Walks:
    spreads = codes.std(0)
    start = codes[np.square((codes - codes.mean(0)) / (spreads + 0.1)).sum(1).argmin()]
    walks = {}
    for dim in np.argsort(-spreads)[:12]:
        moved = np.tile(start, (9, 1))
        moved[:, dim] = np.quantile(codes[:, dim], np.linspace(0.02, 0.98, 9))
        nearest = np.square(moved[:, None] - codes).sum(2).argmin(1)
        drawn = images[nearest] if rebuilt is None else _decoded(model, moved)
        walks[model.outputs[dim]] = middle_slices(drawn)[:, 0]
    shown = slice(None, None, -(-len(images) // 9))
    again = None if rebuilt is None else middle_slices(rebuilt[shown])[:, 0]
    return Walks(middle_slices(images[shown])[:, 0], again, walks)


def evaluate(model: RepresentationModel, request: EvaluationRequest) -> Evaluation:
    """Run `assess`, and write its tables and report."""
    return publish(model, request, pkgutil.resolve_name(model.ASSESSMENT))


def assess(
    model: RepresentationModel, inputs: Sequence[Input], others: Sequence[Input], *_: Any
) -> Findings:
    """Score the code. The PCA and ICA baselines are fitted to `others`, if there are any."""
    (seen, failures), names = read_views(model, inputs), model.outputs
    codes = seen.codes.numpy().astype(float)
    rebuilt = _decoded(model, codes) if model.has_decoder else None
    versions: dict[str, tuple[np.ndarray, Tensor | None]] = {MODEL: (codes, rebuilt)}
    if len(others) > 2:
        versions |= _floors(read_views(model, others)[0].images, seen.images, len(names))
    known = known_factors(seen.inputs)
    whole = known.notna().all(axis=1).to_numpy(copy=True)
    known = known.loc[:, (known[whole].nunique() > 1) & (whole.sum() >= factors.FEWEST)]
    subjects = np.array([str(scan.row.person) for scan in seen.inputs])[whole]
    values = known[whole].to_numpy()
    if not values.size:
        message = "Too few scans have attributes that vary, so the code is drawn but not scored."
        warnings.warn(message, MedisentWarning, stacklevel=2)
    summary = pd.DataFrame(
        {"code": name}
        | (all_scores(code[whole], values, subjects) if values.size else {})
        | {
            "psnr": np.nan if made is None else float(psnr(made, seen.images).mean()),
            "used": int((code.std(0) >= factors.PRUNE).sum()),
        }
        for name, (code, made) in track(versions.items(), "Scoring")
    )
    matrix = pd.DataFrame(index=names)
    if values.size and model.has_decoder:
        summary.loc[0, "generativeness"] = _generativeness(
            model, seen.images[whole], codes[whole], values
        )
    if values.size:
        matrix = pd.DataFrame(
            factors.information_shares(codes[whole], values), names, known.columns
        )
    about = [
        (o.row.case, o.row.subject, *at) for o, at in zip(seen.inputs, seen.places, strict=True)
    ]
    table = pd.DataFrame(about, columns=["case", "subject", "frame", "slice"])
    scores = pd.concat([table, pd.DataFrame(codes.round(6), columns=names)], axis=1)
    walks, network = _walks(model, seen.images, codes, rebuilt), model.network
    graph = network.adjacency().cpu().numpy() if hasattr(network, "adjacency") else None  # type: ignore[operator]
    headline = {"views": len(codes), "factors": known.shape[1]}
    headline |= {key.upper(): summary[key][0] for key in ("mig", "psnr") if key in summary}
    blocks = vector_blocks(walks, matrix, graph)
    return Findings(
        scores, summary, failures, TEXT, blocks, headline, {"matrix": matrix, "walks": walks}
    )
