"""The base class of all loaded runs."""

import hashlib
import logging
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from medisent.catalogue.bundles import Bundle, bundle_names, find_bundle
from medisent.catalogue.settings import Settings, method_class
from medisent.data.manifests.manifest import Row
from medisent.data.planning.class_values import renumbered
from medisent.engine.devices import choose_device
from medisent.engine.weights import load_tensors, load_weights, weights_sha256
from medisent.errors import ImageError, MedisentError, RunError, SettingsError, suggest, unwrapped
from medisent.inference.inputs import Input, find_inputs, inputs_of_rows, of_modality
from medisent.inference.transforms import load_channels
from medisent.io.objects import as_channels
from medisent.io.series import Series
from medisent.io.volume import Volume
from medisent.networks.inference import Inferer, is_out_of_memory
from medisent.runs import folder as runs
from medisent.runs.subjects import read_cohorts

logger = logging.getLogger(__name__)

Transform = Callable[[dict[str, Any]], dict[str, Any]]
Kind = TypeVar("Kind", bound="Model")


def _notices(folder: Path, *, allow_unfinished: bool) -> list[str]:
    """Return the notices for a run's scores, and refuse a run that is unfinished."""
    provenance, notices = runs.read_provenance(folder), []
    if (cause := runs.unfinished(provenance)) and not allow_unfinished:
        raise RunError(
            f"{folder} is not finished: {cause}. Repeat its training command with --resume; to "
            f"end it where it is, also add --set training.steps={provenance['steps']}. To try "
            "its weights meanwhile, segment or evaluate with --set model.allow_unfinished=true."
        )
    if cause:
        notices.append(f"The model is not finished: {cause}.")
        logger.warning(notices[-1])
    if provenance.get("federation"):
        notices.append(
            "The model was also trained at other sites, whose subjects cannot be left out of "
            "the scores."
        )
    return notices


class WrongVerbError(RunError, AttributeError):
    """A model was asked for a method, such as `translate`, that only another bundle has."""


def model_class(bundle: Bundle) -> type["Model"]:
    """Import the class that a bundle's runs are loaded as."""
    return pkgutil.resolve_name(method_class(bundle).MODEL)


