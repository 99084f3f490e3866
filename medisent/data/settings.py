"""The `data` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from medisent.limits import MAX_CLASS_VALUE
from medisent.settings import Count, Listed, Name, Positive, Section, Share, Text

Pair = Annotated[tuple[float, float], Listed]
#: The key of `channel_windows` that needs no `channels`, and the usual window in HU.
ANY_CT, SOFT_TISSUE = "ct", (-160.0, 240.0)


class DataSettings(Section):
    """The `data` section: the classes and channels to train on, and the scans' preprocessing."""

    PLANNED = (
        "class_values", "stacked", "normalisation", "window", "channel_windows", "suv", "masked",
    )  # fmt: skip

    classes: Annotated[list[Text], Listed] | None = Field(
        None, description="The classes to learn, in order. Default: all that the manifest names"
    )
    class_values: dict[Name, Annotated[int, Field(ge=1, le=MAX_CLASS_VALUE)]] = Field(
        {}, description="Each class's value in masks. Default: the class's value in the labels"
    )
    regions: dict[Name, Annotated[list[Name], Listed, Field(min_length=2)]] = Field(
        {},
        description="Unions of classes that are measured too, by their names. Default: the "
        "overlapping entries of the manifest's `classes`",
    )
    channels: Annotated[list[Text], Listed] | None = Field(
        None, description="Modalities to stack as input channels. Default: see `stacked`"
    )
    stacked: bool = Field(
        False,
        description="With no `channels`, stack all of a subject's modalities; if false, each "
        "row is a scan of its own. Default: true if the modalities are aligned and share a label",
    )
    loose_channels: bool = Field(
        False, description="For `dafnet`: a channel may be missing, or on another grid"
    )
    source: Text | None = Field(
        None,
        description="The modality that has labels; in registration, the moving modality. "
        "Default: all rows, but for `munit` and `registration` the labelled modality",
    )
    target: Text | None = Field(
        None,
        description="The modality whose labels are never read; in registration, the fixed "
        "modality. Default: the other modality, if there is a `source`",
    )
    labelled: Count | Share | Annotated[list[Text], Listed] | None = Field(
        None,
        description="The training subjects that keep their labels: a count, a fraction or a "
        "list of ids",
    )
    validation: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.15,
        description="The share of labelled subjects that is drawn for validation if no "
        "row's split is `val`; 0 for no validation",
    )
    spacing_mm: Annotated[list[Positive], Listed] | None = Field(
        None,
        description="The voxel size on the network's grid, with the slice axis last. "
        "Default: the training scans' median",
    )
    patch_size: Annotated[list[Annotated[int, Field(ge=8, le=1024)]], Listed] | None = Field(
        None, description="Training patch in voxels. Default: from the scans and labels"
    )
    normalisation: Literal["percentile", "zscore", "window"] = Field(
        "percentile",
        description="How intensities are scaled: by each scan's `percentile` or `zscore`, or by "
        "a fixed `window` for CT and PET",
    )
    percentiles: Pair = Field(
        (0.5, 99.5), description="The intensity percentiles that are scaled to 0 and 1"
    )
    window: Pair = Field(
        SOFT_TISSUE,
        description="The intensities that are scaled to 0 and 1. Default: from the voxels "
        "in and around the labels",
    )
    channel_windows: dict[Text, Pair] = Field(
        {},
        description="A fixed window for single `channels`, in place of `normalisation`. Without "
        "`channels`, the key `ct` applies to any scan in Hounsfield units",
    )
    masked: bool = Field(
        False,
        description="If a scan is masked to an organ, scale it by the voxels inside the mask. "
        "Default: true for segmentation",
    )
    suv: bool = Field(
        False,
        description="Convert PET from DICOM to SUV before windowing. Default: true for "
        "segmentation, unless the training scans are files in other units",
    )
    foreground: Share = Field(
        0.8, description="The share of patches that are centred on a labelled structure"
    )
    mirror: bool | None = Field(
        None,
        description="Mirror patches in training. Default: true in 2D, unless a class is "
        "identified by its side of the body",
    )
    cache_dir: str | None = Field(
        None,
        description="A folder in which to keep the resampled scans, for other runs too. "
        "Default: a temporary folder that is removed after training",
    )

    @field_validator("classes", "channels")
    @classmethod
    def _distinct_names(cls, names: list[str] | None) -> list[str] | None:
        lower = names and [name.lower() for name in names]
        if lower is not None and (not lower or len(set(lower)) < len(lower)):
            raise ValueError("give at least one name, and each only once")
        return lower

    @field_validator("source", "target")
    @classmethod
    def _as_in_manifests(cls, name: str | None) -> str | None:
        return name and name.strip().lower()

    @field_validator("labelled", mode="before")
    @classmethod
    def _count_or_fraction(cls, value: Any) -> Any:
        """Parse `labelled` as a count of subjects or as a fraction.

        `1` is one subject and `1.0` is all of them, also when typed as text.
        """
        if isinstance(value, str) and value.replace(".", "", 1).isdigit():
            return float(value) if "." in value else int(value)
        if isinstance(value, int | float) and not (0 < value <= 1 or isinstance(value, int)):
            raise ValueError("give a whole number of subjects, or a fraction above 0 and up to 1")
        return value

    def mask_values(self) -> dict[str, int]:
        """Return each class's value in masks. A run with no `class_values` counts from 1."""
        numbered = enumerate(self.classes or (), 1)
        return {name: self.class_values.get(name, index) for index, name in numbered}

    def of_channel(self, index: int) -> Self:
        """Return the `data` section as it applies to normalising one channel."""
        if window := self.channels and self.channel_windows.get(self.channels[index]):
            return self.model_copy(update={"normalisation": "window", "window": window})
        return self

    @model_validator(mode="after")
    def _rising_ranges(self) -> Self:
        if not 0 <= self.percentiles[0] < self.percentiles[1] <= 100:
            raise ValueError("percentiles must rise, from 0 to 100 at most")
        if len(set(self.class_values.values())) < len(self.class_values):
            raise ValueError("class_values must give each class a value of its own")
        if self.source and self.source == self.target:
            raise ValueError("source and target must be two different modalities")
        if any(low >= high for low, high in (self.window, *self.channel_windows.values())):
            raise ValueError("window is the lowest and the highest value, not level and width")
        if unknown := set(self.channel_windows) - set(self.channels or [ANY_CT]):
            raise ValueError(f"channel_windows names {min(unknown)!r}, which is not in channels")
        if self.channel_windows and not self.channels and self.normalisation == "zscore":
            raise ValueError("a window for ct does not go with the normalisation zscore")
        return self
