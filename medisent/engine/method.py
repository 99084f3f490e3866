"""The interface between the trainer and a training method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from medisent.data.augmentation import Augmentation
from medisent.data.cache import cache_rows
from medisent.data.planning.plan import Plan
from medisent.data.sampler import Sampler
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import ModelSettings
from medisent.engine.record import Record

#: As `map`, but it may share the items out between ranks.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Update(NamedTuple):
    """One optimizer step: the group of modules to update, and named, unweighted scalar losses.

    Attributes:
        progress: Of the group's own stage, for its rate and ramps. By default the run's.
    """

    group: str
    terms: dict[str, Tensor]
    progress: float | None = None


class ClassAxis(NamedTuple):
    """Where a weight has entries for each class: along `axes`, `width` each, from `first` on."""

    axes: tuple[int, ...]
    first: int
    width: int = 1


class Method(nn.Module, ABC):
    """A training algorithm for `network`. Only the network is saved for inference.

    A method never calls `backward` or steps an optimizer, and knows nothing of devices, precision
    or resuming. It draws random numbers from torch's generator, and keeps any state in buffers.
    All ranks must yield the same groups; the CPU's generator is alike on all as a step begins.

    Attributes:
        Settings: Its `model` section. It is built from that, `data` and its network.
        MODEL: `module:Class` of what a trained run is loaded as.
        STYLE: The parts of `network` that read or render a style, which a site may keep to itself.
        BFLOAT16_ON_CPU: Whether it was measured to learn as well in bfloat16, and sooner, so that
            the precision `auto` may take that on a CPU.
        augmentation: What its samplers apply. The training data loader sets it.
        weights: Each term's weight, for a method that takes a trial step of its own.
    """

    Settings: ClassVar[type[ModelSettings]]
    MODEL: ClassVar[str]
    STYLE: ClassVar[tuple[str, ...]] = ()
    BFLOAT16_ON_CPU: ClassVar[bool] = False
    network: nn.Module
    weights: Mapping[str, float]

    def __init__(self, model: Any, data: DataSettings, network: nn.Module) -> None:
        super().__init__()
        self.model, self.data, self.network = model, data, network
        self.augmentation = Augmentation([], data)

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules that each kind of `Update` optimises."""
        return {"network": [self.network]}

    @abstractmethod
    def sampler(self, plan: Plan, cache: Path, batch_size: int) -> Sampler:
        """Resample the training scans into the cache folder, and return the batch sampler."""

    def validation_cases(self, plan: Plan, cache: Path) -> Sequence[Any]:
        """Resample the validation rows into the cache, and return the cases for `validate`."""
        return cache_rows(plan.validation, plan, cache)

    @property
    def reads_unlabelled(self) -> bool:
        """Whether the method learns from rows that have no label."""
        return True

    @abstractmethod
    def step(self, batch: Any, progress: float) -> Iterator[Update]:
        """Yield each update; it is applied before the next is asked for. Progress is 0 to 1."""

    @abstractmethod
    def validate(self, cases: Sequence[Any], each: Mapper = map) -> dict[str, float]:
        """Return named scores. The first picks the checkpoint, and higher is better."""

    def one_hot_masks(self, case: Any) -> dict[str, Tensor]:
        """Return a validation case's `pred` and `label`, if the method makes masks."""
        raise NotImplementedError

    def set_by_data(self) -> list[Tensor]:
        """Return the tensors that a step changes without a gradient. Ranks copy rank 0's."""
        return list(self.buffers())

    def class_axes(self) -> dict[str, ClassAxis]:
        """Return the class axes of the network's weights, by the weights' names."""
        return {}

    def use_loss(self, loss: Any) -> None:
        """Take the config's `loss`, which only a method that makes masks has."""

    def load_borrowed(self) -> None:
        """Before the first step, load any pretrained weights that the settings name."""

    def update_sampler(self, sampler: Any, progress: float) -> None:
        """Update the sampler after a step, such as with the averaged weights' pseudo-labels."""

    def revision(
        self, record: Record, validation: Sequence[Any], planned: Collection[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return which of the `planned` model settings validation changes, and facts to record."""
        return {}, {}

    def finish(self, folder: Path, record: Record, sampler: Any, validation: Sequence[Any]) -> None:
        """Write the further files of a finished run, such as its calibration."""
