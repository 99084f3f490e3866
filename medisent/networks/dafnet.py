"""Segmenting from several modalities whose anatomies are aligned and fused (Chartsias 2021).

An image's channels are the modalities, and an absent one is all zeros. Between the encoder and
the last layer, everything is at the resolution of the U-Net's first level.
"""

import copy
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from medisent.fields import warp
from medisent.networks.aligner import Aligner, believable
from medisent.networks.blocks import conv
from medisent.networks.decoders import FilmDecoder
from medisent.networks.graphs import Traceable
from medisent.networks.styles import StyleEncoder
from medisent.networks.unet import UNet

Fusion = Literal["sum", "weighted", "learned", "max"]
Matched = Literal["classes", "anatomy"]


class DAFNet(Traceable):
    """Gives class logits on the grid of the first modality that is there.

    Each modality's *maps* are its own class logits and then its anatomy's logits.

    Args:
        unet: Its way up is shared, and each further modality gets a copy of its way down.
        style_dims: The length of the style, whose encoder and decoder are shared.
        modalities: How many there are.
        classes: How many, with the background.
        fusion: The `sum` of the logits, a `weighted` one, a `learned` correction of the first
            modality's, or the logits of the `max` anatomy.
        steps: The length of a map's voxel along each axis, in the image's finest voxels.
        aligned: Whether anatomies are aligned before they are fused.
        matched: Which of the maps the alignment goes by.
        voxel_mm: The length of the image's finest voxels.
    """

    def __init__(
        self,
        unet: UNet,
        *,
        style_dims: int,
        modalities: int,
        classes: int,
        fusion: Fusion,
        steps: Sequence[float],
        aligned: bool,
        matched: Matched,
        voxel_mm: float,
    ) -> None:
        super().__init__()
        self.example = modalities, *[64] * len(steps)
        dims, maps = len(steps), int(next(unet.head.parameters()).shape[0])
        self.unet, self.style_encoder = unet, StyleEncoder(dims, maps, 1, style_dims)
        self.decoder = FilmDecoder(dims, maps, style_dims, 1, width=8, blocks=1)
        self.others = nn.ModuleList(copy.deepcopy(unet.down) for _ in range(modalities - 1))
        self.aligner = Aligner() if aligned else None
        self.classes, self.fusion, self.matched, self.steps = classes, fusion, matched, list(steps)
        self.steps_mm = [step * voxel_mm for step in steps]
        if fusion == "weighted":
            self.trust = nn.Parameter(torch.zeros(modalities - 1))
        elif fusion != "sum":
            self.segmentor = nn.Sequential(
                conv(dims, maps * (modalities if fusion == "learned" else 1), 16),
                nn.LeakyReLU(0.2),
                conv(dims, 16, classes),
            )

    def maps(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Encode a batch `(n, 1, *spatial)` of each modality. The batches may differ in length."""
        downs = [self.unet.down, *self.others]
        levels = [self.unet.encode(image, down) for image, down in zip(images, downs, strict=True)]
        maps = self.unet.decode([torch.cat(level) for level in zip(*levels, strict=True)])
        maps = maps.float().contiguous()
        if not self.training:
            return list(maps.view(len(images), -1, *maps.shape[1:]).unbind(0))
        return list(maps.split(list(map(len, images))))

    def masks(self, maps: Tensor) -> Tensor:
        """Return the probabilities of the classes."""
        return maps[:, : self.classes].softmax(1)

    def anatomy(self, maps: Tensor) -> Tensor:
        """Return the probabilities of the anatomy channels."""
        return maps[:, self.classes :].softmax(1)

    def align(self, maps: Sequence[Tensor], present: Sequence[Tensor]) -> list[Tensor]:
        """Warp each modality's maps to the first that is `present`: `(B, 1, ...)` of 0 or 1."""
        if self.aligner is None:
            return list(maps)
        read = self.masks if self.matched == "classes" else self.anatomy
        fixed, aligned = read(first_present(maps, present)), [maps[0]]
        for logits in maps[1:]:
            field = self.aligner(moving := read(logits), fixed, self.steps)
            if self.matched == "classes":
                field = believable(field, moving[:, 1:], fixed[:, 1:], self.steps_mm)
            aligned.append(warp(logits, field))
        return aligned

    def onto_label(self, maps: Tensor, label: Tensor) -> Tensor:
        """Warp a modality's maps to where a label `(B, *spatial)` of the image has its classes."""
        if self.aligner is None:
            return maps
        truth = torch.stack([label == index for index in range(self.classes)], 1).float()
        truth = functional.interpolate(self.unet.pad(truth), maps.shape[2:], mode="area")
        return warp(maps, self.aligner(self.masks(maps), truth, self.steps))

    def fuse(self, maps: Sequence[Tensor], present: Sequence[Tensor]) -> Tensor:
        """Return the fused class logits of aligned maps. A single modality's are unchanged."""
        count = torch.stack(list(present)).sum(0)
        logits = torch.stack([a[:, : self.classes] * b for a, b in zip(maps, present, strict=True)])
        mean = logits.sum(0) / count.clamp(min=1)
        if self.fusion == "sum":
            return torch.where(present[0] > 0, logits.sum(0), mean)
        if self.fusion == "weighted":
            weights = 2 * self.trust.sigmoid().view(-1, *[1] * mean.ndim)
            return torch.where(present[0] > 0, logits[0] + (weights * logits[1:]).sum(0), mean)
        shares = [
            there * torch.cat([self.masks(each), self.anatomy(each)], 1)
            for each, there in zip(maps, present, strict=True)
        ]
        if self.fusion == "max":
            return torch.where(count > 1, self.segmentor(torch.stack(shares).amax(0)).float(), mean)
        corrected = logits[0] + self.segmentor(torch.cat(shares, 1)).float()
        return torch.where(count * present[0] > 1, corrected, mean)

    def forward(self, image: Tensor) -> Tensor:
        """Return the class logits."""
        maps, present = self.maps(image.split(1, 1)), presence(image)
        return self.unet.enlarge(self.fuse(self.align(maps, present), present), image.shape[2:])


def presence(image: Tensor) -> list[Tensor]:
    """Return whether each modality is present, as `(B, 1, ...)`. An empty patch has the first."""
    first, *rest = (image.abs().amax(tuple(range(2, image.ndim)), True) > 0).float().split(1, 1)
    return [torch.maximum(first, 1 - torch.stack(rest).amax(0)), *rest]


def first_present(values: Sequence[Tensor], present: Sequence[Tensor]) -> Tensor:
    """Return each sample's values of the first modality that it has."""
    chosen = values[-1]
    for value, there in zip(values[-2::-1], present[-2::-1], strict=True):
        chosen = torch.where(there > 0, value, chosen)
    return chosen
