"""Preparing a run from a user's request: its settings, its rows and its initial weights."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from medisent.catalogue.bundles import Bundle, Layer
from medisent.catalogue.settings import Settings, check_settings, method_class
from medisent.catalogue.shorthands import settled
from medisent.data.manifests.manifest import Row
from medisent.data.planning.choices.growth import Machine
from medisent.data.planning.plan import Plan
from medisent.engine.devices import memory_gb, uses_bfloat16
from medisent.engine.method import Method
from medisent.engine.tracking import check_trackers
from medisent.runs.tuning import PretrainedRun

BATCH_SIZE = {2: 8, 3: 2}
CPU = torch.device("cpu")


class Request(NamedTuple):
    """A run's validated settings, before the plan has chosen the values that depend on the data.

    Attributes:
        pretrained: The run to fine-tune.
        borrows: Whether a part of the first weights is another run's.
    """

    settings: Settings
    pretrained: PretrainedRun | None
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
        """Merge `layers` over a run's `stored` settings, or over `base` and a pretrained run's."""
        base = stored or base
        given, pretrained = check_settings(bundle, base, *layers), None
        if given.training.start_from and not resuming:
            pretrained = PretrainedRun.read(given.training.start_from)
            pretrained.check_bundle(bundle.name)
            if not stored:
                given = check_settings(bundle, *pretrained.layers(base), *layers)
        if borrowed := None if resuming else given.model.borrowed(given):
            given = check_settings(bundle, given.values(), borrowed)
        given.require_trust(trust=trust, home=pretrained and pretrained.folder)
        check_trackers(given.training.tracking)
        return cls(given, pretrained, bool(borrowed))

    def prepare(self, rows: list[Row], device: torch.device = CPU) -> "Preparation":
        """Check the rows, plan the open settings, and build the method with its initial weights."""
        given = self.settings
        plan = given.model.plan(rows, given.data, given.training.seed)
        if (minutes := given.training.minutes) and not given.training.steps:
            may_mix = (
                method_class(given.bundle).BFLOAT16_ON_CPU and given.training.precision != "float32"
            )
            cpu = torch.get_num_threads(), may_mix and uses_bfloat16("auto", CPU)
            machine = Machine(device.type, minutes, partial(memory_gb, device), *cpu)
            plan = given.model.grown(plan, given.data, machine)
        model = (
            given.model.inherited(self.pretrained.settings.model, plan)
            if self.pretrained
            else given.model
        )
        model = model.resolved(plan)
        training = given.training.settled("training", plan.choices)
        batch = {"batch_size": training.batch_size or BATCH_SIZE[model.spatial_dims]}
        parts = settled(given.parts, plan.choices)
        settings = Settings(
            given.bundle, model, plan.data, training.model_copy(update=batch), parts
        )
        settings = self.pretrained.fitted(settings) if self.pretrained else settings
        method = settings.build()
        if self.pretrained:
            self.pretrained.check_units(plan)
            self.pretrained.give(method, settings.data.classes or [])
        if self.borrows:
            method.load_borrowed()
        if not method.reads_unlabelled:
            unread = [row for row in plan.training if not row.label]
            plan = plan._replace(training=[r for r in plan.training if r.label], unread=unread)
        return Preparation(settings, plan, method)


class Preparation(NamedTuple):
    """A run's complete settings, its manifest rows, and its training method."""

    settings: Settings
    plan: Plan
    method: Method
