"""Base classes of the methods that learn from views (fixed-size crops) and attributes."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from medisent.data.augmentation import Augmentation, RandStain
from medisent.data.manifests.attributes import Attribute, describe, with_volumes
from medisent.data.manifests.manifest import Row
from medisent.data.planning.plan import Plan, plan_without_masks
from medisent.data.settings import DataSettings
from medisent.data.view_sampler import ViewSampler, stored_size
from medisent.data.views import Framing, Sampling, Views, cache_views
from medisent.engine.method import Mapper, Method
from medisent.engine.model_settings import ModelSettings, Widths
from medisent.errors import SettingsError
from medisent.settings import Count, per_axis


class ViewSettings(ModelSettings):
    """The `model` section of a bundle that takes views."""

    COMPILES = False
    FIXED_SIZE = True
    UNUSED_DATA = ("classes", "source", "target", "labelled")

    widths: Widths = Field([16, 32, 64], description="The network's channels at each level")
    slices: Count | None = Field(
        None,
        description="How many evenly spread slices of each scan are cropped as 2D training "
        "images (views). Default: all",
    )
    centred: Literal["scan", "label"] = Field(
        "scan",
        description="Whether the fixed-size crops (views) are centred on the `scan`, or on its "
        "`label`",
    )
    attributes: list[Attribute] | None = Field(
        None,
        description="The categories or the range of each manifest column that the model uses. "
        "Default: from the training scans",
    )

    def names(self) -> list[str]:
        """Return the attributes that batches hold."""
        return []

    def sampling(self) -> Sampling:
        """Return how batches are sampled."""
        return Sampling()

    def size(self, data: DataSettings) -> list[int]:
        """Return a view's size, which is 64 until a manifest is read."""
        return per_axis(data.patch_size or [64], self.spatial_dims)

    def shape(self, data: DataSettings) -> dict[str, Any]:
        """Return the arguments that all networks of views have."""
        return {
            "channels": self.channels(data),
            "size": self.size(data),
            "widths": "@model::widths",
        }

    def check_augmentation(self, augmentation: Augmentation) -> None:
        """Refuse augmentations that need a label or a change of voxel size: views have neither."""
        stains = any(isinstance(step, RandStain) for step in augmentation.on_patches)
        if stains or augmentation.warp.swell or augmentation.warp.resolution:
            raise SettingsError(
                "The augmentations `stains`, `swell` and `resolution` have no meaning for this "
                "bundle. Leave them out."
            )

    def framing(self, data: DataSettings) -> Framing:
        """Return where a scan's views are placed."""
        known = tuple(self.attributes or ())
        return Framing(tuple(self.size(data)), self.slices, self.centred == "label", known)

    def choose(self, rows: Sequence[Row], data: DataSettings) -> tuple[list[Row], DataSettings]:
        """Return the rows, and refuse settings that apply only to segmentation."""
        if given := [name for name in self.UNUSED_DATA if getattr(data, name)]:
            raise SettingsError(f"data.{given[0]} has no meaning for this bundle. Leave it unset.")
        return list(rows), data

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Choose preprocessing and the validation subjects. No subject needs a label."""
        rows, data = self.choose([row for row in rows if row.split != "test"], data)
        sampling = self.sampling()
        used = [*self.names(), *filter(None, (sampling.group, sampling.time))]
        rows = with_volumes(rows, used)
        return plan_without_masks(rows, data, self.spatial_dims, seed, attributes=used)

    def resolved(self, plan: Plan) -> Self:
        """Describe each attribute, unless the run to resume or to start from has."""
        known = {attribute.name: attribute for attribute in self.attributes or ()}
        found = [known.get(name) or describe(name, plan.training) for name in self.names()]
        return self.model_copy(update={"attributes": found})

    def count(self, plan: Plan) -> int:
        """Return about how many training views there are."""
        facts = [plan.facts[row.case] for row in plan.training]
        most = 1 if self.spatial_dims == 3 else self.slices or 10**9
        return sum(scan.frames * min(scan.shape[2], most) for scan in facts)


class ViewMethod(Method):
    """A method whose batches are of the type `ViewBatch`."""

    model: ViewSettings

    def sampler(self, plan: Plan, cache: Path, batch_size: int) -> ViewSampler:
        """Cache the views with a margin for warping, and return their sampler."""
        framing = self.model.framing(plan.data)._replace(size=stored_size(self.augmentation))
        views, sampling = cache_views(plan.training, plan, framing, cache), self.model.sampling()
        return ViewSampler(
            views, plan.training, self.augmentation, batch_size=batch_size, sampling=sampling
        )

    def validation_cases(self, plan: Plan, cache: Path) -> Sequence[Views]:
        """Return the validation views, in batches."""
        if not plan.validation:
            return []
        return cache_views(plan.validation, plan, self.model.framing(plan.data), cache).parts()

    def validate(self, cases: Sequence[Any], each: Mapper = map) -> dict[str, float]:
        """Return the validation scores. Each case is a batch of `Views`."""
        device = next(self.parameters()).device

        def measured(part: Views) -> dict[str, np.ndarray]:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                return {k: v.cpu().numpy() for k, v in self.measure(*part.tensors(device)).items()}

        if not (parts := list(each(measured, cases))):
            return {}
        return self.scores({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})

    @abstractmethod
    def measure(self, image: Tensor, attributes: Tensor) -> dict[str, Tensor]:
        """Return named values for each validation view."""

    def scores(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        """Aggregate the values of all validation views into scores."""
        return {name: float(values.mean()) for name, values in measured.items()}
