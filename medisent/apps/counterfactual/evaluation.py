"""Composition, reversibility and effectiveness (Monteiro et al. 2023) of a `counterfactual` run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from medisent.apps.counterfactual.method import as_inputs
from medisent.apps.counterfactual.model import CounterfactualModel
from medisent.apps.counterfactual.writer import counterfactual_of, label_of
from medisent.data.loading import RowReader
from medisent.data.manifests.attributes import with_volumes
from medisent.engine.ranks import ALONE
from medisent.errors import ManifestError
from medisent.evaluation.findings import Findings, publish
from medisent.evaluation.patches import middle_slices
from medisent.evaluation.readers import fit_reader
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.inference.batch import Failures, for_each, refuse_if_all_failed
from medisent.inference.inputs import Input, thinned
from medisent.inference.model import Model
from medisent.io.colours import colour
from medisent.io.volume import Volume, voxel_ml
from medisent.networks.vectors import Encoder
from medisent.progress import track
from medisent.reports.changes import Change, changes_block
from medisent.reports.drawing import panels, tidy
from medisent.reports.page import Block, as_rows

#: The most voxels of views that are held, for testing and for fitting the reader.
MOST_VOXELS = 50_000_000
TEXT = (
    "Each attribute is set to another scan's value, and each cause of the image is then read from "
    "the result, by a fresh network or by the judge. Errors are mean absolute, or for a category "
    "the share that is wrong: on the real scans, on the scans left unchanged, and on the "
    "counterfactuals. `change` and `reversibility` are the mean distance from the real image after "
    "the intervention and after undoing it, on a scale of 0 to 1."
)


class Scans(NamedTuple):
    """The model's input views, each view's scan index, and the scans' attributes `(scans, A)`."""

    images: Tensor
    owners: Tensor
    values: Tensor
    inputs: list[Input]


