"""The reports of a translator: scans beside their translations, and its content and style."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from medisent.apps.segmentation.sdnet.report import measure_blocks
from medisent.reports.cases import CaseView
from medisent.reports.drawing import legend, literal, mark, outline, panels, show
from medisent.reports.page import Block, write_page

WARNING = "Translations are synthetic. They can add or hide findings, such as a scar or a lesion."


class Renderings(NamedTuple):
    """Patches `(n, x, y)` of a few scans, with the translator's outputs for them.

    Attributes:
        modalities: Of each patch.
        images: As the network saw them.
        masks: Its own, of the images.
        names: Of the classes.
        content: `(n, 3, x, y)`: the three directions in which the content varies most.
        rebuilt: In their own style.
        sampled: `(n, k, x, y)`: in the other modality, in styles drawn at random.
        swaps: `(n, n, x, y)`: one patch's content, in another's modality and style.
    """

    modalities: Sequence[str]
    images: np.ndarray
    masks: np.ndarray
    names: Sequence[str]
    content: np.ndarray
    rebuilt: np.ndarray
    sampled: np.ndarray
    swaps: np.ndarray


def _draw_scan(views: Sequence[CaseView]) -> Figure:
    figure, axes = panels(len(views), len(views[0].numbers), width=1.7, height=1.8)
    for row, view in zip(axes, views, strict=True):
        low, high = np.percentile(view.image, (0.5, 99.5))  # one scale, so that flicker would show
        for index, plot in enumerate(row):
            title = f"slice {view.numbers[index]}" * (view is views[0])
            show(plot, view.image[..., index], title, vmin=low, vmax=high, aspect=view.aspect)
            outline(plot, view.prediction[..., index], len(view.names), linewidths=0.7)
        row[0].set_ylabel(literal(view.title))
    mark(axes[0, 0], views[0].bearings)
    if views[0].names:
        legend(figure, views[0].names)
    return figure


def write_translation_report(
    path: Path, scans: Mapping[str, Sequence[CaseView]], count: int, failures: Mapping[str, str]
) -> None:
    """Write a page of scans above their translations."""
    text = (
        "The contours are the scan's label, or else the model's mask of it. They should fit the "
        "translation too, and each class should be as bright or dark as in real scans."
    )
    blocks = [
        Block(name, text * bool(views[0].names), _draw_scan(views)) for name, views in scans.items()
    ]
    notices = [WARNING, *(f"{case} was not translated: {why}" for case, why in failures.items())]
    headline = {"scans translated": count, "shown here": len(scans)}
    write_page(path, "Translations", blocks, headline=headline, notices=notices)


def _parts(made: Renderings, grey: dict[str, Any]) -> Figure:
    figure, axes = panels(len(made.images), 3 + made.sampled.shape[1], width=1.45, height=1.45)
    for index, row in enumerate(axes):
        first = index == 0
        show(row[0], made.images[index], "image" * first, **grey)
        show(
            row[1], np.moveaxis(0.5 + made.content[index] / 5, 0, -1).clip(0, 1), "content" * first
        )
        show(row[2], made.rebuilt[index], "rebuilt" * first, **grey)
        for plot, picture in zip(row[3:], made.sampled[index], strict=True):
            show(plot, picture, "translated" * first, **grey)
        for plot in (row[0], row[3]):
            outline(plot, made.masks[index], len(made.names), linewidths=0.7)
        row[0].set_ylabel(literal(made.modalities[index]))
    return figure


def _swaps(made: Renderings, grey: dict[str, Any]) -> Figure:
    figure, axes = panels(len(made.images) + 1, len(made.images) + 1, width=1.45, height=1.45)
    axes[0, 0].set_visible(False)
    for index, (name, image) in enumerate(zip(made.modalities, made.images, strict=True), 1):
        show(axes[0, index], image, f"{name[:16]} style", **grey)
        show(axes[index, 0], image, **grey)
        axes[index, 0].set_ylabel("content of")
        for plot, swap in zip(axes[index, 1:], made.swaps[index - 1], strict=True):
            show(plot, swap, **grey)
    return figure


def write_translator_report(path: Path, scores: Mapping[str, Any], made: Renderings) -> None:
    """Write the report of `medisent explain` for a translation model."""
    grey = {"vmin": float(made.images.min()), "vmax": float(made.images.max())}
    gamma, found = scores["gamma"], scores["translation"]
    brightness = [
        [modality, name, *values]
        for modality, measures in found.items()
        for name, values in measures["brightness"].items()
    ]
    header = ["From", "Patches", "Error when rebuilt", "Structure kept", "Dice of the two masks"]
    translations = [[name, *list(measures.values())[:4]] for name, measures in found.items()]
    blocks = [
        Block(
            "Content, and translations",
            "The content should look alike in both modalities. Contours are the model's mask of "
            "the image, and should fit its translations, each in a style drawn at random.",
            _parts(made, grey),
            [header, *translations],
        ),
        Block(
            "Style swaps",
            "Shapes should stay the same along a row, and contrast down a column.",
            _swaps(made, grey),
        ),
        Block(
            "Brightness of the classes",
            "In deviations from the patch's mean. A translator can invert the contrast and still "
            "fool its critic: compare each translation with the real scans of its modality.",
            table=[["Scans of", "Class", "As they are", "Translated"], *brightness],
        ),
        *measure_blocks(scores),
    ]
    headline = {
        "content changes with gamma": f"{gamma['content_changed']:.1%}",
        "style moves with gamma, in spreads": f"{gamma['style_moved']:.2f}",
        "information over bias of the style": scores["information_over_bias"]["style"]["ratio"],
    }
    write_page(path, "Content and style", blocks, headline=headline, notices=[WARNING])
