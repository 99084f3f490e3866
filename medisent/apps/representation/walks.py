"""The page of latent directions that `explain` draws."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from medisent.apps.representation import directions
from medisent.apps.representation.directions import Decoder
from medisent.apps.representation.evaluation import read_views
from medisent.apps.representation.model import RepresentationModel
from medisent.apps.representation.report import strips
from medisent.data.manifests.manifest import Row
from medisent.errors import ManifestError, RunError
from medisent.evaluation.patches import middle_slices, sample_patches
from medisent.inference.inputs import thinned
from medisent.inference.model import Model
from medisent.networks.sdnet import SDNet
from medisent.reports.page import Block, write_page

#: How many directions each method gives, the most scans that are read, and the steps of a walk.
COUNT, MOST_SCANS, WALK = 4, 300, torch.linspace(-2.5, 2.5, 7)
METHODS = {
    "GANSpace": (directions.ganspace, "The main ways in which the decoder's hidden layers vary."),
    "SeFa": (directions.sefa, "What the decoder's first layer is most sensitive to."),
    "DisCo": (directions.disco, "Changes that a new encoder can best tell apart."),
}


@torch.no_grad()
def decoder_of(model: Model, rows: Sequence[Row], split: str | None) -> Decoder:
    """The code is a vector's, or the style of an SDNet or a translator."""
    network: Any = model.network
    if isinstance(model, RepresentationModel):
        model.needs_decoder()
        seen = read_views(model, thinned(model.inputs(rows, split, None), MOST_SCANS))[0]
        images, codes = (
            t[:: len(t) // 600 + 1].to(model.device) for t in (seen.images, seen.codes)
        )
        return Decoder(images, codes, lambda _, code: network.decode(code), network)
    source = model.modalities[:1]  # a translator's two styles are not of one space
    of_source = [row for row in rows if [row.modality] == source] or list(rows)
    patches = sample_patches(Model.inputs(model, of_source, split, None), model, "Reading scans")
    images = patches.images[:: len(patches.images) // 64 + 1].to(model.device)
    if isinstance(network, SDNet):
        anatomy, styles = network.split(images)
        return Decoder(images, styles, lambda at, s: network.render(anatomy[at], s), network)
    side, translator = int([of_source[0].modality] != source), network.translator
    content = translator.content(images, side)

    def render(indices: Tensor, style: Tensor) -> Tensor:
        return translator.render(content[indices], style, side, images.shape[2:])

    return Decoder(images, translator.style(images, side), render, translator)


def as_classifier(model: Model, classifier: Model) -> Callable[[Tensor], Tensor]:
    """Return a function from the model's images to the classifier's logits."""
    ours, theirs = (run.settings.data for run in (model, classifier.needs_to("classify")))
    steps = ours.spacing_mm or (), theirs.spacing_mm or ()
    for name in ("channels", "normalisation", "percentiles", "window"):
        if getattr(ours, name) != getattr(theirs, name) or len(steps[0]) != len(steps[1]):
            raise RunError(
                f"The classifier must have the run's model.spatial_dims and data.{name}. Train it "
                "again with those."
            )

    def logits(images: Tensor) -> Tensor:
        size = (np.divide(*steps) * images.shape[2:]).round().astype(int).tolist()
        mode = "bilinear" if len(size) == 2 else "trilinear"
        return classifier.network(interpolate(images, size, mode=mode))

    return logits


def find_directions(
    model: Model,
    rows: Sequence[Row],
    split: str | None,
    classifier: Model | None,
    page: Path | None,
) -> dict[str, Any]:
    """Return each method's unit directions, in deviations of the code, and draw them."""
    logits, decoder = (
        classifier and as_classifier(model, classifier),
        decoder_of(model, rows, split),
    )
    if len(decoder.codes) < 2 * COUNT:
        raise ManifestError(
            f"Finding latent directions needs {2 * COUNT} slices or more. Give more scans."
        )
    typical = (decoder.codes - decoder.codes.mean(0)).square().sum(1).argmin().cpu()
    scan, shown = middle_slices(decoder.images[typical][None])[:, 0], typical.expand(len(WALK))

    @torch.no_grad()
    def walk(direction: Tensor) -> Tensor:
        return decoder.moved(shown, torch.outer(WALK.to(direction), direction))

    found: dict[str, Any] = {}
    blocks: list[Block] = []
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for name, (method, text) in METHODS.items():
            found[name.lower()] = (vectors := method(decoder, COUNT)).tolist()
            walks = {str(n): middle_slices(walk(v))[:, 0] for n, v in enumerate(vectors, 1)}
            blocks.append(Block(name, text, strips(walks, scan)))
        if classifier and logits:
            with torch.no_grad():
                answer, other = logits(decoder.images[typical][None])[0].topk(2)[1].tolist()
            (vector,) = directions.deciding(
                decoder, lambda images: logits(images)[:, [answer, other]].diff()[:, 0]
            )
            with torch.no_grad():
                chances = logits(made := walk(vector)).softmax(1)[:, other].tolist()
            name = classifier.outputs[other]
            found["classifier"] = {
                "class": name,
                "direction": vector.tolist(),
                "probabilities": chances,
            }
            change = middle_slices(made - made[len(WALK) // 2])[:, 0]
            text = f"Towards {name}: as decoded, and the same change drawn on the real scan."
            figure = strips(
                {"decoded": middle_slices(made)[:, 0], "on the scan": scan + change}, scan
            )
            table = [["Deviations", *(f"{step:.1f}" for step in WALK)], [name, *chances]]
            blocks.insert(0, Block("What changes the classifier's answer", text, figure, table))
    if page:
        headline = {"slices": len(decoder.codes), "dimensions": decoder.codes.shape[1]}
        write_page(page, "Latent directions", blocks, headline=headline)
    return found
