"""What the `model` section of every bundle has."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field
from pydantic_core import to_jsonable_python

from medisent.components import Entry, build, with_references
from medisent.data.augmentation import Augmentation
from medisent.data.manifests.manifest import Row
from medisent.data.manifests.modalities import choose_modalities
from medisent.data.planning.choices.growth import Machine
from medisent.data.planning.plan import Plan, make_plan
from medisent.data.settings import DataSettings
from medisent.io.series import Series
from medisent.networks.inference import Inferer
from medisent.networks.unet import plan_strides
from medisent.settings import Listed, Section, per_axis

Width = Annotated[int, Field(ge=1, le=2048)]
Widths = Annotated[list[Width], Listed, Field(min_length=1, max_length=7)]


def level_strides(
    levels: int, data: DataSettings, dims: int, *, stem_stride: int
) -> list[list[int]]:
    """Return each level's strides. Until a manifest is read, voxels are taken to be cubic."""
    patch, spacing = (
        per_axis(data.patch_size or [128], dims),
        per_axis(data.spacing_mm or [1], dims),
    )
    return plan_strides(levels, patch, spacing, stem_stride=stem_stride)


def entry(target: str, *settings: str, **arguments: Any) -> Entry:
    """Return a config's entry for a class of `medisent`, filled with the settings of `model`.

    Example:
        >>> entry("networks.UNet", "norm", in_channels=1)
        {'_target_': 'medisent.networks.UNet', 'norm': '@model::norm', 'in_channels': 1}
    """
    return {"_target_": f"medisent.{target}"} | {n: f"@model::{n}" for n in settings} | arguments


class ModelSettings(Section):
    """A bundle's `model` section, with the facts about its network that the core needs."""

    #: What it does, in a word. A study compares only bundles of one task.
    TASK: ClassVar[str]
    #: What its network gives.
    OUTPUT: ClassVar[Literal["mask", "image", "vector"]] = "image"
    #: The score by which a study ranks its runs, if one can.
    STUDY_SCORE: ClassVar[str | None] = None
    #: The commands that its model card shows.
    USAGE: ClassVar[tuple[str, ...]] = ()
    #: Whether its network takes an image and nothing else, so that it can be exported as a graph.
    TRACEABLE: ClassVar[bool] = True
    #: Whether the method needs `data.source` and `data.target`.
    TWO_MODALITIES: ClassVar[bool] = False
    #: Whether its network takes `data.loose_channels`.
    FUSES: ClassVar[bool] = False
    #: Whether it takes a `network` of the user's.
    CUSTOMISABLE: ClassVar[bool] = False
    #: Whether it takes further steps of `train::preprocessing`. Synthetic scans could not be
    #: mapped back through them to the scan's units.
    PREPROCESSES: ClassVar[bool] = False
    #: The settings of `data` that have no meaning for it.
    UNUSED_DATA: ClassVar[tuple[str, ...]] = ()
    #: Whether it can be trained with `training.compile`.
    COMPILES: ClassVar[bool] = True
    #: Whether its network takes only images of `data.patch_size`.
    FIXED_SIZE: ClassVar[bool] = False
    #: The settings that may differ at inference from what the run was trained with.
    AT_INFERENCE: ClassVar[tuple[str, ...]] = ()

    spatial_dims: int = Field(2, ge=2, le=3, description="2 to train on slices, or 3 on volumes")
    allow_unfinished: bool = Field(
        False, description="At inference: use a run whose training has not finished"
    )

    @property
    def has_fixed_size(self) -> bool:
        """Whether the network is only ever given images of one size."""
        return self.FIXED_SIZE

    def choose(self, rows: Sequence[Row], data: DataSettings) -> tuple[list[Row], DataSettings]:
        """Return the rows that the method takes, and the `data` section with its modalities."""
        return choose_modalities(rows, data, needed=self.TWO_MODALITIES)

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Check the rows, and choose the `data` settings that are left open."""
        given = self.choose(rows, data)
        return make_plan(*given, spatial_dims=self.spatial_dims, seed=seed, supervised=False)

    def grown(self, plan: Plan, data: DataSettings, machine: Machine) -> Plan:
        """Return the plan with the larger sizes that the device and the budget allow."""
        return plan

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data."""
        return self

    def borrowed(self, settings: Any) -> dict[str, dict[str, Any]]:
        """Return the settings, by section, that are inherited with pretrained weights."""
        return {}

    def inherited(self, pretrained: Self, plan: Plan) -> Self:
        """Return the settings without pretrained values that do not suit the new data."""
        return self

    def grown_from(self, pretrained: Self, *, added: int, dropped: int) -> Self:
        """Return the settings for fine-tuning a pretrained run with classes added or dropped."""
        return self

    def series(self, given: Series) -> Series:
        """Return the `--series` choice, or a function that chooses among an exam's scans."""
        return given

    def inputs(self, data: DataSettings) -> list[str]:
        """Name the channels of the network's input."""
        return data.channels or ["image"]

    def channels(self, data: DataSettings) -> int:
        """Return how many channels the network's input has."""
        return len(self.inputs(data))

    def outputs(self, data: DataSettings) -> list[str]:
        """Name the channels of the network's output."""
        return data.channels or ["image"]

    @abstractmethod
    def network_def(self, data: DataSettings) -> Entry:
        """Return the config's `network_def`. An argument that is a setting is `@model::NAME`."""

    def inferer_def(self) -> Entry:
        """Return the config's `inferer`."""
        return entry("networks.inference.PlainInferer")

    def inferer(self) -> Inferer:
        """Return the inferer that these settings describe."""
        return build(self.with_values(self.inferer_def()), "inferer")

    def with_values(self, definition: Entry) -> Entry:
        """Return an entry with plain values in place of its references to `model`."""
        values = {name: getattr(self, name) for name in type(self).model_fields}
        return with_references(definition, {"model": to_jsonable_python(values)})

    def check_augmentation(self, augmentation: Augmentation) -> None:
        """Refuse entries of `train::augmentation` that the method would not apply."""
