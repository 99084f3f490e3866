"""From what a user gives to what a run trains: its settings, rows, method and cached scans."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from medisent.bundle.catalogue import Bundle, Layer
from medisent.bundle.settings import Settings, as_stored, check_settings
from medisent.bundle.tuning import Donor
from medisent.data.artefacts import Artefacts
from medisent.data.choices.growth import Machine
from medisent.data.custom_transforms import Augmentations
from medisent.data.manifest import Row
from medisent.data.plan import Plan
from medisent.data.sampler import Sampler
from medisent.engine.devices import memory_gb
from medisent.engine.method import Method
from medisent.engine.tracking import check_trackers

BATCH_SIZE = {2: 8, 3: 2}
CPU = torch.device("cpu")


class Request(NamedTuple):
    """Checked settings, before the manifest has filled them in.

    Attributes:
        donor: The run to fine-tune.
        borrows: Whether a part of the first weights is another run's.
    """

    settings: Settings
    donor: Donor | None
    borrows: bool

    @classmethod
    def of(
        cls,
        bundle: Bundle,
        base: Layer,
        layers: Sequence[Layer],
        *,
        stored: Layer | None = None,
        resuming: bool = False,
        trust: bool = False,
    ) -> "Request":
        """Lay `layers` over a run's `stored` settings, or else over `base` and a donor's."""
        base = stored or as_stored(bundle, base)
        given, donor = check_settings(bundle, base, *layers), None
        if given.training.start_from and not resuming:
            donor = Donor.read(given.training.start_from)
            donor.check_bundle(bundle.name)
            if not stored:
                given = check_settings(bundle, *donor.layers(base), *layers)
        if borrowed := None if resuming else given.model.borrowed(given):
            given = check_settings(bundle, given.values(), borrowed)
        given.require_trust(trust=trust, home=donor and donor.folder)
        Artefacts(given.data.artefacts or {}, [1.0] * given.model.spatial_dims)
        check_trackers(given.training.tracking)
        return cls(given, donor, bool(borrowed))

    def prepare(self, rows: list[Row], device: torch.device = CPU) -> "Preparation":
        """Check the rows, settle what they imply, and build the method with its first weights."""
        given = self.settings
        plan = given.model.plan(rows, given.data, given.training.seed)
        if (minutes := given.training.minutes) and not given.training.steps:
            machine = Machine(device.type, minutes, partial(memory_gb, device))
            plan = given.model.grown(plan, given.data, machine)
        model = (
            given.model.inherited(self.donor.settings.model, plan) if self.donor else given.model
        )
        model = model.resolved(plan)
        training = given.training.settled("training", plan.choices)
        batch = {"batch_size": training.batch_size or BATCH_SIZE[model.spatial_dims]}
        settings = Settings(given.bundle, model, plan.data, training.model_copy(update=batch))
        settings = self.donor.fitted(settings) if self.donor else settings
        Augmentations(plan.data, model.spatial_dims, model.channels(plan.data))
        method = settings.build()
        if self.donor:
            self.donor.check_units(plan)
            self.donor.give(method, settings.data.classes or [])
        if self.borrows:
            method.load_borrowed()
        if not method.reads_unlabelled:
            unread = [row for row in plan.training if not row.label]
            plan = plan._replace(training=[r for r in plan.training if r.label], unread=unread)
        return Preparation(settings, plan, method)


class Preparation(NamedTuple):
    """A run's settings with nothing left open, its rows, and its method."""

    settings: Settings
    plan: Plan
    method: Method

    def validation(self, scratch: Path) -> Sequence[Any]:
        """Return what the method validates on, from the cache."""
        return self.method.validation_cases(self.plan, self._cache(scratch))

    def sampler(self, scratch: Path) -> Sampler:
        """Return what draws the training batches from the cache."""
        batch_size = self.settings.training.batch_size or 1
        return self.method.sampler(self.plan, self._cache(scratch), batch_size)

    def _cache(self, scratch: Path) -> Path:
        return Path(self.plan.data.cache_dir or scratch).expanduser()