class Model:
    """A bundle's preprocessing, inferer and postprocessing around its trained network.

    Get one from `medisent.load`. Each subclass adds the verbs that its runs can do, such as
    `segment`. Another bundle's verb is refused with a `MedisentError`.

    Attributes:
        name: Its folder's, and the start of its weights' hash.
        classes: Each class's name and its value in masks, in the order of the network's outputs.
        channels: The modalities that a scan must give, in order; None for any single image.
        modalities: The source and the target, if it was trained from one to the other.
        network: The torch module, in evaluation mode.
        cohorts: Hashes of the subjects that it has seen.
        edits: Other libraries' entries in its config, by ids such as `postprocessing`.
        notices: What a reader of its scores must know.
        members: Of an ensemble, its runs.
    """

    #: For messages: what the verbs of this class do.
    DOES: ClassVar[str] = ""
    # The next four are `module:name`, so that loading a model imports no plotting library.
    #: The `Writer` that its `inference.json` runs.
    WRITER: ClassVar[str]
    #: The function that takes the model and an `EvaluationRequest`, and returns an `Evaluation`.
    EVALUATION: ClassVar[str]
    #: The function behind `medisent.explain`, if it has codes to explain.
    EXPLANATION: ClassVar[str | None] = None
    #: The class that joins several such models into one, if they can be.
    ENSEMBLE: ClassVar[str | None] = None
    #: Whether its evaluation uses a separately trained segmentation model.
    TAKES_JUDGE: ClassVar[bool] = False
    members: Sequence[Any] = ()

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
        edits: Mapping[str, Any],
    ) -> None:
        self.edits = edits
        self.notices = _notices(folder, allow_unfinished=settings.model.allow_unfinished)
        self.cohorts = read_cohorts(folder)
        if not isinstance(network, nn.Module):
            raise SettingsError("network_def is no torch module. Leave it as the run has it.")
        weights, data = load_tensors(folder / runs.WEIGHTS), settings.data
        load_weights(network, weights, folder / runs.WEIGHTS)
        self.settings, self.device = settings, choose_device(device)
        self.network = network.to(self.device).eval().requires_grad_(False)
        self.preprocessing, self.postprocessing = preprocessing, postprocessing
        self.inferer = inferer
        self.classes = data.mask_values()
        self.channels = data.channels
        self.modalities = [name for name in (data.source, data.target) if name]
        self.weights_sha256 = weights_sha256(weights)
        self.name = f"{folder.resolve().name} {self.weights_sha256[:8]}"
        windows = vars(inferer) if isinstance(inferer, Inferer) else {}
        identity = repr((self.weights_sha256, windows, *self.output_settings()))
        identity += repr(edits) if edits else ""
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    @property
    def indices(self) -> dict[str, int]:
        """Each class's name and its place among the network's outputs, after the background."""
        return {name: index for index, name in enumerate(self.classes, 1)}

    def to_indices(self, mask: np.ndarray) -> np.ndarray:
        """Return a mask with each class's value in `classes` replaced by its value in `indices`."""
        return renumbered(mask, list(self.classes.values()), list(self.indices.values()))

    def output_settings(self) -> list[object]:
        """Return the settings that change the outputs, beside the weights and the inferer."""
        return []

    def writer_class(self) -> type[Any]:
        """Return the `Writer` class that writes the model's outputs for many scans."""
        return pkgutil.resolve_name(self.WRITER)

    def needs(self, kind: type[Kind]) -> Kind:
        """Return this model if it is an instance of `kind`, and raise otherwise."""
        if not isinstance(self, kind):
            raise self._refusal(kind)
        return self

    def needs_to(self, verb: str) -> Self:
        """Return this model if it has the method called `verb`, and raise otherwise."""
        getattr(self, verb)
        return self

    def __getattr__(self, name: str) -> Any:
        """Raise `WrongVerbError` for a method that only another bundle's model has."""
        if not name.startswith("_") and not hasattr(type(self), name):
            for bundle in map(find_bundle, bundle_names()):
                for kind in reversed(model_class(bundle).__mro__):
                    if name in vars(kind) and issubclass(kind, Model) and kind.DOES:
                        raise self._refusal(kind)
        return object.__getattribute__(self, name)

    def _refusal(self, kind: type["Model"]) -> WrongVerbError:
        able = [name for name in bundle_names() if issubclass(model_class(find_bundle(name)), kind)]
        return WrongVerbError(
            f"A {self.settings.bundle.name} run cannot {kind.DOES}. "
            f"Give a run of {' or '.join(able)}."
        )

    def side(self, modality: str) -> int:
        """Return 0 for the source modality and 1 for the target, and refuse any other."""
        if (name := str(modality).strip().lower()) not in self.modalities:
            raise SettingsError(
                f"This run knows the modalities {' and '.join(self.modalities)}, not {name!r}. "
                f"{suggest(name, self.modalities)}"
            )
        return self.modalities.index(name)

    def inputs(self, rows: Sequence[Row], split: str | None, modality: str | None) -> list[Input]:
        """Return the scans of a manifest's split, as this model takes them."""
        loose = self.settings.data.loose_channels
        return of_modality(inputs_of_rows(rows, self.channels, split, loose=loose), modality)

    def find(
        self, paths: Sequence[Path], modality: str | None = None, **options: Any
    ) -> list[Input]:
        """Return the scans of files, folders and manifests. `options` are `find_inputs`'s."""
        loose = self.settings.data.loose_channels
        options["series"] = self.series(options.get("series"))
        return of_modality(find_inputs(paths, self.channels, loose=loose, **options), modality)

    def series(self, given: Series = None) -> Series:
        """Return the `--series` choice, or a function that chooses among an exam's scans."""
        return self.settings.model.series(given)

    def channels_of(self, scan: Any, series: Series) -> list[Volume]:
        """Return a scan, or a list or a mapping of its channels, as volumes on one grid."""
        names = self.channels or []
        if isinstance(scan, Mapping) and not hasattr(scan, "affine"):  # TorchIO's images are dicts
            given = {str(name).strip().lower(): channel for name, channel in scan.items()}
            if set(given) != set(names):
                raise ImageError(
                    f"This model takes {' and '.join(names or ['one image'])}, but was given the "
                    f"channels {', '.join(given)}. Name each of its channels, and no other."
                )
            scan = [given[name] for name in names]
        volumes = load_channels(scan, self.series(series), vectors=len(names) > 1)
        return as_channels(volumes[0], len(names)) if len(names) > len(volumes) == 1 else volumes

    def for_modality(self, modality: str | None) -> Self:
        """Return the model for scans of a modality. Most take all modalities alike."""
        return self

    def prepare(self, volumes: list[Volume]) -> dict[str, Any]:
        """Run the preprocessing on the channels of one frame."""
        with self._running("preprocessing"):
            item = self.preprocessing({"image": volumes})
            if "grid" not in item or tuple(item["image"].shape[1:]) != item["grid"].shape:
                raise SettingsError(
                    "The config's preprocessing must keep medisent's own steps, and the image "
                    "size that those steps give. Correct it."
                )
            return item | {"image": torch.as_tensor(item["image"]).as_subclass(Tensor)}

    def finish(self, item: dict[str, Any], output: Any) -> dict[str, Any]:
        """Run the postprocessing on the inferer's output for an item."""
        with self._running("postprocessing"):
            output = output.cpu() if isinstance(output, Tensor) else output
            return self.postprocessing(item | {"pred": output})

    @contextmanager
    def _running(self, id_: str) -> Iterator[None]:
        """Unwrap medisent's errors from MONAI's, and blame other errors on an edited config id."""
        try:
            yield
        except Exception as error:  # another library's transform raises many kinds
            cause = unwrapped(error)
            if id_ not in self.edits or isinstance(cause, MedisentError) or is_out_of_memory(cause):
                raise cause from None
            raise SettingsError(
                f"The config's {id_} fails: {error.__cause__ or error}. Correct it."
            ) from error

    def predict(self, volumes: list[Volume]) -> Any:
        """Run the preprocessing, the inferer and the postprocessing."""
        item = self.prepare(volumes)
        with torch.inference_mode(), self._running("inferer"):
            output = self.inferer(item["image"][None].to(self.device), self.network)[0]
        return self.finish(item, output)["pred"]
