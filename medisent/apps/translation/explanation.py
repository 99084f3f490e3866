"""Measuring and drawing a translator's content, style and translations, for `explain`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medisent.apps.translation.model import TranslationModel
from medisent.apps.translation.report import Renderings, write_translator_report
from medisent.data.augmentation.appearance import apply_gamma
from medisent.data.manifests.manifest import Row
from medisent.errors import ManifestError
from medisent.evaluation.explain import Explanation, explain_patches
from medisent.evaluation.measures import GAMMAS, agreement, dependence, information, style_moved
from medisent.evaluation.patches import VOXELS_AT_ONCE, ScanPatches, middle_slices
from medisent.losses.alignment import structure_distance
from medisent.metrics.segmentation import dice
from medisent.networks.munit import MUNIT, standardise

#: How many patches of each modality are drawn, and in how many random styles.
SHOWN, STYLES = 3, 4


def explain(
    model: TranslationModel, rows: Sequence[Row], split: str | None, outputs: Sequence[Path]
) -> Explanation:
    """Measure on patches of the split's scans, of either modality."""
    rows = _of_its_modalities(model, rows)
    return explain_patches(model, rows, split, outputs, _measure, write_translator_report)


def _of_its_modalities(model: TranslationModel, rows: Sequence[Row]) -> list[Row]:
    named = [replace(row, modality=row.modality or model.modalities[1]) for row in rows]
    if not (chosen := [row for row in named if row.modality in model.modalities]):
        raise ManifestError(
            f"No row's `modality` is {' or '.join(model.modalities)}, which this run translates "
            "between. Correct that column."
        )
    return chosen


def _in_parts(model: TranslationModel, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    size = max(VOXELS_AT_ONCE // inputs[0][0, 0].numel(), 1)
    parts = zip(*(tensor.to(model.device).split(size) for tensor in inputs), strict=True)
    return torch.cat([function(*part).cpu() for part in parts])


def _sides(model: TranslationModel, patches: ScanPatches) -> Tensor:
    return torch.tensor([model.side(scan.row.modality) for scan in patches.inputs])


def _masks(model: TranslationModel, images: Tensor, sides: Tensor) -> Tensor:
    if not isinstance(network := model.network, MUNIT):
        return torch.zeros_like(images[:, 0], dtype=torch.long)
    return _in_parts(
        model, lambda *given: network.with_bottleneck(*given)[0].max(1)[1], images, sides
    )


def _styles(model: TranslationModel, count: int, side: int) -> Tensor:
    shape = count, model.translator.style_size
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return model.translator.typical(noise, side)


@torch.no_grad()
def _measure(
    model: TranslationModel, fit: ScanPatches, test: ScanPatches
) -> tuple[dict[str, Any], Renderings]:
    """Return the measures, and the patches to draw."""
    translator, images, sides = model.translator, test.images, _sides(model, test)

    def split(images: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
        content = _in_parts(model, translator.content, images, sides)
        return content, _in_parts(model, translator.style, images, sides)

    content, style = split(images, sides)
    low, high = (split(apply_gamma(images, gamma), sides) for gamma in GAMMAS)
    both = torch.cat([_sides(model, fit), sides])
    rebuilt = _in_parts(model, translator, images, style, sides, sides)
    masks = _masks(model, images, sides)
    scores = {
        "gamma": {
            "values": list(GAMMAS),
            "content_changed": float((low[0] - high[0]).square().mean() / 2),
            "content_agreement": agreement(low[0], high[0]),
            "style_moved": style_moved(style, low[1], high[1]),
        },
        "translation": {
            model.modalities[side]: _translation(
                model, *(tensor[sides == side] for tensor in (images, rebuilt, masks, sides))
            )
            for side in sides.unique().tolist()
        },
        "information_over_bias": information(lambda x: split(x, both), fit.images, images),
        "dependence": dependence(images, content, style),
    }
    shown = torch.cat([_spread_out((sides == side).nonzero()[:, 0]) for side in sides.unique()])
    given = (tensor[shown] for tensor in (images, masks, content, style, sides))
    return scores, _renderings(model, *given)


def _spread_out(numbers: Tensor) -> Tensor:
    step = len(numbers) // SHOWN
    return numbers[step // 2 :: max(step, 1)][:SHOWN]


def _translation(
    model: TranslationModel, images: Tensor, rebuilt: Tensor, masks: Tensor, sides: Tensor
) -> dict[str, Any]:
    styles = _styles(model, len(images), 1 - int(sides[0]))
    made = _in_parts(model, model.translator, images, styles, sides, 1 - sides)
    again = _masks(model, made, 1 - sides)
    found = {name: index for name, index in model.indices.items() if (masks == index).any()}
    overlaps = [dice((masks == n).numpy(), (again == n).numpy()) for n in found.values()]
    return {
        "patches": len(images),
        "reconstruction_error": float((rebuilt - images).abs().mean()),
        "structure_kept": 1 - float(structure_distance(made, images)),
        "dice": float(np.mean(overlaps)) if overlaps else None,
        "brightness": {
            name: [
                float(standardise(version)[:, 0][masks == index].mean())
                for version in (images, made)
            ]
            for name, index in found.items()
        },
    }


def _renderings(
    model: TranslationModel,
    images: Tensor,
    masks: Tensor,
    content: Tensor,
    style: Tensor,
    sides: Tensor,
) -> Renderings:
    def render(index: int, styles: Tensor, targets: Tensor) -> np.ndarray:
        rows = torch.full((len(styles),), index)
        made = _in_parts(model, model.translator, images[rows], styles, sides[rows], targets)
        return middle_slices(made)[:, 0]

    voxels = content.movedim(1, -1)
    flat = voxels.flatten(0, -2)
    sizes, directions = torch.linalg.eigh(flat.T @ flat / len(flat))
    main = [max(len(sizes) - rank, 0) for rank in (1, 2, 3)]
    projected = (voxels @ directions[:, main] / sizes[main].clamp(min=1e-6).sqrt()).movedim(-1, 1)
    swaps = np.stack([render(index, style, sides) for index in range(len(images))])
    drawn = [_styles(model, STYLES, 1 - side) for side in (0, 1)]
    return Renderings(
        modalities=[model.modalities[side] for side in sides],
        images=middle_slices(images)[:, 0],
        masks=middle_slices(masks[:, None])[:, 0],
        names=list(model.classes),
        content=middle_slices(projected),
        rebuilt=np.moveaxis(swaps.diagonal(), -1, 0),
        sampled=np.stack(
            [render(n, drawn[s], (1 - s).expand(STYLES)) for n, s in enumerate(sides)]
        ),
        swaps=swaps,
    )
