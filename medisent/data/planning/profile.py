"""Statistics of a run's training data, with no voxels or ids, and how a new scan differs."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from medisent.data.manifests.manifest import Row
from medisent.data.planning.survey import Facts
from medisent.data.settings import ANY_CT, DataSettings
from medisent.data.units import BY_VOXELS, HU, SHIFTED, TISSUE, Units, kind_named

Range = tuple[float, float]
#: Typical values that are so many times those of training are in other units, and are unusual.
OTHER_UNITS, UNUSUAL_LEVEL = 30.0, 2.5
#: A quantile may lie beyond its range in training by this share of the network's range of inputs.
QUANTILE_MARGIN = 0.2
#: A voxel's side may be so many times longer or shorter than in any training scan.
SPACING_MARGIN = 2.0
#: A class's volume may be this many times the largest in training, or that part of the smallest.
VOLUME_MARGIN = 2.0
#: With fewer scans, their range says too little of the next scan's intensities and volumes.
FEWEST_SCANS = 5
#: A class is expected in every mask if this share of its training labels has it.
USUAL = 0.9


class Intensities(BaseModel):
    """One input channel, over the training scans.

    Attributes:
        kinds: Their kinds of scan. An empty text stands for scans of unknown kind, which were no CT
            in Hounsfield units. The list is empty if nothing is known.
        units: Their units, likewise. The list is empty if the network's input has no units.
        values: From their lowest to their highest value, but for half a percent at either end.
        level: The range of their typical tissue's value, if the network's input has units.
        quantiles: The range of each inner quantile, on the scale from 0 to 1 of the network.
    """

    kinds: list[str] = []
    units: list[str] = []
    values: Range = (0.0, 1.0)
    level: Range | None = None
    quantiles: list[Range] = []

    @classmethod
    def of(cls, scans: Sequence[Units], data: DataSettings) -> Self:
        """Summarise one channel of the training scans. `data` has that channel's normalisation."""
        windowed = [scan for scan in scans if window_of(scan, data)]
        quantiles = np.array([_scaled_quantiles(scan, data) for scan in scans])
        # nnU-Net's data sets call any channel `CT` that is to keep its units.
        kinds = {"" if scan.kind == "CT" and not scan.unit else scan.kind for scan in scans}
        return cls(
            kinds=sorted(kinds),
            units=sorted({scan.unit for scan in windowed}),
            values=_range([end for scan in windowed or scans for end in scan.quantiles]),
            level=_range([scan.level for scan in windowed]) if windowed else None,
            quantiles=list(map(_range, quantiles.T)) if len(scans) >= FEWEST_SCANS else [],
        )

    @classmethod
    def implied(cls, name: str, data: DataSettings, *, is_cine: bool) -> Self:
        """Return the channel's profile that the settings imply, for a run with none stored."""
        kind, (low, high) = kind_named(name), data.window
        if data.normalisation != "window":
            kind = kind or "MR" * (is_cine and not data.target)
            return cls(kinds=[kind] if kind else [])
        # Soft tissue starts below 80 HU, and the window that is planned for a PET starts at 0.
        if kind in ("CT", "") and low != 0 and low < 80 and high > 20:
            return cls(kinds=["CT"], units=[HU], values=data.window)
        level = (high / 30, high) if low >= 0 else None
        return cls(kinds=[kind] if kind else ["CT", "PET"], values=data.window, level=level)

    def contradiction(self, scan: Units, data: DataSettings) -> str:
        """Say how a scan's modality or units contradict the training scans'."""
        trained = " or ".join(filter(None, self.kinds))
        is_known = trained and "" not in self.kinds and scan.kind and not scan.may_be_mr
        if is_known and scan.kind not in self.kinds:
            by = scan.known_by.replace("their", "its")
            remedy = " If it is no CT, name its `modality`." * (scan.known_by == BY_VOXELS)
            return f"is {scan.kind}, by {by}, but the model was trained on {trained}.{remedy}"
        if not window_of(scan, data) or self.has_units_of(scan):
            return ""
        named = [unit for unit in self.units if unit not in ("", TISSUE)]
        ours = " or ".join(named) or "values of {:.4g} to {:.4g}".format(*self.values)
        remedy = f"Give it in {'those units' if named else 'the units of the training scans'}."
        if scan.unit == TISSUE and HU in self.units:
            remedy += " If it is a crop of a CT in HU, give `ct` as its `modality`."
        return (
            f"is in other units than the training scans: it has {scan.described}, but the model "
            f"was trained on {trained or 'scans'} with {ours}. {remedy}"
        )

    def has_units_of(self, scan: Units) -> bool:
        """Return whether a scan's intensities can be in the training scans' units."""
        units = set(self.units)
        if scan.kind == "MR":  # a window for MR is the user's own choice
            return True
        if HU in units:
            return scan.unit in units or (scan.unit == TISSUE and scan.kind == "CT")
        if SHIFTED in units:
            return scan.unit in units
        if scan.unit == HU and units:
            return units == {TISSUE}
        if scan.unit == SHIFTED and self.level:
            return scan.level < UNUSUAL_LEVEL * self.level[1]
        if scan.unit not in ("", TISSUE) and units and not units & {"", TISSUE}:
            return scan.unit in units
        return not self._is_off(scan, OTHER_UNITS)

    def _is_off(self, scan: Units, factor: float) -> bool:
        """Return whether two intensity levels differ by a large ratio. It does not suit HU."""
        if self.level is None or self.level[0] <= 0 or HU in (scan.unit, *self.units):
            return False
        return not self.level[0] / factor <= scan.level <= self.level[1] * factor

    def distance(self, scan: Units, data: DataSettings) -> str:
        """Say how a scan's intensities lie outside the range of the training scans'."""
        if scan.unit == HU and self.kinds and "CT" not in self.kinds:
            return "looks like a CT in Hounsfield units, as no training scan did"
        if window_of(scan, data) and self.level and self._is_off(scan, UNUSUAL_LEVEL):
            usual = "{:.3g} to {:.3g}".format(*self.level)
            return f"has tissue at about {scan.level:.3g}, where the training scans have {usual}"
        for value, (low, high) in zip(_scaled_quantiles(scan, data), self.quantiles, strict=False):
            margin = max(QUANTILE_MARGIN, (high - low) / 2)
            if not low - margin <= value <= high + margin:
                return f"is {'darker' if value < low else 'brighter'} than any training scan"
        return ""


