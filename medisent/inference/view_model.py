"""What the trained runs share that take views."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import Row
from medisent.data.views import Framing, ScanViews, view_frame, view_row
from medisent.engine.view_method import ViewSettings
from medisent.errors import ImageError
from medisent.inference.inputs import Input
from medisent.inference.model import Model
from medisent.inference.transforms import Scan, load_label
from medisent.io.volume import Volume
from medisent.settings import from_config

NO_ROW = Row("", "", Path())


class ViewModel(Model):
    """A model whose network takes views."""

    @property
    def options(self) -> ViewSettings:
        """The `model` section."""
        assert isinstance(self.settings.model, ViewSettings)
        return self.settings.model

    @property
    def outputs(self) -> list[str]:
        """The name of each of the network's outputs."""
        return list(map(from_config, self.options.outputs(self.settings.data)))

    def framing(self, volume: Volume) -> Framing:
        """Return where a scan's views are."""
        return self.options.framing(self.settings.data)._replace(attributes=())

    def checked(self, channels: list[Volume]) -> list[Volume]:
        """Refuse a blank scan, and one with other channels than the network has."""
        if len(channels) != len(self.channels or [0]):
            raise ImageError(
                f"This model takes {', '.join(self.channels or ['one channel'])}, but the scan has "
                f"{len(channels)}. Give its channels as rows of a manifest, or as a list."
            )
        if channels[0].array.min() == channels[0].array.max():
            raise ImageError("The scan is blank: all of its voxels are equal. Export it again.")
        return channels

    def views(self, scan: Any, label: Scan | None, series: str | int | None) -> list[ScanViews]:
        """Return the views of each frame."""
        channels, data = self.checked(self.channels_of(scan, series)), self.settings.data
        marked, framing = label and load_label(label, channels[0]), self.framing(channels[0])
        return [
            view_frame(
                [channel.at(frame) for channel in channels],
                marked.at(frame % marked.frames) if isinstance(marked, Volume) else None,
                NO_ROW,
                data,
                framing,
            )
            for frame in range(channels[0].frames)
        ]

    def views_of(self, scan: Input, reader: RowReader, *, known: bool = False) -> list[ScanViews]:
        """Return the views of a batch's scan, with the run's attributes if they are `known`."""
        channels = self.checked(scan.read(reader))
        framing = self.framing(channels[0])._replace(
            attributes=tuple(self.options.attributes or ()) * known
        )
        return list(view_row(scan.row, channels, reader, self.settings.data, framing))

    @torch.inference_mode()
    def apply(self, images: Tensor) -> Tensor:
        """Return the network's output for views, on the CPU."""
        return self.inferer(images, self.network).float()


def view_table(scan: Input, slices: Sequence[np.ndarray]) -> pd.DataFrame:
    """Return the columns that say where each view is, given the slices of each frame."""
    first = scan.row.frame or 0
    frames = np.arange(first, first + len(slices)).repeat(list(map(len, slices)))
    about = {name: getattr(scan.row, name) for name in ("case", "subject", "domain")}
    return pd.DataFrame(about | {"frame": frames, "slice": np.concatenate(slices)})
