"""A trained `dafnet` run, which segments from whichever of its modalities a scan has."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from medisent.apps.segmentation.model import Segmenter
from medisent.data.loading import fill_slots
from medisent.errors import ImageError, SettingsError, suggest
from medisent.inference.transforms import load_channels
from medisent.io.series import Series
from medisent.io.volume import Volume


class FusionModel(Segmenter):
    """A `dafnet` run. Its masks lie on the grid of the first of its `channels` that is given."""

    #: The modality of a scan that is given alone.
    alone: str | None = None

    def for_modality(self, modality: str | None) -> Self:
        """Return the model for single scans of a modality."""
        if not modality:
            return self
        model = copy.copy(self)
        model.alone = self._known(modality)
        model.fingerprint += f" {model.alone}"
        return model

    def channels_of(self, scan: Any, series: Series) -> list[Volume]:
        """Take a mapping from modalities, a list with None for the absent, or one scan."""
        names = self.channels or []
        if isinstance(scan, Mapping):
            given = {self._known(name): channel for name, channel in scan.items()}
        elif len(scans := scan if isinstance(scan, list | tuple) else [scan]) == len(names):
            given = dict(zip(names, scans, strict=True))
        elif len(scans) == 1 and self.alone:
            given = {self.alone: scans[0]}
        else:
            raise ImageError(
                f"This model takes {', '.join(names)}, or some of them. Say which this scan is "
                "with --modality, or give several as rows of a manifest or as a mapping."
            )
        found = {
            n: load_channels([channel], series)[0]
            for n, channel in given.items()
            if channel is not None
        }
        return fill_slots(found, names)

    def _known(self, modality: str) -> str:
        if (name := str(modality).strip().lower()) not in (names := self.channels or []):
            raise SettingsError(f"This run knows no modality {name!r}. {suggest(name, names)}")
        return name
