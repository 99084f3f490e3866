"""The trainer of every method."""

import io
import itertools
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from medisent.engine.devices import seed_step
from medisent.engine.feed import Feed
from medisent.engine.learner import Applied, Learner, NotFiniteError, checked_terms
from medisent.engine.memory import keep_freed_memory
from medisent.engine.method import Method
from medisent.engine.ranks import Ranks
from medisent.engine.record import Record
from medisent.engine.settings import TrainingSettings
from medisent.engine.tracking import tracking_handlers
from medisent.engine.validator import Loader, Validator
from medisent.engine.weights import (
    copy_weights,
    load_weights,
    save_tensors,
    serialised,
    weights_sha256,
)
from medisent.errors import MedisentError, MedisentWarning, RunError, SettingsError, as_one_message
from medisent.optimizers import WarmupDecay
from medisent.progress import Progress

logger = logging.getLogger(__name__)

#: The budget ends a run. Epochs exist only for the handlers and federated rounds that count them.
EPOCH_STEPS = 100
HISTORY_ROWS = 200
#: Reading the losses waits for a GPU, so it is done after so many steps, for all of them.
READ_EVERY = 25
#: Under a time budget, a validation waits for this many times its own length of training.
TRAINING_PER_VALIDATION = 10
#: Beside the checkpoint.
TRACKING = "tracking"
#: The key of the sampler's state in a checkpoint.
SAMPLER = "pseudo"


class Job(NamedTuple):
    """The settings, paths and callbacks of a run that the trainer needs.

    Attributes:
        first_weights: The method's state before the first step, from the seed or another run.
        checkpoint: Written as training goes.
        read_checkpoint: If the run is resumed, returns its checkpoint as this learner takes it.
        began: The `time.monotonic()` from which this sitting counts against `training.minutes`.
        start: Takes the run's folder, and returns what each loader has put into the cache.
        on_checkpoint: Called on rank 0 after each one, with the hash of each rank's kept weights.
    """

    settings: TrainingSettings
    device: torch.device
    first_weights: Mapping[str, Tensor]
    checkpoint: Path
    read_checkpoint: Callable[[Learner], dict[str, Any]] | None
    began: float
    start: Callable[[Loader, Loader], Sequence[Any]]
    on_checkpoint: Callable[[Record, list[str]], None]
    ranks: Ranks


