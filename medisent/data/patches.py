"""Batches of random 2D or 3D patches from the cache."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from medisent import fields
from medisent.data.artefacts import Artefacts
from medisent.data.augmentation import (
    cut_and_mix,
    random_bends,
    random_swellings,
    random_warps,
    restyle,
    stain,
    warp,
)
from medisent.data.batch import Batch, Motion, Sides, Streams
from medisent.data.cache import Case
from medisent.data.classes import IGNORED
from medisent.data.cycles import Cycles
from medisent.data.pseudo import Guess, PseudoLabels
from medisent.data.settings import DataSettings

Item = TypeVar("Item")


class Source(NamedTuple):
    """Where a patch is cut from."""

    case: Case
    guess: Guess | None = None


def _choose(pool: Sequence[Item], count: int, random: np.random.Generator) -> list[Item]:
    return [pool[index] for index in random.integers(max(len(pool), 1), size=count)]


def cut(array: np.ndarray, centre: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """Cut a box from `(..., x, y, z)`, with zeros outside. A 2D size gives the centre's slice."""
    if len(size) == 2:
        array = array[..., centre[2]]
    box = np.zeros((*array.shape[: -len(size)], *size), array.dtype, order="F")
    source, target = ([slice(None)] * (array.ndim - len(size)) for _ in range(2))
    for middle, width, length in zip(centre, size, array.shape[-len(size) :], strict=False):
        start = middle - width // 2
        low = min(max(start, 0), length)
        high = max(min(start + width, length), low)
        source.append(slice(low, high))
        target.append(slice(low - start, high - start))
    box[tuple(target)] = array[tuple(source)]
    return box