def _read(model: CounterfactualModel, inputs: Sequence[Input]) -> tuple[Scans, Failures]:
    reader, names = RowReader(), list(model.attributes)

    def work(scan: Input) -> tuple[Tensor, np.ndarray, Input]:
        scan = scan._replace(row=with_volumes([scan.row], names)[0])
        views = model.views_of(scan, reader, known=True)[0]
        if np.isnan(values := views.values[0]).any():
            raise ManifestError(
                f"The scan's {names[np.isnan(values).argmax()]} is missing. Fill in that column "
                "of the manifest."
            )
        return views.images, values, scan

    depth = 1 if len(inputs) > 2000 else 12
    size = int(np.prod(model.options.size(model.settings.data))) * depth
    results, failures = for_each(
        inputs := thinned(inputs, max(MOST_VOXELS // size, 8)), work, "Reading", ALONE
    )
    refuse_if_all_failed(failures, len(inputs))
    images, values, kept = zip(*results.values(), strict=True)
    owners = torch.repeat_interleave(torch.tensor(list(map(len, images))))
    return Scans(torch.cat(images), owners, torch.tensor(np.stack(values)), list(kept)), failures


def _reader(model: CounterfactualModel, fit: Scans) -> Callable[[Tensor, Tensor], Tensor]:
    """Train and return a regressor that predicts each scan's attributes from its views."""
    about = list(model.attributes.values())
    wanted = as_inputs(fit.values[fit.owners], about)
    widths = [target.shape[1] for target in wanted]

    def loss(network: nn.Module, chosen: Tensor) -> Tensor:
        parts = zip(about, network(fit.images[chosen]).split(widths, 1), wanted, strict=True)
        each = nn.functional.cross_entropy, nn.functional.mse_loss
        return torch.stack(
            [each[not attribute.levels](a, b[chosen]) for attribute, a, b in parts]
        ).sum()

    def build() -> nn.Module:
        return Encoder(fit.images.shape[1], fit.images.shape[2:], [16, 32, 48], sum(widths))

    network = fit_reader(build, loss, torch.ones(len(fit.images)), "Learning to read attributes")

    def read(images: Tensor, owners: Tensor) -> Tensor:
        sums = torch.zeros(int(owners.max()) + 1, sum(widths)).index_add(0, owners, network(images))
        parts = zip(about, (sums / owners.bincount()[:, None]).split(widths, 1), strict=True)
        return torch.stack([v.argmax(1) if a.levels else a.restored(v[:, 0]) for a, v in parts], 1)

    return read


def _judged(judge: Model, names: Sequence[str], volume: Volume) -> dict[int, float]:
    """Return the judge's volume of each class that is an attribute, by the attribute's index."""
    mask = judge.segment(replace(volume.at(0), synthetic=False))
    return {
        names.index(f"{name}_ml"): np.count_nonzero(mask.array == value) * voxel_ml(mask)
        for name, value in judge.classes.items()
        if f"{name}_ml" in names
    }


def _composition(model: CounterfactualModel, test: Scans) -> dict[str, float]:
    """Return the error of a null intervention, with the image's residual left out.

    With the residual kept, that error is 0 by construction.
    """
    network: Any = model.network
    images, values = test.images[:512], test.values[test.owners[:512]]
    causes = network.causes(as_inputs(values.to(model.device), list(model.attributes.values())))
    found = {"composition": float(model.change(images, values, values).abs().mean())}
    cycled = images
    for cycle in range(1, 11):
        cycled = network.decode(network.encode(cycled.to(model.device), causes)[0], causes).cpu()
        if cycle in (1, 10):
            found[f"composition_without_residue_{cycle}"] = float((cycled - images).abs().mean())
    return found


def _there_and_back(
    model: CounterfactualModel, test: Scans, name: str, after: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the views after an intervention on an attribute, and after its reversal."""
    if not model.options.deformed:
        there = test.values[test.owners], after[test.owners]
        made = (test.images + model.change(test.images, *there)).clamp(min=0)
        return made, (made + model.change(made, *there[::-1])).clamp(min=0)
    reader, index, views = RowReader(), list(model.attributes).index(name), []
    for scan, values in zip(track(test.inputs, "Deforming"), after, strict=True):
        value, label = model.attributes[name].shown(float(values[index])), label_of(model, scan.row)
        first = counterfactual_of(model, scan, scan.read(reader)[0].at(0), {name: value}, {})
        back = {name: first.before[name]}
        second = model.counterfactual(first.image, first.after, back, label=first.label or label)
        views.append([model.views(each.image, label, None)[0].images for each in (first, second)])
    made, undone = map(torch.cat, zip(*views, strict=True))
    return made, undone


def evaluate(model: CounterfactualModel, request: EvaluationRequest) -> Evaluation:
    """Run `assess`, and write its tables and report."""
    return publish(model, request, assess)


def assess(
    model: CounterfactualModel,
    inputs: Sequence[Input],
    others: Sequence[Input],
    judge: Model | None,
) -> Findings:
    """Score the counterfactuals, by a regressor that is trained on the scans of `others`."""
    segmenter, names = judge and judge.needs_to("segment"), list(model.attributes)
    if segmenter and not any(f"{name}_ml" in names for name in segmenter.classes):
        raise ManifestError(
            "The --judge model measures no attribute of the causal graph. Leave --judge out."
        )
    if not others or len(inputs) < 2:
        raise ManifestError(
            "Effectiveness needs two scans to test, and other subjects to learn from. Give the "
            "whole manifest, with its `split` column."
        )
    (test, failures), reader = _read(model, inputs), RowReader()
    read, before = _reader(model, _read(model, others)[0]), test.values

    def measured(images: Tensor, do: Callable[[int], dict[str, Any]]) -> Tensor:
        values = read(images, test.owners)
        for at, tested in enumerate(track(test.inputs, "Judging") if segmenter else ()):
            made = counterfactual_of(model, tested, tested.read(reader)[0], do(at), {})
            for column, value in _judged(segmenter, names, made.image).items():  # type: ignore[arg-type]
                values[at, column] = value
        return values

    real, records, pictures = measured(test.images, lambda _: {}), [], []
    order = np.random.default_rng(0).permutation(len(before))
    donors = np.roll(order, 1)[order.argsort()]
    for index, (name, about) in enumerate(model.attributes.items()):
        after = model.intervened(before, {index: before[donors, index]})
        made, undone = _there_and_back(model, test, name, after)
        found = measured(made, lambda at: {name: about.shown(float(after[at, index]))})  # noqa: B023
        moved, left = (
            torch.zeros(len(before)).index_add(
                0, test.owners, (images - test.images).abs().flatten(1).mean(1)
            )
            / test.owners.bincount()
            for images in (made, undone)
        )
        for column in model.options.parents()[-1]:
            values = {"before": before, "wanted": after, "read_before": real, "read": found}
            table: dict[str, Any] = {
                "case": [scan.row.case for scan in test.inputs],
                "set": name,
                "of": names[column],
            }
            table |= {key: tensor[:, column].double().numpy() for key, tensor in values.items()}
            records.append(
                pd.DataFrame(table | {"change": moved.double(), "reversibility": left.double()})
            )
        for scan in moved.argsort()[[len(moved) // 2, len(moved) * 3 // 4, -1]].tolist():
            view_numbers = (test.owners == scan).nonzero()[:, 0]
            pair = (
                middle_slices(x[view_numbers[[len(view_numbers) // 2]]])[0, 0]
                for x in (test.images, made)
            )
            old, new = (about.shown(round(float(x[scan, index]), 1)) for x in (before, after))
            pictures.append(Change(f"{name}\n{old} to {new}", *pair))
    scores, composition = pd.concat(records, ignore_index=True), _composition(model, test)
    summary = pd.DataFrame(
        [_summed(model, group) for _, group in scores.groupby(["set", "of"], sort=False)]
    )
    rows = as_rows(pd.DataFrame([composition]))
    text = "The distance from the real image after one and ten interventions that change nothing."
    blocks = [
        changes_block(pictures[:9]),
        _effect_block(model, scores),
        Block("Composition", text, table=rows),
    ]
    headline = {"scans": len(before), "reversibility": float(scores["reversibility"].mean())}
    return Findings(scores, summary.assign(**composition), failures, TEXT, blocks, headline)


def _summed(model: CounterfactualModel, group: pd.DataFrame) -> dict[str, Any]:
    is_category = bool(model.attributes[group["of"].iloc[0]].levels)

    def error(a: str, b: str) -> float:
        return float(
            (group[a] != group[b]).mean() if is_category else (group[a] - group[b]).abs().mean()
        )

    varies = not is_category and group["read"].nunique() > 1 < group["wanted"].nunique()
    return group[["set", "of"]].iloc[0].to_dict() | {
        "error_real": error("read_before", "before"),
        "error_unchanged": error("read_before", "wanted"),
        "error": error("read", "wanted"),
        "correlation": group["read"].corr(group["wanted"]) if varies else np.nan,
        "slope": group["read"].cov(group["wanted"]) / group["wanted"].var() if varies else np.nan,
        **group[["change", "reversibility"]].mean(),
    }


def _effect_block(model: CounterfactualModel, scores: pd.DataFrame) -> Block:
    numbers = scores[[not model.attributes[name].levels for name in scores["of"]]]
    if not (pairs := list(numbers.groupby(["set", "of"], sort=False))[:12]):
        return Block("Effectiveness", "No cause of the image is a numeric attribute.")
    figure, axes = panels(-(-len(pairs) // 4), min(len(pairs), 4), width=2.6, height=2.3)
    for plot, ((name, of), group) in zip(axes.flat, pairs, strict=False):
        plot.plot(group["wanted"], group["read"], ".", color=colour(9), markersize=3)
        plot.axline([group["wanted"].mean()] * 2, slope=1, color="grey", linewidth=0.8)
        tidy(plot, f"{of}, with {name} set", "by the graph")
    for plot in axes.flat[len(pairs) :]:
        plot.set_visible(False)
    return Block(
        "Effectiveness",
        "The value that is measured in each counterfactual should lie on the line.",
        figure,
    )
