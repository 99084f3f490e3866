"""Patches of two modalities: unpaired for a translator, and misaligned pairs for registration."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from medisent.data.augmentation import restyle
from medisent.data.batch import Sides, Streams
from medisent.data.cache import Case
from medisent.data.cutting import Cutter, choose
from medisent.fields import random_fields, warp


def draw_sides(
    cutter: Cutter,
    pools: Sequence[Sequence[Case]],
    streams: Streams,
    random: np.random.Generator,
    device: torch.device,
) -> Sides:
    """Each patch is drawn on its own, so two modalities of one subject never meet."""
    count = streams.sides
    cases = [case for pool in pools for case in choose(pool, count, random)]
    image, label = cutter.plain(cases, random, device)
    side = torch.arange(2, device=device).repeat_interleave(count)
    annotated = torch.tensor([case.annotated for case in cases[:count]], device=device)
    return Sides(image, restyle(image, cutter.data), side, label[:count], annotated)


def draw_pairs(
    cutter: Cutter,
    pairs: Sequence[Case],
    streams: Streams,
    random: np.random.Generator,
    device: torch.device,
) -> Tensor:
    """The moving image gets a random warp, which is then forgotten."""
    cases = choose(pairs, streams.pairs, random)
    moving, fixed = cutter.plain(cases, random, device)[0].chunk(2, 1)
    field = random_fields(moving, streams.misalignment, cutter.data.spacing_mm or ())
    return torch.cat([warp(moving, field), fixed], 1)
