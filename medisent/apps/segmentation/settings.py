"""The `model` section that the segmenting bundles share."""

import math
import pkgutil
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, model_validator

from medisent.apps.cardiac.planning import VENTRICLES, choose_cardiac
from medisent.apps.segmentation.custom import fitting_patch, sized
from medisent.components import Component, Entry, without_sizes
from medisent.data.manifests.manifest import Row
from medisent.data.planning.choices import Choice
from medisent.data.planning.choices.growth import (
    VOLUMES_FROM,
    Machine,
    choose_averaging,
    choose_growth,
    choose_volumes,
)
from medisent.data.planning.plan import Plan, in_3d, make_plan, with_known_labels
from medisent.data.planning.stacking import choose_stacking
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import ModelSettings, Widths, entry, level_strides
from medisent.errors import SettingsError, suggest
from medisent.io.series import Series
from medisent.networks import sliding_windows
from medisent.networks.blocks import NormKind
from medisent.networks.inference import WindowInferer
from medisent.settings import Count, Listed, NonNegative, Positive, Share, Text, per_axis


class SegmentationSettings(ModelSettings):
    """The `model` section of a segmenting bundle."""

    TASK = "segmentation"
    OUTPUT = "mask"
    STUDY_SCORE = "dice"
    USAGE: ClassVar[tuple[str, ...]] = (
        "medisent segment SCAN -o masks --model .",
        "python -m monai.bundle run --config_file configs/inference.json --bundle_root . "
        "--dataset_dir SCANS --output_dir masks",
    )
    #: Whether its method compares domains, whatever the settings.
    NEEDS_DOMAINS: ClassVar[bool] = False
    #: Whether full resolution, 3D and a long weight average are known to gain, with the budget.
    REFINES: ClassVar[bool] = False
    AT_INFERENCE: ClassVar[tuple[str, ...]] = (
        "window", "overlap", "flips", "largest_component", "each_class", "fast", "margin", "flags",
        "precision", "organs", "cardiac", "any_scan",
    )  # fmt: skip
    PLANNED: ClassVar[tuple[str, ...]] = (
        "spatial_dims", "stem_stride", "widths", "organs", "cardiac", "each_class",
    )  # fmt: skip

    widths: Widths = Field([16, 32, 64, 128], description="The encoder's channels at each level")
    stem_stride: int = Field(
        2,
        ge=1,
        le=2,
        description="The stride of the first layer: 2 for half resolution, or 1 for full "
        "resolution at three times the cost",
    )
    norm: NormKind = Field(
        "batch", description="The normalisation layers: `batch`, `instance` or `group`"
    )
    local_contrast: NonNegative = Field(
        0.0,
        description="Standardise the encoder's input locally, with a Gaussian of this many "
        "voxels; 0 turns that off",
    )
    mixstyle: Share = Field(
        0.0,
        description="The chance that each of the first two levels mixes the patches' feature "
        "statistics (MixStyle)",
    )
    unlabelled: int = Field(
        2, ge=0, le=1024, description="Unlabelled patches in each batch, if a loss can use them"
    )
    pseudo_labels: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.0,
        description="The share of each batch that is cut from pseudo-labelled scans, if "
        "some rows have no label",
    )
    pseudo_start: Share = Field(
        0.5, description="The share of the run after which pseudo-labelling starts"
    )
    pseudo_confidence: Share = Field(
        0.0, description="Voxels of a pseudo-label with a lower probability than this are ignored"
    )
    real_styles: Share = Field(
        0.0,
        description="The chance that a labelled patch is restyled, class by class, to look like "
        "a pseudo-labelled patch",
    )
    consistency: int = Field(
        0,
        ge=0,
        le=1024,
        description="How many labelled patches, beside the unlabelled ones, must get the same "
        "mask in a second style",
    )
    domain_adversary: bool = Field(
        False, description="Hide the domain from the deepest features, by gradient reversal"
    )
    domains: Count | None = Field(
        None,
        description="The number of domains that a domain classifier tells apart. Default: "
        "counted from the manifest",
    )
    window: Annotated[list[Count], Listed] | None = Field(
        None,
        description="The largest sliding window at inference, in voxels. Default: 3 patches "
        "across in 2D, 2 in 3D",
    )
    overlap: float = Field(
        0.25, ge=0, lt=1, description="The share by which sliding windows overlap"
    )
    flips: bool | None = Field(
        None, description="Average mirrored views at inference. Default: as `data.mirror`, in 2D"
    )
    largest_component: bool | None = Field(
        None,
        description="Keep only the largest connected component of the foreground. Default: for "
        "cardiac cines",
    )
    organs: Annotated[list[Text], Listed] = Field(
        [],
        description="Classes that are one connected component in a scan. A further component "
        "far from the main one is removed, unless the network is confident of it",
    )
    cardiac: bool = Field(
        False,
        description="Whether the scans are cardiac cines with the class `lv`. This turns on "
        "cardiac measures, flags and reports",
    )
    each_class: bool = Field(
        False,
        description="With `largest_component`, also keep only the largest component of each "
        "class, and large parts beyond a skipped slice. Default: for a heart's ventricles",
    )
    fast: bool = Field(
        False,
        description="Speed up cines: fuse the batch norms, and segment later frames only "
        "near the structures of the first frame",
    )
    margin: Count = Field(
        16,
        description="With `fast`: the margin around the first frame's structures, in the "
        "network's voxels",
    )
    flags: bool = Field(True, description="Check each mask, and flag what looks wrong")
    any_scan: bool = Field(
        False,
        description="At inference: flag a scan of another kind or in other units than the "
        "training scans, in place of refusing it",
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="The precision of inference. `auto` is `bfloat16` where the hardware has it "
        "natively",
    )

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        allowed = (1, 2, 3) if self.is_open("spatial_dims") else (1, self.spatial_dims)
        if self.window is not None and len(self.window) not in allowed:
            raise ValueError(f"window needs {self.spatial_dims} sizes, or one for all axes")
        if self.real_styles and not self.pseudo_labels:
            raise ValueError(
                "real_styles takes its styles from pseudo-labelled scans. Set pseudo_labels too"
            )
        if self.fast and not (self.is_local and self.spatial_dims == 2):
            raise ValueError("fast needs 2D, the norm `batch`, no local_contrast and no translator")
        return self

    @property
    def is_local(self) -> bool:
        """Whether the network's output for a crop equals its output for the whole slice."""
        return self.norm == "batch" and not self.local_contrast and not self.TWO_MODALITIES

    def review(self) -> type[Any]:
        """Return the `Review` class for the run's masks: the cardiac one, or the general one."""
        general = "medisent.apps.segmentation.review:Review"
        cardiac = "medisent.apps.cardiac.review:CardiacReview"
        return pkgutil.resolve_name(cardiac if self.cardiac else general)

    def series(self, given: Series) -> Series:
        """Return the default choice among a DICOM exam's scans, such as the short-axis cine."""
        return self.review().series(given)

    def outputs(self, data: DataSettings) -> list[str]:
        """Name the classes."""
        return ["background", *(data.classes or ["class_1"])]

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Check the rows, and plan the settings that are left open in `model` and `data`."""
        values = self.model_dump()
        given = {key: values[key] for key in ("spatial_dims", "stem_stride")}
        hearts = partial(choose_cardiac, given=values["cardiac"])
        return make_plan(*self.choose(rows, data), seed=seed, further=hearts, **given)

    def grown(self, plan: Plan, data: DataSettings, machine: Machine) -> Plan:
        """Return the plan with the sizes that the budget allows, if patch and widths are open."""
        are_open = self.is_open("widths") and data.is_open("patch_size")
        if not (are_open and "model.widths" in plan.choices):
            return plan
        classes = plan.data.classes or ()
        facts = [with_known_labels(row, plan.facts[row.case], classes) for row in plan.training]
        suits_3d = plan.choices["model.spatial_dims"].provisional
        may_change = self.REFINES and self.is_open("spatial_dims")
        if suits_3d and may_change and machine.core_minutes >= VOLUMES_FROM:
            plan = in_3d(plan, facts, data, self.model_dump()["stem_stride"])
            plan = plan.resized(choose_volumes(facts, plan.data, machine))
        is_halved = self.is_open("stem_stride") and plan.choices["model.stem_stride"].value > 1
        widths, may_refine = plan.choices["model.widths"].value, self.REFINES and is_halved
        sizes = choose_growth(facts, plan.data, widths, machine, may_refine=may_refine)
        return plan.resized(sizes | (choose_averaging(machine) if self.REFINES else {}))

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data."""
        model = self.settled("model", plan.choices)
        model.check_classes(plan.data.classes or [])
        # Only batch norm treats a large window as it did the patches.
        across = 1 if self.norm != "batch" else 3 if model.spatial_dims == 2 else 2
        implied: dict[str, Any] = {
            "window": [across * size for size in plan.data.patch_size or ()],
            "flips": plan.data.mirror and model.spatial_dims == 2,
        }
        if self.domain_adversary:
            implied["domains"] = self.count_domains(plan.training, "model.domain_adversary")
        return model.model_copy(update={k: v for k, v in implied.items() if model.is_open(k)})

    def inherited(self, pretrained: Self, plan: Plan) -> Self:
        """Keep a pretrained run's cardiac settings, unless the new scans are not cines."""
        undecided = plan.choices["model.cardiac"].provisional
        if not (pretrained.cardiac and undecided and self.is_open("cardiac")):
            return self
        kept = [key for key in ("cardiac", "largest_component", "each_class") if self.is_open(key)]
        changes = {key: getattr(pretrained, key) for key in kept}
        is_only_heart = set(plan.data.classes or ()) <= VENTRICLES
        return self.model_copy(update=changes if is_only_heart else {"cardiac": True})

    def check_classes(self, classes: Sequence[str]) -> None:
        """Refuse settings that name a class which the run lacks."""
        for name in self.organs:
            if name not in classes:
                raise SettingsError(f"model.organs names {name!r}. {suggest(name, classes)}")
        if self.cardiac and "lv" not in classes:
            raise SettingsError("model.cardiac needs a class called lv. Rename it in the manifest.")

    def count_domains(self, rows: Sequence[Row], need: str) -> int:
        """Return the number of domains among the rows, and refuse fewer than two."""
        if (count := len({row.domain for row in rows})) < 2:
            raise SettingsError(
                f"{need} needs scans of two domains or more, but has one. Fill in the "
                "manifest's `domain` column, or train without it."
            )
        if (self.domains or count) < count:
            raise SettingsError(f"model.domains is below the manifest's {count}. Leave it unset.")
        return count

    def unet_def(
        self, data: DataSettings, inputs: int, outputs: int, *, halved: bool = False
    ) -> Entry:
        """Return the entry of the U-Net. With `halved`, its input has half the resolution."""
        dims, stem_stride = self.spatial_dims, 2 if halved else self.stem_stride
        strides = level_strides(len(self.widths), data, dims, stem_stride=stem_stride)
        return entry(
            "networks.UNet", "spatial_dims", in_channels=inputs, out_channels=outputs
        ) | entry(
            "networks.UNet",
            *("widths", "norm", "mixstyle", "local_contrast"),
            strides=[[1] * dims, *strides[1:]] if halved else strides,
        )

    def sizes(self, data: DataSettings) -> dict[str, Any]:
        """Return the arguments that all segmentation networks have."""
        channels = {"in_channels": self.channels(data), "out_channels": len(self.outputs(data))}
        return {"spatial_dims": "@model::spatial_dims"} | channels

    def inferer_def(self) -> Entry:
        """Return sliding windows, with the fast path for cines where the network allows it."""
        windows = entry("networks.sliding_windows", "window", "overlap", "flips")
        windows["spatial_dims"] = self.spatial_dims
        if not (self.is_local and self.spatial_dims == 2):
            return windows
        stride = self.stem_stride * 2 ** (len(self.widths) - 1)
        fast = {"one_piece": "@model::largest_component", "multiple": stride}
        return windows | entry("networks.sliding_windows", "fast", "margin", **fast)

    def windows(self, *, flips: bool = True) -> WindowInferer:
        """Return the plain sliding windows."""
        arguments = self.window, self.overlap, flips and self.flips, self.spatial_dims
        return cast(WindowInferer, sliding_windows(*arguments, padded=self.has_fixed_size))