def cut_mirrored(array: np.ndarray, centre: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """As `cut`, but mirrored beyond the edges. A critic would take black corners for a style."""
    if len(size) == 2:
        array = array[..., centre[2]]
    for axis, (middle, width) in enumerate(zip(centre, size, strict=False), -len(size)):
        length = array.shape[axis]
        places = (np.arange(width) + middle - width // 2) % (2 * length)
        array = array.take(np.minimum(places, 2 * length - 1 - places), axis)
    return array


class Patches:
    """Draws batches. A batch depends on the generators' states alone, so runs can resume."""

    def __init__(
        self,
        cases: Sequence[Case],
        data: DataSettings,
        *,
        batch_size: int,
        streams: Streams,
        pairs: Sequence[Case] = (),
    ) -> None:
        assert data.patch_size is not None
        assert data.spacing_mm is not None
        self.labelled = [case for case in cases if any(case.annotated)]
        self.sides = [[c for c in cases if c.modality == n] for n in (data.source, data.target)]
        self.unlabelled = self.sides[1] or [case for case in cases if not any(case.annotated)]
        self.pairs = pairs
        self.domains = sorted({case.domain for case in cases})
        self.modalities = sorted({case.modality for case in cases})
        self.data, self.batch_size, self.streams = data, batch_size, streams
        self.patch_size = data.patch_size
        self.artefacts = Artefacts(data.artefacts or {}, data.spacing_mm)
        self.spacings_mm = sorted({round(case.spacing_mm, 2) for case in cases})
        self.cines = [case for case in self.unlabelled if case.frames > 1]
        self.cycles, self.pseudo = Cycles(), PseudoLabels(self.unlabelled)

    def draw(self, random: np.random.Generator, device: torch.device) -> Batch:
        """Return one batch, using `random` and torch's generator."""
        empty = torch.empty(0, device=device)
        batch = Batch(empty, empty, empty, empty, empty, empty, 0)
        return (self._supervised(random, device) if self.labelled else batch)._replace(
            sides=self._sides(random, device) if self.streams.sides else None,
            pairs=self._pairs(random, device) if self.streams.pairs and self.pairs else None,
        )

    def _supervised(self, random: np.random.Generator, device: torch.device) -> Batch:
        data, streams = self.data, self.streams
        unlabelled = streams.unlabelled if self.unlabelled else 0
        guesses = self.pseudo.guesses
        guessed = min(round(streams.guessed * self.batch_size), self.batch_size - 1) * bool(guesses)
        apart = (self.batch_size - guessed + 1) // 2 * streams.episodes
        sources = [
            *map(Source, _choose(self.unlabelled, unlabelled, random)),
            *map(self._guessed, _choose(guesses, guessed, random)),
            *map(Source, self._labelled(self.batch_size - guessed, apart, random)),
        ]
        cases = [source.case for source in sources]
        warps = random_warps(len(cases), data, random, self.spacings_mm)
        crops = [self._crop(source, self._reach(warps), random) for source in sources]
        image, label = self._warp(crops, warps, device)
        label[:unlabelled] = IGNORED
        annotated = torch.tensor([case.annotated for case in cases], device=device)
        if data.cutmix:
            cut_and_mix(image[unlabelled:], label[unlabelled:], annotated[unlabelled:], data.cutmix)
        image = stain(image, label, annotated.shape[1], data.stains)
        twice = streams.restyled and min(unlabelled + streams.restyled, len(cases))
        styled = restyle(torch.cat([image, image[:twice]]), data)
        return Batch(
            image=styled[: len(cases)],
            label=label,
            annotated=annotated,
            restyled=styled[len(cases) :],
            domain=torch.tensor([self.domains.index(c.domain) for c in cases], device=device),
            modality=torch.tensor(
                [self.modalities.index(c.modality) for c in cases], device=device
            ),
            unlabelled=unlabelled,
            guessed=guessed,
            apart=apart,
            motion=self._motion(random, device) if streams.motion else None,
        )

    def _labelled(self, count: int, apart: int, random: np.random.Generator) -> list[Case]:
        if not apart:
            return _choose(self.labelled, count, random)
        (domain,) = _choose(sorted({case.domain for case in self.labelled}), 1, random)
        own, rest = ([c for c in self.labelled if (c.domain == domain) == side] for side in (1, 0))
        return _choose(rest or own, count - apart, random) + _choose(own, apart, random)

    def _guessed(self, guess: Guess) -> Source:
        case = self.unlabelled[guess.case]
        case = case._replace(points=np.array(guess.points), annotated=(True,) * len(case.annotated))
        return Source(case, guess)

    def _motion(self, random: np.random.Generator, device: torch.device) -> Motion:
        """Both frames get one warp and one appearance, so that only the motion differs."""
        warps = random_warps(self.streams.motion, self.data, random, self.spacings_mm)
        size, crops, times = self._reach(warps), [], []
        for case in _choose(self.cines, len(warps), random):
            frames, phases = self.cycles.pair(case, random)
            centre = self._centre(case, random)
            both = np.concatenate([cut(case.image(frame), centre, size) for frame in frames])
            crops.append((torch.from_numpy(both).float(), torch.zeros(size)))
            times.append((phases[0], phases[1] - phases[0]))
        earlier, later = self._warp(crops, warps, device)[0].chunk(2, 1)
        earlier, later = restyle(torch.cat([earlier, later], 2), self.data).chunk(2, 2)
        return Motion(earlier, later, earlier.new_tensor(times))

    def _sides(self, random: np.random.Generator, device: torch.device) -> Sides:
        """Each patch is drawn on its own, so two modalities of one subject never meet."""
        count, pools = self.streams.sides, (self.labelled or self.sides[0], self.sides[1])
        cases = [case for pool in pools for case in _choose(pool, count, random)]
        image, label = self._plain(cases, random, device)
        side = torch.arange(2, device=device).repeat_interleave(count)
        annotated = torch.tensor([case.annotated for case in cases[:count]], device=device)
        return Sides(image, restyle(image, self.data), side, label[:count], annotated)

    def _pairs(self, random: np.random.Generator, device: torch.device) -> Tensor:
        """The moving image gets a random warp, which is then forgotten."""
        cases = _choose(self.pairs, self.streams.pairs, random)
        moving, fixed = self._plain(cases, random, device)[0].chunk(2, 1)
        field = fields.random_fields(moving, self.streams.misalignment, self.data.spacing_mm or ())
        return torch.cat([fields.warp(moving, field), fixed], 1)

    def _plain(
        self, cases: Sequence[Case], random: np.random.Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Warped patches with no change of appearance."""
        warps = random_warps(len(cases), self.data, random, self.spacings_mm)
        size, crops = self._reach(warps), []
        for case in cases:
            centre, label = self._centre(case, random), np.zeros(size, np.int16)
            image = cut_mirrored(case.image(int(random.integers(case.frames))), centre, size)
            if any(case.annotated):
                label = cut_mirrored(case.label(), centre, size)
            crops.append((torch.from_numpy(image).float(), torch.from_numpy(label)))
        return self._warp(crops, warps, device)

    def _reach(self, warps: np.ndarray) -> list[int]:
        """Crops hold every warped patch, and share its parity so that no warp means no blur."""
        reach = (np.abs(warps) @ self.patch_size).max(axis=0)
        margins = np.ceil((reach - self.patch_size) / 2 - 1e-6).astype(int)
        return (2 * margins + self.patch_size).tolist()

    def _warp(
        self,
        crops: Sequence[tuple[Tensor, Tensor]],
        warps: np.ndarray,
        device: torch.device,
    ) -> tuple[Tensor, Tensor]:
        images, labels = (torch.stack(part).to(device) for part in zip(*crops, strict=True))
        data, size = self.data, self.patch_size
        bends, matrices = None, torch.from_numpy(warps).float().to(device)
        if data.swell:
            bends = random_swellings(warp(images, labels, matrices, size)[1], data.swell)
        if elastic := max(data.elastic, data.bigaug):
            more = random_bends(len(crops), size, elastic).to(device)
            bends = more if bends is None else bends + more
        return warp(images, labels, matrices, size, bends)

    def _crop(
        self, source: Source, size: Sequence[int], random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        case, guess = source
        image = case.image(guess.frame if guess else int(random.integers(case.frames)))
        centre, label = self._centre(case, random), np.zeros(size, np.int16)
        if any(case.annotated):
            label = cut(guess.label(case.shape[1:]) if guess else case.label(), centre, size)
        patch = torch.from_numpy(cut(image, centre, size)).float()
        return self.artefacts(patch, torch.from_numpy(label), random)

    def _centre(self, case: Case, random: np.random.Generator) -> list[int]:
        anywhere, jitter, (on_structure, any_slice, which) = random.random((3, 3)).tolist()
        point = None
        if len(case.points) and on_structure < self.data.foreground:
            point = case.points[int(which * len(case.points))].tolist()
        centre = []
        for axis, (length, width) in enumerate(
            zip(case.shape[1:], [*self.patch_size, 1], strict=False)
        ):
            # The patch may overhang the scan a little, since windows do at inference.
            margin = min(width, length) * 3 // 8
            place = margin + int(anywhere[axis] * (length - 2 * margin))
            # Half of the 2D patches take any slice: those beyond a structure teach where it ends.
            if point and (width > 1 or any_slice < 0.5):
                place = point[axis] + round((jitter[axis] - 0.5) * 0.4 * width)
            centre.append(min(max(place, margin), length - margin - 1))
        return centre
