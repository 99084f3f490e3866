"""Measuring and drawing how well a trained run keeps anatomy and style apart."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.data.appearance import apply_gamma
from medisent.data.manifest import Manifests, Row, missing_files, read_manifest, refuse
from medisent.errors import ManifestError, RunError
from medisent.evaluation import findings
from medisent.evaluation.measures import GAMMAS, dependence, information, style_moved
from medisent.evaluation.probes import Codes, Probes, binary, encode, middle_slices, sample_patches
from medisent.evaluation.translators import explain_translator
from medisent.io.atomic import refuse_existing, write_json
from medisent.io.volume import PathLike
from medisent.networks.sdnet import SDNet
from medisent.reports.disentanglement import Pictures, write_disentanglement_report
from medisent.reports.translation import Renderings, write_translator_report
from medisent.reports.vectors import Walks
from medisent.tasks.inputs import Input, inputs_of_rows
from medisent.tasks.loading import loaded
from medisent.tasks.model import Model
from medisent.tasks.translator import Translator
from medisent.tasks.viewer import Coder

logger = logging.getLogger(__name__)

OUTPUTS = ("disentanglement.json", "report.html")


class Explanation(NamedTuple):
    """The measures, as in `disentanglement.json`, and the slices that the report draws."""

    scores: dict[str, Any]
    pictures: Pictures | Renderings | Walks


def explain(
    run: PathLike | Model,
    manifest: Manifests,
    output_dir: PathLike | None = None,
    *,
    split: str | None = None,
    dataset_dir: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Explanation:
    """Measure the disentanglement of an `sdnet` run, a translator or a vector code.

    Args:
        run: A run's folder, or a loaded model.
        manifest: One manifest, or a list of them.
        output_dir: Where to write `disentanglement.json` and `report.html`, if anywhere.
        split: The rows to measure on, as for `evaluate`. The decoders behind the information over
            bias learn from the other subjects; if there are none, from half of these.
        dataset_dir: Where the manifest's relative paths start, if not at the manifest.
        device: For the model.
        overwrite: Whether existing outputs may be replaced.
    """
    outputs = [Path(output_dir, name).expanduser() for name in OUTPUTS] if output_dir else []
    refuse_existing(*outputs, overwrite=overwrite)
    model = loaded(run, device)
    if isinstance(model, Coder):
        return _explain_vector(model, read_manifest(manifest, dataset_dir), split, outputs)
    if not isinstance(model.network, SDNet) and not isinstance(model, Translator):
        raise RunError(
            f"A {model.settings.bundle.name} run has no anatomy and style codes like SDNet's. "
            "Give an sdnet, munit or vae run, or score this one with `medisent evaluate`."
        )
    rows = read_manifest(manifest, dataset_dir)
    if isinstance(model, Translator):
        rows = _of_its_modalities(model, rows)
    refuse(missing_files(rows))
    fitting, testing = _apart(*(inputs_of_rows(rows, model.channels, s) for s in ("all", split)))
    test = sample_patches(testing, model, "Reading scans to measure")
    fit = sample_patches(fitting, model, "Reading scans to fit decoders")
    if len(test.images) < 4:
        raise ManifestError("Fewer than four patches are left to measure on. Give more scans.")
    counts = {"patches": len(test.images), "subjects": len({i.row.person for i in test.inputs})}
    pictures: Pictures | Renderings
    if isinstance(model, Translator):
        scores, pictures = explain_translator(model, fit, test)
    else:
        scores, pictures = _explain_sdnet(model, fit, test)
    scores = counts | scores
    if outputs:
        write_json(outputs[0], scores)
        if isinstance(pictures, Renderings):
            write_translator_report(outputs[1], scores, pictures)
        else:
            write_disentanglement_report(outputs[1], scores, pictures)
        logger.info("Measured on %d patches. Report: %s", len(test.images), outputs[1])
    return Explanation(scores, pictures)


def _explain_vector(
    model: Coder, rows: Sequence[Row], split: str | None, outputs: Sequence[Path]
) -> Explanation:
    found = findings.assess(
        model, model.inputs(rows, split, None), rows, None, None, overwrite=False
    )
    table = found.summary.set_index("code").astype(object)
    own, *floors = table.where(table.notna(), None).to_dict("records")
    scores = {"views": len(found.scores), **own, "failures": found.failures}
    scores["floor"] = dict(zip(table.index[1:], floors, strict=True))
    scores["information"] = found.more["matrix"].to_dict()
    if outputs:
        write_json(outputs[0], scores)
        findings.write_report(outputs[1], f"The code of {model.settings.bundle.name}", found)
    return Explanation(scores, found.more["walks"])


def _of_its_modalities(model: Translator, rows: Sequence[Row]) -> list[Row]:
    named = [replace(row, modality=row.modality or model.modalities[1]) for row in rows]
    if not (chosen := [row for row in named if row.modality in model.modalities]):
        raise ManifestError(
            f"No row's `modality` is {' or '.join(model.modalities)}, which this run translates "
            "between. Correct that column."
        )
    return chosen


def _explain_sdnet(model: Model, fit: Probes, test: Probes) -> tuple[dict[str, Any], Pictures]:
    network = model.network
    assert isinstance(network, SDNet)
    codes, count = encode(network, test.images), network.anatomy_channels
    shifted = [encode(network, apply_gamma(test.images, gamma)) for gamma in GAMMAS]

    def split(images: Tensor) -> tuple[Tensor, Tensor]:
        channels, style = encode(network, images)
        return binary(channels, count), style

    scores = {
        "channel_shares": [_share(codes.channels == index) for index in range(count)],
        "neighbours_sharing_a_channel": solidity(codes.channels),
        "gamma": gamma_scores(codes, shifted),
        "information_over_bias": information(split, fit.images, test.images),
        "dependence": dependence(test.images, binary(codes.channels, count), codes.style),
    }
    return scores, _pictures(model, network, test, codes)


def _apart(everything: list[Input], testing: list[Input]) -> tuple[list[Input], list[Input]]:
    everything, testing = (
        [own for own in part if not own.problem] for part in (everything, testing)
    )
    people = dict.fromkeys(own.row.person for own in testing)
    if not any(own.row.person not in people for own in everything):
        people = dict.fromkeys(list(people)[1::2])
    if not people:
        raise ManifestError("Explaining needs at least two subjects. Add rows to the manifest.")
    return (
        [own for own in everything if own.row.person not in people],
        [own for own in testing if own.row.person in people],
    )


def _share(marks: Tensor) -> float:
    return float(marks.count_nonzero() / marks.numel())


def solidity(channels: Tensor) -> float:
    """Return the share of neighbouring voxels of `(n, *spatial)` that are in one channel."""
    return float(np.mean([_share(channels.diff(dim=a) == 0) for a in range(1, channels.ndim)]))


def gamma_scores(plain: Codes, shifted: Sequence[Codes]) -> dict[str, Any]:
    """Return how far the codes differ between the two `GAMMAS`."""
    low, high = shifted
    return {
        "values": list(GAMMAS),
        "anatomy_changed": _share(low.channels != high.channels),
        "anatomy_changed_from_original": [_share(c.channels != plain.channels) for c in shifted],
        "style_moved": style_moved(plain.style, low.style, high.style),
    }


@torch.no_grad()
def _pictures(model: Model, network: SDNet, test: Probes, codes: Codes) -> Pictures:
    # Show the middle patch of up to four scans, chosen to differ most in style.
    by_case: dict[str, list[int]] = {}
    for index, own in enumerate(test.inputs):
        by_case.setdefault(own.row.case, []).append(index)
    middles = [indices[len(indices) // 2] for indices in by_case.values()]
    shown = middles[:1]
    while len(shown) < min(4, len(middles)):
        distances = torch.cdist(codes.style[middles], codes.style[shown]).amin(1)
        shown.append(middles[int(distances.argmax())])
    images, styles = test.images[shown].to(model.device), codes.style.to(model.device)
    parts = network.decompose(images)
    changed = network.decompose(varied := torch.cat([apply_gamma(images[:1], g) for g in GAMMAS]))

    def render(anatomy: Tensor, styles: Tensor) -> np.ndarray:
        return middle_slices(network.decoder(anatomy.expand(len(styles), *anatomy.shape), styles))[
            :, 0
        ]

    spreads = styles.std(0)
    dims, steps = spreads.argsort(descending=True)[:4].tolist(), torch.linspace(-3, 3, 7)
    walks = [torch.outer(steps.to(spreads), spreads.diag()[dim]) + parts.style[0] for dim in dims]
    return Pictures(
        names=[test.inputs[index].row.case for index in shown],
        images=middle_slices(images)[:, 0],
        anatomy=middle_slices(parts.anatomy),
        classes=list(model.classes) if getattr(model.settings.model, "tied", False) else [],
        swaps=np.stack([render(anatomy, parts.style) for anatomy in parts.anatomy]),
        gamma_images=middle_slices(varied)[:, 0],
        gamma_anatomy=middle_slices(changed.anatomy),
        gamma_rebuilt=render(parts.anatomy[0], changed.style),
        traversals={
            dim: render(parts.anatomy[0], walk) for dim, walk in zip(dims, walks, strict=True)
        },
        steps=steps.tolist(),
    )