class EncoderSettings(SegmentationSettings):
    """The `model` section of a bundle whose U-Net may be any segmentation network."""

    CUSTOMISABLE = PREPROCESSES = True
    #: The settings that reach into the project's own U-Net.
    OF_THE_UNET: ClassVar[tuple[str, ...]] = (
        "widths", "stem_stride", "norm", "local_contrast", "mixstyle", "domain_adversary", "fast",
    )  # fmt: skip

    network: Component | None = Field(
        None, description="Any segmentation network, in place of the U-Net or the encoder"
    )

    @model_validator(mode="after")
    def _one_network(self) -> Self:
        for name in self.OF_THE_UNET if self.network else ():
            default = None if name in self.PLANNED else type(self).model_fields[name].default
            if (None if self.is_open(name) else getattr(self, name)) != default:
                raise ValueError(f"{name} is for the U-Net that `network` replaces. Leave it unset")
        return self

    @property
    def is_local(self) -> bool:
        """False for a user's network, whose receptive field is unknown."""
        return super().is_local and not self.network

    @property
    def has_fixed_size(self) -> bool:
        """True for a user's network, which is only given windows of its patch size."""
        return bool(self.network)

    def encoder_channels(self, classes: int) -> int:
        """Return the number of maps that the U-Net gives: the classes and the background."""
        return 1 + classes

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Return the plan, with stacked channels and a patch size that a user's network takes."""
        stacking = choose_stacking(rows, data)
        channels = {"channels": stacking["data.channels"].value} if stacking else {}
        plan = super().plan(rows, data.model_copy(update=channels), seed)
        plan = plan._replace(choices=stacking | plan.choices)
        if not self.network:
            return plan
        sizes = self.channels(plan.data), self.encoder_channels(len(plan.data.classes or ()))
        planned, choices = plan.data.patch_size or [], dict(plan.choices)
        size = fitting_patch(self.network, *sizes, planned, may_grow=data.is_open("patch_size"))
        if size != planned:
            choices["data.patch_size"] = Choice(
                size, f"the smallest size above {planned} that the network takes"
            )
        del choices["model.widths"], choices["model.stem_stride"]
        return plan._replace(
            data=plan.data.model_copy(update={"patch_size": size}), choices=choices
        )

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data. A user's network's window is its patch."""
        model = super().resolved(plan)
        if not self.network:
            return model
        network = without_sizes(self.network)
        window = self.window or plan.data.patch_size
        changes = {"network": network, "window": window, "widths": None, "stem_stride": None}
        return self.model_validate(model.model_dump() | changes)

    def encoder_def(self, data: DataSettings) -> Entry:
        """Return the entry of the U-Net or the user's network, with the sizes filled in."""
        sizes = self.channels(data), self.encoder_channels(len(self.outputs(data)) - 1)
        if not self.network:
            return self.unet_def(data, *sizes)
        return sized(self.network, *sizes, per_axis(data.patch_size or [64], self.spatial_dims))

    def with_encoder(self, target: str, data: DataSettings, *settings: str, **more: Any) -> Entry:
        """Return the entry of a content-style network around the `encoder_def`."""
        encoder = self.encoder_def(data)
        if self.network:
            # A network that takes this patch takes multiples of the powers of 2 that divide it.
            patch = per_axis(data.patch_size or [64], self.spatial_dims)
            multiple = [math.gcd(size, 64) for size in patch]
            encoder = entry("networks.WrappedEncoder", network=encoder, multiple=multiple)
        return entry(target, **self.sizes(data)) | entry(target, *settings, **more, encoder=encoder)

    def inferer_def(self) -> Entry:
        """Return the inferer's entry. For a user's network, every window is padded to full size."""
        return super().inferer_def() | ({"padded": True} if self.network else {})


