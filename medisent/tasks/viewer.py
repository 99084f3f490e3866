"""Trained runs that take views, and give numbers for each: `midnet`, `vae` and `infogan`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.data.grid import NetworkGrid
from medisent.data.loading import RowReader
from medisent.data.manifest import Row
from medisent.data.views import Framing, ScanViews, view_frame, view_row
from medisent.errors import ImageError, RunError
from medisent.io.volume import Volume
from medisent.methods.viewing import ViewSettings
from medisent.metrics.arrays import as_array
from medisent.settings import from_config
from medisent.tasks.inputs import Input
from medisent.tasks.model import Model
from medisent.tasks.transforms import Scan, load_label

NO_ROW = Row("", "", Path())


class Viewer(Model):
    """A model whose network takes views."""

    @property
    def options(self) -> ViewSettings:
        """The `model` section."""
        assert isinstance(self.settings.model, ViewSettings)
        return self.settings.model

    @property
    def outputs(self) -> list[str]:
        """What each number that the network gives stands for."""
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
                [own.at(frame) for own in channels],
                marked.at(frame % marked.frames) if isinstance(marked, Volume) else None,
                NO_ROW,
                data,
                framing,
            )
            for frame in range(channels[0].frames)
        ]

    def views_of(self, own: Input, reader: RowReader, *, known: bool = False) -> list[ScanViews]:
        """The same for a scan of a batch, with the run's attributes if they are to be `known`."""
        channels = self.checked(own.read(reader))
        framing = self.framing(channels[0])._replace(
            attributes=tuple(self.options.attributes or ()) * known
        )
        return list(view_row(own.row, channels, reader, self.settings.data, framing))

    @torch.inference_mode()
    def apply(self, images: Tensor) -> Tensor:
        """Return the network's output for views, on the CPU."""
        return self.inferer(images, self.network).float()


class Classification(NamedTuple):
    """A scan's class.

    Attributes:
        name: Of the likeliest class.
        probabilities: Of each class. For a labelled class, those of the slice that is likeliest
            to show it; for an attribute, the mean over slices.
        slices: The index of each classified slice, along the scan's own slice axis.
        by_slice: `(slices, classes)`: their probabilities. A 4D scan's frames follow each other.
    """

    name: str
    probabilities: dict[str, float]
    slices: np.ndarray
    by_slice: np.ndarray


class Classifier(Viewer):
    """A `midnet` run."""

    DOES = "classify", "a midnet run"

    @property
    def detects(self) -> bool:
        """Whether it finds a labelled class, and does not tell an attribute."""
        return any(own.kind == "presence" for own in self.options.attributes or ())

    def framing(self, volume: Volume) -> Framing:
        """What is to be found may be anywhere, so the views grow to hold every slice whole."""
        framing = super().framing(volume)
        if not self.detects or framing.on_label:
            return framing
        shape = NetworkGrid.of(volume, self.settings.data.spacing_mm or ()).shape
        return framing._replace(size=tuple(map(max, framing.size, shape)), slices=None)

    def classify(
        self, scan: Any, *, label: Scan | None = None, series: str | int | None = None
    ) -> Classification:
        """Classify a scan and each of its slices. `label` is only for `model.centred: label`."""
        return self.classified(self.views(scan, label, series))

    def classified(self, frames: Sequence[ScanViews]) -> Classification:
        """The same, from views."""
        chances = torch.cat([self.apply(own.images) for own in frames]).softmax(1).numpy()
        whole = chances[chances[:, 1].argmax()] if self.detects else chances.mean(0)
        named = dict(zip(self.outputs, whole.tolist(), strict=True))
        slices = np.concatenate([own.slices() for own in frames])
        return Classification(self.outputs[whole.argmax()], named, slices, chances)


class Coder(Viewer):
    """A `vae` or an `infogan` run."""

    DOES = "encode", "a vae or an infogan run"

    def encode(
        self, scan: Any, *, label: Scan | None = None, series: str | int | None = None
    ) -> np.ndarray:
        """Return `(views, dimensions)`: a code for each slice and frame, or for a 3D view."""
        return self.apply(
            torch.cat([own.images for own in self.views(scan, label, series)])
        ).numpy()

    @torch.inference_mode()
    def decode(self, codes: Any) -> np.ndarray:
        """Return the normalised views `(n, C, *size)` of codes `(n, dimensions)`."""
        return self._network.decode(self._codes(codes)).cpu().numpy()

    @torch.inference_mode()
    def intervene(self, codes: Any, concept: str, value: float) -> np.ndarray:
        """For CausalVAE: set a concept, in deviations from its mean, and let the rest follow."""
        if concept not in (concepts := self.outputs[: len(self.options.names())]):
            raise RunError(
                f"This run's concepts are {', '.join(concepts) or 'none'}, not {concept!r}."
            )
        return (
            self._network.intervene(self._codes(codes), concepts.index(concept), value)
            .cpu()
            .numpy()
        )

    def progression(self, codes: Any) -> np.ndarray:
        """Return how far along the direction of change over time each code lies."""
        if not hasattr(self.network, "direction"):
            raise RunError("This run has no direction of change. Train one with model.time set.")
        direction = self._network.direction
        return (
            (self._codes(codes)[:, : len(direction)] @ direction / direction.norm()).cpu().numpy()
        )

    @property
    def _network(self) -> Any:
        return self.network

    def _codes(self, codes: Any) -> Tensor:
        if (array := np.atleast_2d(as_array(codes))).shape[1:] != (count := len(self.outputs),):
            raise RunError(f"This run's codes have the shape (n, {count}), not {array.shape}.")
        return torch.tensor(array, dtype=torch.float32, device=self.device)