class Occurrence(BaseModel):
    """For one class: how many training labels could have it, how many do, and its volumes."""

    labels: int
    present: int
    volume_ml: Range | None = None


class Profile(BaseModel):
    """Summary statistics of a run's training data, with which new scans are compared.

    Attributes:
        spacing_mm: The range of the voxels' size in plane, and across slices.
    """

    channels: list[Intensities]
    spacing_mm: list[Range] = []
    classes: dict[str, Occurrence] = {}

    @classmethod
    def of(cls, rows: Sequence[Row], facts: Mapping[str, Facts], data: DataSettings) -> Self:
        """Summarise the training scans and labels."""
        scans, channels, classes = [facts[row.case] for row in rows], [], {}
        for index in range(len(scans[0].units)):
            found = [units for scan in scans if (units := scan.units[index]) is not None]
            of_channel = data.of_channel(index)
            channels.append(Intensities.of(found, of_channel) if found else Intensities())
        for name in data.classes or ():
            labels = [facts[row.case] for row in rows if row.label and name in row.classes]
            having = [scan for scan in labels if name in scan.structures]
            volumes = [scan.structures[name].volume_ml for scan in having if not scan.skipped]
            known = _range(volumes) if len(volumes) >= FEWEST_SCANS else None
            classes[name] = Occurrence(labels=len(labels), present=len(having), volume_ml=known)
        spacings = np.array([_plane_and_slice(scan.spacing_mm) for scan in scans])
        return cls(channels=channels, spacing_mm=list(map(_range, spacings.T)), classes=classes)

    @classmethod
    def implied(cls, data: DataSettings, *, is_cine: bool) -> Self:
        """Return a profile as far as the settings imply it, for a run with none stored."""
        return cls(
            channels=[
                Intensities.implied(name, data.of_channel(index), is_cine=is_cine)
                for index, name in enumerate(data.channels or [""])
            ]
        )

    def contradictions(self, scan: Sequence[Units | None], data: DataSettings) -> list[str]:
        """Return a sentence for each channel whose modality or units contradict training."""
        return [
            f"{_named(data, index)} {cause}"
            for index, (units, trained) in enumerate(zip(scan, self.channels, strict=True))
            if units is not None and (cause := trained.contradiction(units, data.of_channel(index)))
        ]

    def scan_flags(
        self, scan: Sequence[Units | None], spacing_mm: Sequence[float], data: DataSettings
    ) -> list[str]:
        """Flag intensities and voxel sizes unlike the training scans'. The slice axis is last."""
        flags = [
            f"Unfamiliar intensities: {_named(data, index).lower()} {cause}. Check the mask, and "
            "that this is the contrast and the region that the model was trained on."
            for index, (units, trained) in enumerate(zip(scan, self.channels, strict=True))
            if units is not None and (cause := trained.distance(units, data.of_channel(index)))
        ]
        # A network for slices does not see how far apart they are.
        ranges = self.spacing_mm[: len(data.spacing_mm or ()) - 1]
        sizes = zip(("pixels", "slices"), _plane_and_slice(spacing_mm), ranges, strict=False)
        for what, size, (low, high) in sizes:
            if not low / SPACING_MARGIN <= size <= high * SPACING_MARGIN:
                flags.append(
                    f"Unfamiliar spacing: the scan has {what} of {size:.3g} mm, and the training "
                    f"scans {low:.3g} to {high:.3g} mm. Check the mask, and the header's spacing."
                )
        return flags

    def mask_flags(self, volumes_ml: Mapping[str, float]) -> list[str]:
        """Flag an empty mask, a missing class, and a class of a size that no training label has."""
        if not any(volumes_ml.values()):
            counts = [
                f"{name} is in {known.present} of {known.labels} training labels"
                for name, known in self.classes.items()
                if known.present
            ]
            beside = f", though {counts[0]}" if counts else ""
            return [f"Empty mask: nothing was found{beside}. Check the scan for a missed finding."]
        flags = []
        if missing := [name for name in self.usual_classes() if not volumes_ml[name]]:
            flags.append(
                f"Missing structure: no {' and no '.join(missing)} was found, which nearly every "
                "training label has. Check that the scan shows it."
            )
        for name, known in self.classes.items():
            if known.volume_ml and (volume := volumes_ml[name]):
                low, high = known.volume_ml
                margin = max(VOLUME_MARGIN, (high / low) ** 0.25)  # lesions vary more than organs
                if not low / margin <= volume <= high * margin:
                    flags.append(
                        f"Unusual size: {name} has {volume:.3g} mL, and {low:.3g} to {high:.3g} mL "
                        "in the training labels. Check its contours."
                    )
        return flags

    def usual_classes(self) -> list[str]:
        """Return the classes that nearly every training label has."""
        return [
            name
            for name, known in self.classes.items()
            if known.present >= max(USUAL * known.labels, FEWEST_SCANS)
        ]

    def has_seen(self, name: str) -> bool:
        """Return whether any training label has a class, as far as is known."""
        return name not in self.classes or self.classes[name].present > 0


def window_of(scan: Units, data: DataSettings) -> Range | None:
    """Return the fixed window that a scan is meant to get, if its units matter to the network."""
    if data.normalisation == "window":
        return data.window
    return data.channel_windows.get(ANY_CT) if scan.kind == "CT" and not data.channels else None


def _scaled_quantiles(scan: Units, data: DataSettings) -> np.ndarray:
    low, high = window_of(scan, data) or (scan.quantiles[0], scan.quantiles[-1])
    return ((np.array(scan.quantiles[1:-1]) - low) / (high - low or 1)).clip(0, 1)


def _plane_and_slice(spacing_mm: Sequence[float]) -> tuple[float, float]:
    return math.sqrt(spacing_mm[0] * spacing_mm[1]), spacing_mm[2]


def _range(values: Sequence[float]) -> Range:
    """Return a range rounded to three digits, which is too few to identify a scan."""
    return float(f"{min(values):.3g}"), float(f"{max(values):.3g}")


def _named(data: DataSettings, index: int) -> str:
    return f"The {data.channels[index]} channel" if data.channels else "The scan"