class ReconstructingSettings(EncoderSettings):
    """The `model` section of a bundle whose network can also reconstruct its input."""

    AT_INFERENCE = (*SegmentationSettings.AT_INFERENCE, "adapt_steps", "adapt_rate")

    adapt_steps: int = Field(
        0,
        ge=0,
        le=1000,
        description="Test-time adaptation: steps of learning to reconstruct each scan "
        "before segmenting it",
    )
    adapt_rate: Positive = Field(1e-4, description="Adam's learning rate in test-time adaptation")

    def inferer_def(self) -> Entry:
        """Return the inferer's entry, with test-time adaptation if `adapt_steps` is set."""
        adapting = entry("networks.sliding_windows", "adapt_steps", "adapt_rate")
        return super().inferer_def() | adapting


class DeepSettings(EncoderSettings):
    """The `model` section of a bundle that can supervise its U-Net's coarser levels."""

    OF_THE_UNET = (*EncoderSettings.OF_THE_UNET, "deep_supervision")
    REFINES = True

    deep_supervision: bool | None = Field(
        None,
        description="Also supervise the decoder's coarser levels. Default: on in a GPU's "
        "larger plans",
    )

    @model_validator(mode="after")
    def _has_coarser_levels(self) -> Self:
        if self.deep_supervision and len(self.widths) < 3:
            raise ValueError("deep_supervision needs three widths or more")
        return self

    def network_def(self, data: DataSettings) -> Entry:
        """Return the U-Net's entry, or a user's network unwrapped, so its own class loads it."""
        return self.encoder_def(data)
