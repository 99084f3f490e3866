"""The report on what a network takes for anatomy, and what for style."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from medisent.evaluation.explain import FEW_PATCHES, FEW_PATCHES_NOTICE
from medisent.io.colours import colour
from medisent.reports.drawing import literal, panels, show
from medisent.reports.page import Block, write_page

#: The colours of the channels that are not classes, from the largest channel on.
MUTED = (
    "#39424e", "#d5dae1", "#8a7566", "#7c8ba1", "#a99bb8", "#6f8f7c",
    "#c7b58f", "#5d5470", "#9fb8b5", "#b08f94", "#54604a", "#e8dcd0",
)  # fmt: skip
#: A channel with a smaller share of the voxels is not drawn by itself.
SMALLEST_SHARE = 0.002


class Pictures(NamedTuple):
    """Slices `(x, y)` of a few scans, with their anatomies, reconstructions and style swaps.

    Attributes:
        names: The scans' domains, or their cases if all are of one domain.
        images: `(n, x, y)`.
        anatomy: Binary channels `(n, K, x, y)`.
        classes: The names of the first channels, if they are tied to classes.
        has_tissues: Whether the other channels are a second layer, which covers the classes too.
        swaps: `(n, n, x, y)`: the anatomy of one scan, in the style of another.
        gamma_images: The first image under a low and a high gamma.
        gamma_anatomy: The channels of `gamma_images`.
        gamma_reconstructions: The unchanged image's anatomy, in the styles of `gamma_images`.
        traversals: For each style dimension, the first anatomy at each of `steps`.
        steps: Offsets, in deviations of that dimension over the scans.
    """

    names: Sequence[str]
    images: np.ndarray
    anatomy: np.ndarray
    classes: Sequence[str]
    has_tissues: bool
    swaps: np.ndarray
    gamma_images: np.ndarray
    gamma_anatomy: np.ndarray
    gamma_reconstructions: np.ndarray
    traversals: Mapping[int, np.ndarray]
    steps: Sequence[float]

    @property
    def grey(self) -> dict[str, Any]:
        """The intensity window, shared by all panels so that a change of style is visible."""
        return {"vmin": float(self.images.min()), "vmax": float(self.images.max())}

    def coloured(self, anatomy: np.ndarray) -> np.ndarray:
        """Turn binary channels `(K, x, y)` into RGB. Beside class channels, the rest are muted.

        A voxel that is in both a class and a tissue gets the mean of their colours.
        """
        colours, tied = [colour(index) for index in range(len(anatomy))], len(self.classes)
        by_size = tied + np.argsort(-self.anatomy[:, tied:].sum((0, 2, 3)))
        for rank, index in enumerate(by_size if tied else ()):
            colours[index] = MUTED[rank % len(MUTED)]
        channels = np.moveaxis(anatomy, 0, -1)
        blended = channels @ np.array([to_rgb(shade) for shade in colours])
        return (blended / channels.sum(-1, keepdims=True).clip(min=1)).clip(0, 1)


def _decomposition(pictures: Pictures) -> Figure:
    figure, axes = panels(3, len(pictures.names), width=2.4, height=2.4)
    for index, (image, anatomy, reconstruction) in enumerate(axes.T):
        show(image, pictures.images[index], pictures.names[index][-24:], **pictures.grey)
        show(anatomy, pictures.coloured(pictures.anatomy[index]))
        show(reconstruction, pictures.swaps[index, index], **pictures.grey)
    for plot, name in zip(axes[:, 0], ("image", "anatomy", "reconstruction"), strict=True):
        plot.set_ylabel(name)
    return figure


def _channels(pictures: Pictures, shares: Sequence[float]) -> Figure:
    """Draw the first scan's channels: the classes that it has, and the other channels in use."""
    tied, kind = len(pictures.classes), "tissue" if pictures.has_tissues else "channel"
    names = [*pictures.classes, *(f"{kind} {n + 1}" for n in range(len(shares) - tied))]
    used = [n for n in range(tied, len(shares)) if shares[n] >= SMALLEST_SHARE]
    drawn = [*(n for n in range(tied) if pictures.anatomy[0, n].any()), *used] or [0]
    columns = min(len(drawn), 6)
    figure, axes = panels(-(-len(drawn) // columns), columns, width=1.6, height=1.7)
    for plot, channel in zip(axes.flat, drawn, strict=False):
        show(plot, pictures.anatomy[0, channel], names[channel], vmin=0, vmax=1)
    for plot in axes.flat[len(drawn) :]:
        plot.set_visible(False)
    return figure


def _gamma(pictures: Pictures, gammas: Sequence[float]) -> Figure:
    figure, axes = panels(2, 4, width=2.3, height=2.3)
    for index, (row, gamma) in enumerate(zip(axes, gammas, strict=True)):
        changed = (pictures.gamma_anatomy[index] != pictures.anatomy[0]).any(axis=0)
        show(row[0], pictures.gamma_images[index], f"gamma {gamma}", **pictures.grey)
        show(row[1], pictures.coloured(pictures.gamma_anatomy[index]), "anatomy")
        show(row[2], changed, f"changed from gamma 1: {changed.mean():.1%}", vmin=0, vmax=1)
        show(
            row[3],
            pictures.gamma_reconstructions[index],
            "original anatomy, this style",
            **pictures.grey,
        )
    return figure


def _swaps(pictures: Pictures) -> Figure:
    size = len(pictures.names) + 1
    figure, axes = panels(size, size, width=1.7, height=1.7)
    axes[0, 0].set_visible(False)
    for index, (name, image) in enumerate(zip(pictures.names, pictures.images, strict=True), 1):
        show(axes[0, index], image, f"style of\n{name[-20:]}", **pictures.grey)
        show(axes[index, 0], image, **pictures.grey)
        axes[index, 0].set_ylabel(f"anatomy of\n{literal(name[-20:])}")
        for plot, swap in zip(axes[index, 1:], pictures.swaps[index - 1], strict=True):
            show(plot, swap, **pictures.grey)
    return figure


def _swap_table(swaps: Mapping[str, Any]) -> Block:
    text = (
        "SSIM compares a rendering with the true patch: in the patch's own style, in the style "
        "that a gamma of 0.6 gives it, and after a swap with another domain or subject and back. "
        "The second row needs no decoder: it maps each class's intensities and keeps the patch's "
        "texture, so its own style is exact by construction."
    )
    if (real := swaps["real_domain_named"]) is not None:
        text += (
            " The domain classifier learnt from other subjects, and is right on "
            f"{real:.0%} of real patches."
        )
    header = [
        "Drawn by", "SSIM, own style", "SSIM, another style", "SSIM, there and back",
        "Dice of the masks before and after a swap", "Swaps taken for the style's domain",
    ]  # fmt: skip
    rows = [[name, *swaps[name].values()] for name in ("decoder", "regions")]
    return Block("Quality of the swaps", text, table=[header, *rows])


def _traversals(pictures: Pictures) -> Figure:
    """Draw each dimension's walk as one strip, with two strips in a row."""
    count, first, last = len(pictures.traversals), pictures.steps[0], pictures.steps[-1]
    figure, axes = panels(-(-count // 2), 2, width=5, height=1.25)
    for plot, (dim, images) in zip(axes.flat, pictures.traversals.items(), strict=False):
        title = f"dimension {dim + 1}, from {first:+.0f} to {last:+.0f} SD"
        show(plot, np.concatenate(list(images)), title, **pictures.grey)
    for plot in axes.flat[count:]:
        plot.set_visible(False)
    return figure


def disentanglement_blocks(scores: Mapping[str, Any], pictures: Pictures) -> list[Block]:
    """Return the pictures, each with its figure, and then the tables."""
    gamma, shares = scores["gamma"], scores["channel_shares"]
    (low, high), agreement = gamma["values"], gamma["anatomy_agreement"]
    return [
        Block(
            "Anatomy and reconstruction",
            "The decoder draws each scan from its binary anatomy channels and its style vector "
            f"alone. The SSIM is {scores['swaps']['decoder']['own_style_ssim']:.2f}, over "
            f"{scores['patches']} patches of {scores['subjects']} subjects.",
            _decomposition(pictures),
        ),
        Block(
            "Anatomy channels of the first scan",
            "Channels should be regions; stripes or checkerboards would encode brightness. "
            f"{scores['neighbours_sharing_a_channel']:.1%} of neighbouring voxels are in the same "
            "channels. Channels that are not in use are left out.",
            _channels(pictures, shares),
        ),
        Block(
            "Style swaps",
            "Each anatomy in each scan's style. Shapes should stay the same along a row, and the "
            "contrast down a column.",
            _swaps(pictures),
        ),
        _swap_table(scores["swaps"]),
        Block(
            "Style traversals",
            "The first scan's anatomy, with one dimension of its style changed at a time. The "
            "dimensions that vary most between scans come first.",
            _traversals(pictures),
        ),
        Block(
            "The same scan at another contrast",
            f"From gamma {low} to {high}, {gamma['anatomy_changed']:.1%} of voxels change their "
            f"anatomy channels. The two anatomies correlate by {agreement['paired']:.2f}, and "
            f"those of different patches by {agreement['shuffled']:.2f}. The style moves by "
            f"{gamma['style_moved']:.1f} times its spread over the patches.",
            _gamma(pictures, gamma["values"]),
        ),
        *measure_blocks(scores),
    ]


def measure_blocks(scores: Mapping[str, Any]) -> list[Block]:
    """Return the report's tables of information over bias and of dependence."""

    def rows(part: str) -> list[list[Any]]:
        return [
            [name.replace("_", " "), *measures.values()] for name, measures in scores[part].items()
        ]

    return [
        Block(
            "Information over bias",
            "A new decoder learns to draw the image from one code, and is tested on other "
            "subjects. A ratio near 1 means that the code holds nothing that carries over to "
            "them; with few subjects the decoder overfits, and it can fall below 1.",
            table=[
                ["Code", "Ratio", "Error with it", "Error without"],
                *rows("information_over_bias"),
            ],
        ),
        Block(
            "Dependence",
            "A low value between anatomy and style means that the two codes are independent. "
            "Distance correlation is inflated for long codes, so compare it with its shuffled "
            "value. Patches of one subject are alike, so the p-value is too small.",
            table=[
                ["Pair", "Distance correlation", "Shuffled", "Unbiased", "HSIC", "p", "Alignment"],
                *rows("dependence"),
            ],
        ),
    ]


def disentanglement_headline(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return the report's headline figures: the SSIMs and the anatomy's agreement."""
    decoder, agreement = scores["swaps"]["decoder"], scores["gamma"]["anatomy_agreement"]
    return {
        "SSIM in the scan's own style": f"{decoder['own_style_ssim']:.2f}",
        "SSIM in another style": f"{decoder['other_style_ssim']:.2f}",
        "agreement of the anatomy across contrasts": f"{agreement['paired']:.2f}",
        "agreement of shuffled anatomies": f"{agreement['shuffled']:.2f}",
    }


def write_disentanglement_report(path: Path, scores: Mapping[str, Any], pictures: Pictures) -> None:
    """Write the page of `medisent explain` for an SDNet."""
    blocks = disentanglement_blocks(scores, pictures)
    notices = [FEW_PATCHES_NOTICE % scores["patches"]] * (scores["patches"] < FEW_PATCHES)
    if sum(share > 0.01 for share in scores["channel_shares"][len(pictures.classes) :]) < 2:
        notices.append(
            "One channel holds all of the background, so the anatomy is no more than the mask, "
            "and is solid and steady for that reason alone. For a richer anatomy, train for "
            "longer or lower training.weights.invariance."
        )
    write_page(
        path,
        "Anatomy and style",
        blocks,
        headline=disentanglement_headline(scores),
        notices=notices,
    )
