"""Several runs that segment together, by the mean of their probabilities."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.doubt import Calibration
from medisent.apps.segmentation.model import Segmenter
from medisent.data.grid import resize
from medisent.data.manifests.classes import BACKGROUND
from medisent.data.manifests.manifest import Row
from medisent.errors import RunError
from medisent.inference.inputs import Input
from medisent.inference.model import Model, WrongVerbError
from medisent.inference.transforms import ToMaskd
from medisent.io.series import Series
from medisent.io.volume import Volume
from medisent.slabs import along_z, slices_in_slab


class Ensemble(Segmenter):
    """Several runs that segment together. Members may be of any bundle, and 2D or 3D.

    It takes scans, and numbers its classes, as its first member does. It removes stray pieces only
    in the ways that all members do. If any member is a model of hearts, so is the ensemble.

    Args:
        members: Loaded runs that segment.
        name: For tables. By default the members' own.
        of_folds: Whether they are the folds of one run, of which one may have met no example of a
            rare class.
    """

    def __init__(self, members: Sequence[Model], name: str = "", *, of_folds: bool = False) -> None:
        segmenters = [member.needs(Segmenter) for member in members]
        by_size = sorted(segmenters, key=lambda member: -len(member.classes))
        self.members = sorted(by_size, key=lambda member: not member.options.cardiac)
        first = self.members[0]
        for member in self.members[1:]:
            _check_alike(first, member, may_lack_classes=of_folds)
        vars(self).update(vars(first), members=self.members)
        options = first.options.model_copy(update=(cleanup := _common_cleanup(self.members)))
        self.classes = dict(by_size[0].classes)
        for key, value in (pair for member in self.members for pair in member.classes.items()):
            taken = self.classes.values()
            self.classes.setdefault(key, max(taken) + 1 if value in taken else value)
        classes = {"classes": list(self.classes), "class_values": self.classes}
        data = first.settings.data.model_copy(update=classes)
        self.settings = first.settings._replace(model=options, data=data)
        if "postprocessing" not in first.edits:
            self.postprocessing = ToMaskd(**cleanup, classes=list(self.classes))
        self.review = copy.copy(first.review)
        self.review.calibration = _mean_calibration([m.review.calibration for m in self.members])
        self.cohorts = [cohort for member in self.members for cohort in member.cohorts]
        self.notices = list({notice: None for member in self.members for notice in member.notices})
        self.weights_sha256 = _digest(member.weights_sha256 for member in self.members)
        self.fingerprint = _digest(member.fingerprint for member in self.members)
        names = " + ".join(member.name for member in self.members)
        self.name = f"{name} {self.weights_sha256[:8]}" if name else names

    def inputs(self, rows: Sequence[Row], split: str | None, modality: str | None) -> list[Input]:
        """Return the scans of a manifest's split."""
        return self.members[0].inputs(rows, split, modality)

    def channels_of(self, scan: Any, series: Series) -> list[Volume]:
        """Return a scan, or a list of its channels, as volumes on one grid."""
        return self.members[0].channels_of(scan, series)

    def for_modality(self, modality: str | None) -> Self:
        """Return the ensemble of each member's model for that modality."""
        members = [member.for_modality(modality) for member in self.members]
        if members == self.members:
            return self
        changed = copy.copy(self)
        changed.members, changed.fingerprint = members, _digest(m.fingerprint for m in members)
        return changed

    def check_scan(self, channels: Sequence[Volume]) -> list[str]:
        """Refuse a scan that any member refuses; flag a scan that is unfamiliar to all members."""
        return _common_flags([member.check_scan(channels) for member in self.members])

    def size_flags(self, mask: Volume) -> list[str]:
        """Flag each class whose size is unusual for the training labels of all members."""
        return _common_flags([member.size_flags(mask) for member in self.members])

    def outputs(
        self, volumes: Sequence[Volume], frames: Iterable[int]
    ) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Yield the members' mean probabilities, on the finest of their grids along each axis."""
        first, *others = self.members
        streams = [first.outputs(volumes, frames)]
        streams += [member.outputs(volumes, range(volumes[0].frames)) for member in others]
        for outputs in zip(*streams, strict=True):
            shape = tuple(np.max([item["grid"].shape for item, _ in outputs], 0).tolist())
            mean = self._mean([probabilities for _, probabilities in outputs], shape)
            item = outputs[0][0] | {"mask_values": list(self.classes.values())}
            yield item | {"grid": item["grid"]._replace(shape=shape)}, mean

    def slabs(self, volumes: list[Volume]) -> tuple[dict[str, Any], Iterator[Tensor]]:
        """Return one frame's item, and the members' mean probabilities in slabs."""
        items, streams = zip(*(member.slabs(volumes) for member in self.members), strict=True)
        *plane, depth = shape = tuple(np.max([item["grid"].shape for item in items], 0).tolist())
        count = slices_in_slab(1 + len(self.classes), plane)
        aligned = (
            along_z(stream, item["grid"].shape[2], depth, count)
            for item, stream in zip(items, streams, strict=True)
        )
        means = (self._mean(s, (*plane, s[0].shape[3])) for s in zip(*aligned, strict=True))
        item = items[0] | {"mask_values": list(self.classes.values())}
        return item | {"grid": item["grid"]._replace(shape=shape)}, means

    def _mean(self, outputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """Average the members' probabilities. A member has no vote on a class that it never saw.

        For such a class it takes the mean of the other members, and shares out what is left.
        """
        names = [BACKGROUND, *self.classes]
        votes = [
            {
                name: channel
                for name, channel in zip([BACKGROUND, *member.classes], output, strict=True)
                if member.profile.has_seen(name)
                or not any(m.profile.has_seen(name) for m in self.members if name in m.classes)
            }
            for member, output in zip(self.members, outputs, strict=True)
        ]
        rare = {
            name: sum(resize(channel.float(), shape) for channel in cast) / len(cast)
            for name in names
            if len(cast := [vote[name] for vote in votes if name in vote]) < len(votes)
        }
        total = torch.zeros(len(names), *shape)
        for vote in votes:
            taken = {name: channel for name, channel in rare.items() if name not in vote}
            left = (1 - torch.as_tensor(sum(taken.values()))).clamp(min=0)
            for index, name in enumerate(names):
                total[index] += (
                    taken[name] if name in taken else resize(vote[name].float(), shape) * left
                )
        return total.div_(total.sum(0).clamp(min=1e-6) if rare else len(votes))

    def _refusal(self, kind: type[Model]) -> WrongVerbError:
        return WrongVerbError(f"An ensemble cannot {kind.DOES}. Give one of its runs.")


def _check_alike(first: Segmenter, other: Segmenter, *, may_lack_classes: bool) -> None:
    def traits(member: Segmenter) -> dict[str, object]:
        return {
            "classes": None if may_lack_classes else sorted(member.classes),
            "data.channels": member.channels,
            "data.loose_channels": member.settings.data.loose_channels,
            "edited postprocessing": member.edits.get("postprocessing"),
        }

    for (name, ours), theirs in zip(traits(first).items(), traits(other).values(), strict=True):
        if ours != theirs:
            raise RunError(
                f"The runs of an ensemble need the same {name}, but {first.name} has {ours} and "
                f"{other.name} has {theirs}. Segment with each run separately."
            )


def _common_flags(members: Sequence[list[str]]) -> list[str]:
    """Return the first member's flags, of the kinds that every member raised."""
    kinds = [{flag.partition(":")[0] for flag in flags} for flags in members]
    return [flag for flag in members[0] if flag.partition(":")[0] in set.intersection(*kinds)]


def _common_cleanup(members: Sequence[Segmenter]) -> dict[str, Any]:
    options = [member.options for member in members]
    return {
        "largest_component": all(each.largest_component for each in options),
        "each_class": all(each.each_class for each in options),
        "organs": [name for name in options[0].organs if all(name in o.organs for o in options)],
    }


def _mean_calibration(calibrations: Sequence[Calibration]) -> Calibration:
    usual = [each.usual_dice for each in calibrations if each.usual_dice is not None]
    return Calibration(
        edges=float(np.mean([each.edges for each in calibrations])),
        patches=float(np.mean([each.patches for each in calibrations])),
        spread=float(np.mean([each.spread for each in calibrations])),
        usual_dice=float(np.mean(usual)) if usual else None,
        always=[n for n in calibrations[0].always if all(n in c.always for c in calibrations)],
    )


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()
