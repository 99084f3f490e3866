"""Batches of random 2D or 3D patches from the cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.batch import Batch, Motion, Streams
from medisent.apps.segmentation.cycles import Cycles
from medisent.apps.segmentation.pseudo_labels import PseudoLabel, PseudoLabels
from medisent.data.augmentation import Augmentation
from medisent.data.augmentation.regions import in_style, style_of
from medisent.data.cache import Case
from medisent.data.cutting import Cutter, choose, cut
from medisent.data.manifests.classes import IGNORED
from medisent.data.resident import ResidentScans
from medisent.data.sampler import Sampler
from medisent.data.transfer import send


class Source(NamedTuple):
    """Where a patch is cut from."""

    case: Case
    pseudo_label: PseudoLabel | None = None


class PatchSampler(Sampler):
    """Draws labelled, pseudo-labelled and unlabelled patches, as `streams` asks."""

    def __init__(
        self,
        cases: Sequence[Case],
        augmentation: Augmentation,
        *,
        batch_size: int,
        streams: Streams,
    ) -> None:
        data = augmentation.data
        self.labelled = [case for case in cases if any(case.annotated)]
        of_target = [case for case in cases if case.modality == data.target]
        self.unlabelled = of_target or [case for case in cases if not any(case.annotated)]
        self.domains = sorted({case.domain for case in cases})
        self.data, self.batch_size, self.streams = data, batch_size, streams
        self.augmentation, self.cutter = augmentation, Cutter(cases, augmentation)
        self.cines = [case for case in self.unlabelled if case.frames > 1]
        self.cycles, self.pseudo_labels = Cycles(), PseudoLabels(self.unlabelled)
        self.resident: dict[torch.device, ResidentScans] = {}

    def state_dict(self, *, finished: bool = False) -> dict[str, Any]:
        """Return the pseudo-labels."""
        return self.pseudo_labels.state_dict(finished=finished)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the pseudo-labels from `state_dict`."""
        self.pseudo_labels.load_state_dict(state)

    def renew_pseudo_labels(self, pseudo_label: Callable[[np.ndarray], np.ndarray]) -> None:
        """Pseudo-label the next unlabelled scans, within the time that one step allows."""
        patches = self.batch_size + (self.streams.unlabelled if self.unlabelled else 0)
        self.pseudo_labels.renew(pseudo_label, patches * math.prod(self.cutter.patch_size))

    def draw(self, random: np.random.Generator, device: torch.device) -> Any:
        """Return a `Batch`. A subclass may return a tuple that holds one."""
        data, streams = self.data, self.streams
        unlabelled = streams.unlabelled if self.unlabelled else 0
        pool, pseudo_labelled = self.pseudo_labels.pool, 0
        if pool:  # one patch at least keeps a true label
            wanted = round(streams.pseudo_share * self.batch_size)
            pseudo_labelled = min(wanted, self.batch_size - 1)
        labelled = self.batch_size - pseudo_labelled
        meta_test = (labelled + 1) // 2 if streams.episodes else 0
        sources = [
            *map(Source, choose(self.unlabelled, unlabelled, random)),
            *map(self._pseudo_labelled, choose(pool, pseudo_labelled, random)),
            *map(Source, self._labelled(labelled, meta_test, random)),
        ]
        cases = [source.case for source in sources]
        warps = self.cutter.warps(len(cases), random)
        if device not in self.resident:
            self.resident[device] = ResidentScans(self.labelled, device)
        size, resident = self.cutter.reach(warps), self.resident[device]
        crops = [self._crop(source, size, random, resident) for source in sources]
        image, label = self.cutter.warp(crops, warps, device)
        annotated = torch.tensor([case.annotated for case in cases])
        if pseudo_labelled and streams.real_styles:
            self._lend_styles(image[unlabelled:], label[unlabelled:], pseudo_labelled, random)
        axes = tuple(range(2, image.ndim))
        present = image.abs().amax(axes, True) > 0 if data.loose_channels else None
        copies = min(unlabelled + streams.restyled, len(cases)) if streams.restyled else 0
        styled, label = self.augmentation(image, label, random, copies)
        label[:unlabelled] = IGNORED
        image, restyled = styled.split([len(cases), copies])
        return Batch(
            image=image if present is None else image * present,  # a missing modality stays 0
            label=label,
            annotated=send(annotated, device),
            restyled=restyled,
            domain=send(torch.tensor([self.domains.index(c.domain) for c in cases]), device),
            unlabelled=unlabelled,
            pseudo_labelled=pseudo_labelled,
            meta_test=meta_test,
            motion=self._motion(random, device) if streams.motion else None,
        )

    def _lend_styles(
        self, image: Tensor, label: Tensor, donors: int, random: np.random.Generator
    ) -> None:
        """Restyle some patches in place, in the styles of the batch's first `donors` patches."""
        chosen = np.flatnonzero(random.random(len(image) - donors) < self.streams.real_styles)
        if len(chosen):
            takers, givers = (donors + chosen).tolist(), choose(range(donors), len(chosen), random)
            style = style_of(image[givers], label[givers], 1 + len(self.data.classes or ()))
            image[takers] = in_style(image[takers], label[takers], style)

    def _labelled(self, count: int, meta_test: int, random: np.random.Generator) -> list[Case]:
        """Draw cases, of which the last `meta_test` are of one domain and the rest of others."""
        if not meta_test:
            return choose(self.labelled, count, random)
        (domain,) = choose(sorted({case.domain for case in self.labelled}), 1, random)
        held_out = [case for case in self.labelled if case.domain == domain]
        others = [case for case in self.labelled if case.domain != domain] or held_out
        return choose(others, count - meta_test, random) + choose(held_out, meta_test, random)

    def _pseudo_labelled(self, label: PseudoLabel) -> Source:
        case = self.unlabelled[label.case]
        case = case._replace(points=np.array(label.points), annotated=(True,) * len(case.annotated))
        return Source(case, label)

    def _motion(self, random: np.random.Generator, device: torch.device) -> Motion:
        """Draw pairs of cine frames that share a warp and a style, so only motion differs."""
        warps = self.cutter.warps(self.streams.motion, random)
        size, crops, times = self.cutter.reach(warps), [], []
        for case in choose(self.cines, len(warps), random):
            frames, phases = self.cycles.pair(case, random)
            centre = self.cutter.centre(case, random)
            both = np.concatenate([cut(case.image(frame), centre, size) for frame in frames])
            crops.append((torch.from_numpy(both).float(), torch.zeros(size)))
            times.append((phases[0], phases[1] - phases[0]))
        earlier, later = self.cutter.warp(crops, warps, device)[0].chunk(2, 1)
        earlier, later = self.augmentation.restyle(torch.cat([earlier, later], 2)).chunk(2, 2)
        return Motion(earlier, later, earlier.new_tensor(times))

    def _crop(
        self, source: Source, size: list[int], random: np.random.Generator, resident: ResidentScans
    ) -> tuple[Tensor, Tensor]:
        case, pseudo_label = source
        frame = pseudo_label.frame if pseudo_label else int(random.integers(case.frames))
        centre, artefacts = self.cutter.centre(case, random), self.augmentation.draw(random)
        if case in resident and not (artefacts or pseudo_label):  # TorchIO works on the CPU
            return resident.crop(case, centre, size)
        label = np.zeros(size, np.int16)
        if any(case.annotated):
            whole = pseudo_label.label(case.shape[1:]) if pseudo_label else case.label()
            label = cut(whole, centre, size)
        patch = torch.from_numpy(cut(case.image(frame), centre, size)).float()
        return self.augmentation.on_crop(patch, torch.from_numpy(label), artefacts)
