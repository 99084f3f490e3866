"""Batches of random 2D or 3D patches from the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.data.artefacts import Artefacts
from medisent.data.augmentation import cut_and_mix, restyle, stain
from medisent.data.batch import Batch, Motion, Streams
from medisent.data.cache import Case
from medisent.data.classes import IGNORED
from medisent.data.cutting import Cutter, choose, cut
from medisent.data.cycles import Cycles
from medisent.data.lesions import LesionPools
from medisent.data.pseudo import Guess, PseudoLabels
from medisent.data.settings import DataSettings
from medisent.data.sides import draw_pairs, draw_sides
from medisent.data.swatches import draw_swatches


class Source(NamedTuple):
    """Where a patch is cut from."""

    case: Case
    guess: Guess | None = None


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
        assert data.spacing_mm is not None
        self.labelled = [case for case in cases if any(case.annotated)]
        self.sides = [[c for c in cases if c.modality == n] for n in (data.source, data.target)]
        self.unlabelled = self.sides[1] or [case for case in cases if not any(case.annotated)]
        self.pairs = pairs
        self.sites = [[c for c in cases if (c.domain, c.modality) == key] for key in streams.sites]
        self.domains = sorted({case.domain for case in cases})
        self.modalities = sorted({case.modality for case in cases})
        self.data, self.batch_size, self.streams = data, batch_size, streams
        self.cutter = Cutter(cases, data)
        self.lesions = LesionPools(cases, self.cutter, streams) if streams.lesions else None
        self.artefacts = Artefacts(data.artefacts or {}, data.spacing_mm)
        self.cines = [case for case in self.unlabelled if case.frames > 1]
        self.cycles, self.pseudo = Cycles(), PseudoLabels(self.unlabelled)

    def draw(self, random: np.random.Generator, device: torch.device) -> Batch:
        """Return one batch, using `random` and torch's generator."""
        streams, empty, given = self.streams, torch.empty(0, device=device), (random, device)
        batch = Batch(empty, empty, empty, empty, empty, empty, 0)
        if self.labelled and not streams.unpaired:
            batch = self._supervised(*given)
        if streams.sites:
            swatches = draw_swatches(self.cutter, self.sites, self.batch_size, *given)
            batch = batch._replace(swatches=swatches)
        if streams.sides:
            pools = self.labelled or self.sides[0], self.sides[1]
            batch = batch._replace(sides=draw_sides(self.cutter, pools, streams, *given))
        if streams.pairs and self.pairs:
            batch = batch._replace(pairs=draw_pairs(self.cutter, self.pairs, streams, *given))
        return batch._replace(lesions=self.lesions.draw(*given) if self.lesions else None)

    def _supervised(self, random: np.random.Generator, device: torch.device) -> Batch:
        data, streams = self.data, self.streams
        unlabelled = streams.unlabelled if self.unlabelled else 0
        guesses = self.pseudo.guesses
        guessed = min(round(streams.guessed * self.batch_size), self.batch_size - 1) * bool(guesses)
        apart = (self.batch_size - guessed + 1) // 2 * streams.episodes
        sources = [
            *map(Source, choose(self.unlabelled, unlabelled, random)),
            *map(self._guessed, choose(guesses, guessed, random)),
            *map(Source, self._labelled(self.batch_size - guessed, apart, random)),
        ]
        cases = [source.case for source in sources]
        warps = self.cutter.warps(len(cases), random)
        crops = [self._crop(source, self.cutter.reach(warps), random) for source in sources]
        image, label = self.cutter.warp(crops, warps, device)
        label[:unlabelled] = IGNORED
        annotated = torch.tensor([case.annotated for case in cases])
        if data.cutmix:
            cut_and_mix(image[unlabelled:], label[unlabelled:], annotated[unlabelled:], data.cutmix)
        there = image.abs().amax(tuple(range(2, image.ndim)), True) > 0
        image = stain(image, label, annotated.shape[1], data.stains)
        twice = streams.restyled and min(unlabelled + streams.restyled, len(cases))
        styled = restyle(torch.cat([image, image[:twice]]), data)
        return Batch(
            image=styled[: len(cases)] * there if data.loose_channels else styled[: len(cases)],
            label=label,
            annotated=annotated.to(device),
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
            return choose(self.labelled, count, random)
        (domain,) = choose(sorted({case.domain for case in self.labelled}), 1, random)
        own, rest = ([c for c in self.labelled if (c.domain == domain) == side] for side in (1, 0))
        return choose(rest or own, count - apart, random) + choose(own, apart, random)

    def _guessed(self, guess: Guess) -> Source:
        case = self.unlabelled[guess.case]
        case = case._replace(points=np.array(guess.points), annotated=(True,) * len(case.annotated))
        return Source(case, guess)

    def _motion(self, random: np.random.Generator, device: torch.device) -> Motion:
        """Both frames get one warp and one appearance, so that only the motion differs."""
        warps = self.cutter.warps(self.streams.motion, random)
        size, crops, times = self.cutter.reach(warps), [], []
        for case in choose(self.cines, len(warps), random):
            frames, phases = self.cycles.pair(case, random)
            centre = self.cutter.centre(case, random)
            both = np.concatenate([cut(case.image(frame), centre, size) for frame in frames])
            crops.append((torch.from_numpy(both).float(), torch.zeros(size)))
            times.append((phases[0], phases[1] - phases[0]))
        earlier, later = self.cutter.warp(crops, warps, device)[0].chunk(2, 1)
        earlier, later = restyle(torch.cat([earlier, later], 2), self.data).chunk(2, 2)
        return Motion(earlier, later, earlier.new_tensor(times))

    def _crop(
        self, source: Source, size: Sequence[int], random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        case, guess = source
        image = case.image(guess.frame if guess else int(random.integers(case.frames)))
        centre, label = self.cutter.centre(case, random), np.zeros(size, np.int16)
        if any(case.annotated):
            label = cut(guess.label(case.shape[1:]) if guess else case.label(), centre, size)
        patch = torch.from_numpy(cut(image, centre, size)).float()
        return self.artefacts(patch, torch.from_numpy(label), random)
