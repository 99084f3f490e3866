"""A trained run, ready to segment scans."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose
from torch import Tensor, nn

from medisent.bundle import runs
from medisent.bundle.catalogue import Layer, find_bundle
from medisent.bundle.settings import Settings, as_stored, check_settings, differences, nest
from medisent.engine.devices import choose_device
from medisent.engine.weights import load_tensors, load_weights, weights_sha256
from medisent.errors import ImageError, RunError, unwrapped
from medisent.io.volume import PathLike, Volume
from medisent.progress import track
from medisent.tasks.transforms import LoadImaged, Scan, ToMaskd, ToNetworkGridd, load_channels

Transform = Callable[[dict[str, Any]], dict[str, Any]]


class Segmenter:
    """A bundle's preprocessing, inferer and postprocessing around its trained network.

    Get one from `medisent.load`.

    Attributes:
        classes: Each class's name and its value in masks.
        channels: The modalities that a scan must give, in order; None for any single image.
        network: The torch module, in evaluation mode.
    """

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        *,
        network: nn.Module,
        preprocessing: Transform,
        inferer: Callable[[Tensor, nn.Module], Tensor],
        postprocessing: Transform,
        device: str | torch.device,
    ) -> None:
        weights = load_tensors(folder / runs.WEIGHTS)
        load_weights(network, weights, folder / runs.WEIGHTS)
        self.settings, self.device = settings, choose_device(device)
        self.network = network.to(self.device).eval().requires_grad_(False)
        self.preprocessing, self.inferer, self.postprocessing = (
            preprocessing,
            inferer,
            postprocessing,
        )
        self.classes = {name: value for value, name in enumerate(settings.data.classes or (), 1)}
        self.channels = settings.data.channels
        identity = repr(
            (
                weights_sha256(weights),
                settings.model.inferer().__dict__,
                settings.model.largest_component,
            )
        )
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    def segment(self, scan: Scan | Sequence[Scan], *, series: str | int | None = None) -> Volume:
        """Return the mask of a 3D or 4D scan, with the scan's shape, order and grid.

        Args:
            scan: A path or a volume. For a model with several `channels`, a list in their order.
            series: Which scan of a DICOM folder, as for `read_volume`.
        """
        volumes = load_channels(scan, series)
        source = volumes[0]
        if len(volumes) != len(self.channels or [0]):
            raise ImageError(
                f"This model takes {' and '.join(self.channels or ['one image'])}, but was given "
                f"{len(volumes)}. Give several channels as a list, or as rows of a manifest."
            )
        if source.array.min() == source.array.max():
            raise ImageError("The scan is blank: all of its voxels are equal. Export it again.")
        mask = np.empty((*source.array.shape[:3], source.frames), np.uint8, order="F")
        for frame in track(range(source.frames), "Segmenting frames"):
            item = self.prepare([volume.at(frame) for volume in volumes])
            with torch.inference_mode():
                image = item["image"][None].to(self.device)
                item["pred"] = self.inferer(image, self.network)[0].cpu()
            mask[..., frame] = self.postprocessing(item)["pred"].array
        array = mask if source.array.ndim == 4 else mask[..., 0]
        return replace(source, array=array, classes=dict(self.classes), flags=())

    def prepare(self, volumes: list[Volume]) -> dict[str, Any]:
        """Run the preprocessing on the channels of one frame."""
        try:
            return self.preprocessing({"image": volumes})
        except RuntimeError as error:  # MONAI wraps whatever a transform raises
            raise unwrapped(error) from None


def settings_for_inference(folder: Path, overrides: Layer, *, bundle: str = "") -> Settings:
    """Return a run's settings, and refuse a change that its weights were not trained for."""
    name, values = runs.trained_values(folder)
    if bundle not in ("", name):
        raise RunError(f"{folder} holds {name} weights, which do not fit a {bundle} config.")
    values = as_stored(find_bundle(name), values)
    trained = check_settings(find_bundle(name), values)
    settings = check_settings(trained.bundle, values, overrides)
    free = [f"model.{key}" for key in trained.model.AT_INFERENCE]
    if fixed := [
        key for key in differences(settings.values(), trained.values()) if key not in free
    ]:
        raise RunError(
            f"The weights in {folder} do not fit these settings: they were trained with another "
            f"{', '.join(fixed)}. Use the run's own configs; at inference only "
            f"{', '.join(free)} may change."
        )
    return settings


def load(
    run: PathLike, device: str = "auto", *, overrides: Mapping[str, Any] | None = None
) -> Segmenter:
    """Load a run's folder. Only its settings and tensors are read; none of it is executed.

    Args:
        run: The folder that training wrote.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        overrides: Inference settings to change, such as `{"model.flips": False}`.
    """
    folder = Path(run).expanduser()
    settings = settings_for_inference(folder, nest(overrides or {}))
    transforms = [LoadImaged(), ToNetworkGridd(settings.values()["data"])]
    return Segmenter(
        folder,
        settings,
        network=settings.build().network,
        preprocessing=Compose(transforms, map_items=False),
        inferer=settings.model.inferer(),
        postprocessing=ToMaskd(settings.model.largest_component),
        device=device,
    )
