"""A trained `counterfactual` run, ready to change the attributes of whole scans."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.counterfactual.method import as_inputs
from medisent.apps.counterfactual.settings import CounterfactualSettings
from medisent.apps.counterfactual.swelling import swelling
from medisent.data.grid import NetworkGrid, intensity_scale, resize
from medisent.data.manifests.attributes import Attribute
from medisent.data.views import Framing, ScanViews
from medisent.errors import ManifestError, SettingsError, suggest
from medisent.inference.transforms import Scan, load_label
from medisent.inference.view_model import ViewModel
from medisent.io.resample import resample
from medisent.io.volume import Volume, synthetic_like
from medisent.settings import from_config

#: Where a view is a part of its slice, the change fades out over so many voxels.
RIM = 4
#: A deformation makes a structure at most so many times larger or smaller.
MOST_RATIO = 10.0


class Counterfactual(NamedTuple):
    """A synthetic scan, and the attributes before and after. `flags` names any that is unusual.

    Attributes:
        label: The given one, moved along, if a structure's volume was changed by a deformation.
    """

    image: Volume
    before: dict[str, Any]
    after: dict[str, Any]
    flags: tuple[str, ...]
    label: Volume | None = None


class CounterfactualModel(ViewModel):
    """Makes a counterfactual: infers a scan's noise, sets attributes, and renders it again."""

    DOES = "make counterfactuals"
    WRITER = "medisent.apps.counterfactual.writer:CounterfactualWriter"
    EVALUATION = "medisent.apps.counterfactual.evaluation:evaluate"
    TAKES_JUDGE = True

    @property
    def options(self) -> CounterfactualSettings:
        """The `model` section."""
        assert isinstance(self.settings.model, CounterfactualSettings)
        return self.settings.model

    @property
    def attributes(self) -> dict[str, Attribute]:
        """The attributes of the causal graph, causes before effects."""
        return {
            from_config(attribute.name): attribute for attribute in self.options.attributes or ()
        }

    def framing(self, volume: Volume) -> Framing:
        """Return where to crop a scan: on every slice."""
        return super().framing(volume)._replace(slices=None)

    def parsed(self, given: Mapping[str, Any]) -> dict[int, float]:
        """Return values by the index of their attribute, and refuse any that is unknown."""
        names, found = list(self.attributes), {}
        for key, value in given.items():
            if (name := str(key).strip().lower()) not in names:
                raise SettingsError(
                    f"The run's graph has no attribute {key!r}. {suggest(name, names)}"
                )
            if value is None or not str(value).strip():
                raise SettingsError(f"The {name} has no value. Give one, as in {name}=VALUE.")
            found[names.index(name)] = self.attributes[name].parse(str(value))
        return found

    def counterfactual(
        self,
        scan: Scan,
        attributes: Mapping[str, Any],
        do: Mapping[str, Any],
        *,
        label: Scan | None = None,
        series: str | int | None = None,
    ) -> Counterfactual:
        """Return a scan as it would be, had some of its attributes been others.

        Args:
            scan: A path or a volume. The result is on its grid and in its units.
            attributes: The scan's true attributes. Any that the graph lacks are not used.
            do: The attributes to set. Their descendants follow.
            label: For a run with `model.centred: label`, or one that deforms structures. Unless it
                names its classes, they have the values that they had in training.
            series: Which scan of a DICOM folder, as for `read_volume`.
        """
        named = {str(key).strip().lower(): value for key, value in attributes.items()}
        if lacking := [name for name in self.attributes if named.get(name) in (None, "")]:
            raise ManifestError(
                f"The scan's {' and '.join(lacking)} must be known. Fill in the manifest, or give "
                f"--given {lacking[0]}=VALUE."
            )
        before = torch.tensor(
            [[*self.parsed({n: named[n] for n in self.attributes}).values()]]
        ).float()
        after = self.intervened(before, {k: torch.tensor([v]) for k, v in self.parsed(do).items()})
        channels = self.channels_of(scan, series)
        marks = None if label is None else load_label(label, channels[0])
        deformed, drawn = self._deformed(marks), after.clone()
        drawn[:, list(deformed)] = before[:, list(deformed)]
        frames = [
            self._changed(channels[0].at(frame), views, before, drawn)
            for frame, views in enumerate(self.views(channels, marks, None))
        ]
        old, new = self._shown(before[0]), self._shown(after[0])
        flags = tuple(
            (
                f"The {name} of {new[name]:g} is beyond training's range of "
                f"{attribute.span[0]:g} to "
                f"{attribute.span[1]:g}."
            )
            for name, attribute in self.attributes.items()
            if not attribute.levels and not attribute.span[0] <= new[name] <= attribute.span[1]
        )
        image, moved = synthetic_like(channels[0], np.stack(frames, -1)), None
        if marks and not drawn.equal(after):
            asked = (after / before)[0, list(deformed)]
            ratios = asked.clamp(1 / MOST_RATIO, MOST_RATIO)
            image, moved = self._swollen(image, marks, list(deformed.values()), ratios.tolist())
            if not ratios.equal(asked):
                flags += (f"No volume was changed more than {MOST_RATIO:g} times.",)
        if len(deformed) < len(self.options.deformed):
            flags += (
                "A structure has no label, so the decoder drew it anew in place of deforming it.",
            )
        return Counterfactual(replace(image, flags=flags), old, new, flags, moved)

    def _deformed(self, label: Volume | None) -> dict[int, list[int]]:
        """Return the label's values of each class to deform, by the index of its attribute."""
        found = {}
        for name, usual in self.options.deformed.items() if label else ():
            assert label is not None
            values = [label.classes.get(name, -1)] if label.classes else usual
            if np.isin(label.array, values).any((0, 1, 2)).all():
                found[list(self.attributes).index(f"{name}_ml")] = values
        return found

    def _swollen(
        self, image: Volume, label: Volume, classes: list[list[int]], ratios: list[float]
    ) -> tuple[Volume, Volume]:
        """Return the scan and the label, deformed so that class volumes change by `ratios`."""
        spacing_mm, place = self.settings.data.spacing_mm or (), image.at(0)
        grid, shape, fields = NetworkGrid.of(place, spacing_mm), place.array.shape, []
        for frame in map(label.at, range(label.frames)):
            masks = (grid.orientation.apply(np.isin(frame.array, values)) for values in classes)
            coarse = [resize(torch.from_numpy(m.astype(np.float32)), grid.shape) for m in masks]
            field = swelling(torch.stack(coarse), ratios, spacing_mm)
            fields.append(grid.displacement_mm(field, image.affine))

        def moved(volume: Volume, *, nearest: bool) -> Volume:
            frames = [
                resample(
                    volume.at(n), shape, image.affine, fields[n % len(fields)], nearest=nearest
                )
                for n in range(volume.frames)
            ]
            return replace(volume, array=np.stack(frames, -1).reshape(volume.array.shape))

        return moved(image, nearest=False), replace(moved(label, nearest=True), synthetic=True)

    @torch.inference_mode()
    def intervened(self, values: Tensor, do: Mapping[int, Tensor]) -> Tensor:
        """Return attributes `(n, A)` after some columns are set. The unaffected stay exactly."""
        about, result = list(self.attributes.values()), values.clone()
        for index, column in do.items():
            result[:, index] = column
        before, wanted = (as_inputs(table.to(self.device), about) for table in (values, result))
        after = self.network.intervene(before, {at: wanted[at] for at in do})  # type: ignore[operator]
        for index, (attribute, old, new) in enumerate(zip(about, before, after, strict=True)):
            if index not in do and new is not old:
                result[:, index] = (
                    new.argmax(1) if attribute.levels else attribute.restored(new[:, 0])
                ).cpu()
        return result

    @torch.inference_mode()
    def change(self, images: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Return the difference images for views `(n, C, *size)` whose attributes change."""
        network: Any = self.network
        about = list(self.attributes.values())
        parts = zip(
            *(tensor.to(self.device).split(64) for tensor in (images, before, after)), strict=True
        )
        changes = [
            network.change(image, *(network.causes(as_inputs(table, about)) for table in values))
            for image, *values in parts
        ]
        return torch.cat(changes).cpu()

    def _shown(self, values: Tensor) -> dict[str, Any]:
        pairs = zip(self.attributes.items(), values.tolist(), strict=True)
        return {name: attribute.shown(value) for (name, attribute), value in pairs}

    def _changed(self, volume: Volume, views: ScanViews, *values: Tensor) -> np.ndarray:
        before, after = (row.expand(len(views.images), -1) for row in values)
        change = self.change(views.images, before, after)[:, 0]
        for axis, (width, length) in enumerate(
            zip(change.shape[1:], views.grid.shape, strict=False), 1
        ):
            if width < length:
                places = torch.arange(width) + 0.5
                fade = (torch.minimum(places, width - places) / RIM).clamp(max=1)
                change = (change.movedim(axis, -1) * fade).movedim(-1, axis)
        zero, unit = intensity_scale(volume.array, self.settings.data)
        low = min(float(volume.array.min()), zero)
        high = max(float(volume.array.max()), zero + unit)
        return (volume.array + unit * views.pasted(change)).clip(low, high).astype(np.float32)