class Trainer(SupervisedTrainer):
    """Takes steps until the budget is spent, and validates and saves on the way.

    It is a `SupervisedTrainer` because MONAI's handlers and federated client expect one. Of
    several ranks, the first keeps the time and writes. Building it touches no file.
    """

    @as_one_message
    def __init__(
        self,
        job: Job,
        *,
        method: Method,
        optimizer: torch.optim.Optimizer,
        lr_scheduler: Any,
        train_data_loader: Loader,
        validator: Validator,
        max_epochs: int,
        loss_function: Any = None,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        self.job, self.settings, self.ranks = job, job.settings, job.ranks
        self.loader, self.validator = train_data_loader, validator
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise SettingsError(
                "The config's optimizer is not a torch optimizer. Give it a `_target_`, such as "
                "torch.optim.AdamW."
            )
        load_weights(method, method.state_dict() | dict(job.first_weights), Path("network_def"))
        method.use_loss(loss_function)
        self.learner = Learner(method, optimizer, lr_scheduler, job.settings, job.device, job.ranks)
        if any(hasattr(handler, "lr_scheduler") for handler in train_handlers):
            raise SettingsError(
                "A run cannot store this handler's scheduler. Give it as lr_scheduler."
            )
        self.scheduler = None if isinstance(lr_scheduler, WarmupDecay) else lr_scheduler
        self.record, self.has_begun = Record(), False
        self.sampler_state: dict[str, Any] | None = None
        self.read_every = 1 if job.device.type == "cpu" else READ_EVERY
        #: The progress and the updates of each step since, and the last losses that were read.
        self.unread: list[tuple[float, list[Applied]]] = []
        self.losses: dict[str, float] = {}
        self.row_is_due = False
        self.ranks.first(
            lambda: self._restore(job.read_checkpoint) if job.read_checkpoint else None
        )
        super().__init__(
            device=job.device,
            max_epochs=int(max_epochs),
            train_data_loader=itertools.repeat(None),
            epoch_length=EPOCH_STEPS,
            network=method.network,
            optimizer=optimizer,
            loss_function=loss_function,
            train_handlers=list(train_handlers),
            decollate=False,
        )
        self.logger = logging.Logger("ignite", logging.CRITICAL)  # it would log each error again
        self.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def begin(self) -> None:
        """Start the run, unless an earlier round of a federation has."""
        if self.has_begun:
            return
        job, self.has_begun = self.job, True
        self.dataset, cases = job.start(self.loader, self.validator.loader)
        self.feed = Feed(
            self.dataset, seed=job.settings.seed, rank=job.ranks.rank, device=job.device
        )
        self.validator.use(self.learner.averaged, cases, self.ranks.map)
        self._restore_sampler()
        self._follow_first()
        self.origin, self.saved = job.began - self.record.seconds, time.monotonic()
        self.validation_seconds, self.validated, self.validations = 0.0, self.saved, 1
        self.state.iteration, self.state.epoch = self.record.step, self.record.step // EPOCH_STEPS
        self.state.max_epochs += self.state.epoch
        folder, wanted = job.checkpoint.with_name(TRACKING), job.settings.tracking
        with self.ranks.agreeing():
            self.trackers = tracking_handlers(
                wanted * (not job.ranks.rank), folder, self.record, folder.resolve().parents[1].name
            )
        for handler in self.trackers:
            handler.attach(self)

    def run(self) -> None:
        """Train to the end of the budget or `max_epochs`. torch's generators stay as they were."""
        self.begin()
        record = self.record
        if record.step == 0:
            record.setup_seconds = time.monotonic() - self.origin
            if self.settings.minutes and record.setup_seconds > 30 * self.settings.minutes:
                warnings.warn(
                    f"Preparing the scans took {record.setup_seconds:.0f} s, over half of "
                    "training.minutes. Raise training.minutes, and resume the run.",
                    MedisentWarning,
                    stacklevel=2,
                )
        else:  # the budget may have changed
            self._keep_time()
            logger.info("Resuming at step %d.", record.step)
        keep_freed_memory()
        devices = [self.job.device] if self.job.device.type == "cuda" else []
        with self._naming_divergence(), torch.random.fork_rng(devices):
            if record.progress < 1:
                with Progress("Training", done=record.progress) as self.bar:
                    super().run()
            else:
                if not record.kept or record.history[-1]["progress"] < 1:
                    self._validate()
                self._save()
        for handler in self.trackers * (record.progress >= 1):
            handler.close()

    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Load the given weights into the network, and keep the result as the run's weights."""
        self.begin()
        for method in (self.learner.method, self.learner.averaged):
            method.network.load_state_dict(method.network.state_dict() | dict(weights))
        with self._naming_divergence():
            self._validate(keep=True)
            self._save()

    def _iteration(self, engine: Any, batchdata: Any) -> list[dict[str, float]]:
        """Return the losses in a list, as MONAI's handlers expect of a decollated batch."""
        record, learner, began = self.record, self.learner, time.monotonic()
        batch = self.feed.take(record.step)
        record.data_seconds += time.monotonic() - began
        self._seed_alike()
        applied = learner.step(batch, record.progress, lambda: self.feed.expect(record.step + 1))
        record.step += 1
        if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        self.unread.append((record.progress, applied))
        if len(self.unread) >= self.read_every or not self.losses:
            self._read_losses()
        learner.average(record.step)
        self._seed_alike()
        with torch.inference_mode():
            learner.averaged.update_sampler(self.dataset, record.progress)
        record.step_seconds += time.monotonic() - began
        return [self.losses]

    def _read_losses(self) -> None:
        """Record the unread steps' losses, and stop at the first that is not finite."""
        steps, self.unread = self.unread, []
        parts = [update.values for _, applied in steps for update in applied]
        values = iter(torch.cat(parts).tolist() if parts else ())
        for number, (progress, applied) in enumerate(steps, self.record.step + 1 - len(steps)):
            terms: dict[str, float] = {}
            with self._naming_divergence(number):
                for names, part in applied:
                    terms |= checked_terms(names, list(itertools.islice(values, len(part))))
            weighted = (self.settings.weight(name, progress) * v for name, v in terms.items())
            self.losses = {"loss": sum(weighted), **terms}
            self.record.add(self.losses)

    def _seed_alike(self) -> None:
        """Seed all ranks alike for a step's random choices, apart from their batches' seeds."""
        if (size := self.ranks.size) > 1:
            seed_step(self.settings.seed, self.record.step, torch.device("cpu"), rank=size)

    @contextmanager
    def _naming_divergence(self, step: int | None = None) -> Iterator[None]:
        try:
            yield
        except NotFiniteError as error:
            kept = "No checkpoint had been written yet."
            if self.job.checkpoint.exists():
                kept = f"The last good checkpoint is kept, in {self.job.checkpoint}."
            raise RunError(
                f"Training stopped at step {step or self.record.step}: {error} became NaN or "
                f"infinite. {kept} Lower training.learning_rate, training.muon_rate or the term's "
                "weight."
            ) from None

    def _keep_time(self) -> tuple[bool, bool]:
        """Set the progress by rank 0's clock.

        Returns:
            Whether a checkpoint is due, and whether there is time to validate.
        """
        record, settings = self.record, self.settings
        record.seconds = time.monotonic() - self.origin
        done = record.step / settings.steps if settings.steps else 0.0
        if settings.minutes:  # time is set aside for the last validation
            allowed = 60 * settings.minutes - record.setup_seconds - self.validation_seconds
            done = max(done, (record.seconds - record.setup_seconds) / max(allowed, 1e-9))
        due = time.monotonic() - self.saved >= settings.checkpoint_seconds
        wait = TRAINING_PER_VALIDATION * self.validation_seconds if settings.minutes else 0.0
        may_validate = time.monotonic() - self.validated >= wait
        agreed = torch.tensor([min(done, 1.0), due, may_validate], dtype=torch.float64)
        self.ranks.copy_first([agreed])
        record.progress = agreed[0].item()
        return bool(agreed[1]), bool(agreed[2])

    def _after_step(self) -> None:
        record, before = self.record, self.record.progress
        due, may_validate = self._keep_time()
        last = record.progress >= 1

        def crossed(marks: int) -> bool:
            return int(record.progress * marks) > int(before * marks)

        ends_round = self.state.iteration == self.state.max_epochs * self.state.epoch_length
        midway = may_validate and crossed(self.settings.validations)
        validating = last or ends_round or midway
        if validating or due:
            self._read_losses()
        self.row_is_due |= crossed(HISTORY_ROWS)
        if validating:
            self._validate()
        elif self.row_is_due and not self.unread:
            record.close_row({})
        self.row_is_due &= bool(self.unread)
        if validating or due:
            self._save()
        best = "".join(f", best {k} {v:.3f}" for k, v in list(record.kept_scores.items())[:1])
        note = f"step {record.step}, loss {self.losses['loss']:.3f}{best}"
        self.bar.update(record.progress, note)
        if last:
            self.terminate()

    def _validate(self, *, keep: bool = False) -> None:
        record, averaged, began = self.record, self.learner.averaged, time.monotonic()
        self.learner.check()
        self.validator.run(self.validations)
        scores, self.validations = self.validator.scores, self.validations + 1
        record.close_row(scores)
        if scores and isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(next(iter(scores.values())))
        if keep or self.settings.keep == "last" or record.is_best(scores, self.validator.is_better):
            record.kept = copy_weights(averaged.network)
            record.kept_step, record.kept_scores = record.step, scores
        self.validated = time.monotonic()
        self.validation_seconds = self.validated - began

    def _save(self) -> None:
        record, ranks = self.record, self.ranks
        self.learner.check()
        if ranks.size > 1 and len(set(ranks.gather(weights_sha256(self.network.state_dict())))) > 1:
            message = (
                "The ranks round differently, so at each checkpoint all ranks take the weights "
                "of rank 0."
            )
            warnings.warn(message, MedisentWarning, stacklevel=1)
            self._follow_first()
        digests = ranks.gather(weights_sha256(record.kept)) if record.kept else []

        def write() -> None:
            record.seconds = time.monotonic() - self.origin
            save_tensors(self.job.checkpoint, self._state(finished=record.progress >= 1))
            self.job.on_checkpoint(record, digests)

        ranks.first(write)
        self.saved = time.monotonic()

    def _state(self, *, finished: bool = False) -> dict[str, Any]:
        sampler = self.dataset.state_dict(finished=finished)
        return self.learner.state_dict() | {"record": vars(self.record), SAMPLER: sampler}

    def _load(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        vars(self.record).update(vars(Record(**state["record"])))
        self.sampler_state = state.get(SAMPLER)

    def _follow_first(self) -> None:
        """Copy rank 0's training state to all ranks, which then need no shared disk."""
        if self.ranks.size > 1:
            content = self.ranks.first(lambda: serialised(self._state()))
            if self.ranks.rank:
                self._load(torch.load(io.BytesIO(content), "cpu", weights_only=True))
                self._restore_sampler()

    def _restore_sampler(self) -> None:
        if self.sampler_state is not None:
            self.dataset.load_state_dict(self.sampler_state)

    def _restore(self, read: Callable[[Learner], dict[str, Any]]) -> None:
        try:
            self._load(read(self.learner))
        except MedisentError:
            raise
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise RunError(
                f"{self.job.checkpoint} does not fit this run's network. Put the run's own "
                "checkpoint back, or start again in another folder."
            ) from error
