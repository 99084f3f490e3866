"""The trainer of every method."""

import copy
import itertools
import logging
import math
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer

from medisent.data.cache import Case
from medisent.data.patches import Patches
from medisent.engine.devices import seed_step
from medisent.engine.optimizers import make_optimizers
from medisent.engine.record import Record
from medisent.engine.settings import TrainingSettings
from medisent.engine.weights import copy_weights, load_tensors, save_tensors
from medisent.errors import MedisentWarning, RunError
from medisent.methods.base import Method, Update
from medisent.progress import Progress

logger = logging.getLogger(__name__)

#: The budget ends a run. Epochs exist only for the handlers that count them.
EPOCH_STEPS = 100
HISTORY_ROWS = 200


class Job(NamedTuple):
    """What to train.

    Attributes:
        checkpoint: Written as training goes; if it exists, training goes on from it.
        began: The `time.monotonic()` from which this sitting counts against `training.minutes`.
        on_checkpoint: Called after each checkpoint.
    """

    method: Method
    validation: Sequence[Case]
    settings: TrainingSettings
    device: torch.device
    checkpoint: Path
    began: float
    on_checkpoint: Callable[[Record], None]


class Trainer(SupervisedTrainer):
    """Applies a method's updates until the budget is spent.

    It alone knows of devices, precision, weight averaging and resuming. It is a
    `SupervisedTrainer` because MONAI's handlers and federated client expect one.
    """

    def __init__(
        self, job: Job, dataset: Patches, *, max_epochs: int, train_handlers: Sequence[Any] = ()
    ) -> None:
        self.job, self.dataset, self.settings = job, dataset, job.settings
        self.method = job.method.to(job.device).train()
        self.averaged = copy.deepcopy(self.method).eval().requires_grad_(False)
        self.parameters = {
            name: [weight for module in modules for weight in module.parameters()]
            for name, modules in self.method.groups().items()
        }
        self.optimizers = {n: make_optimizers(p, job.settings) for n, p in self.parameters.items()}
        has_bfloat16 = job.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        self.mixed = {"auto": has_bfloat16, "bfloat16": True}.get(job.settings.precision, False)
        self.record = Record()
        if job.checkpoint.exists():
            self._restore()
        self.origin, self.saved = job.began - self.record.seconds, time.monotonic()
        self.validation_seconds = 0.0
        super().__init__(
            device=job.device,
            max_epochs=max_epochs,
            train_data_loader=itertools.repeat(None),
            epoch_length=EPOCH_STEPS,
            network=self.method.network,
            optimizer=next(iter(self.optimizers.values()))[0],
            loss_function=None,
            train_handlers=list(train_handlers),
            decollate=False,
        )
        self.logger = logging.Logger("ignite", logging.CRITICAL)  # it would log each error again
        self.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def run(self) -> None:
        """Train to the end of the budget, and leave torch's generators as they were."""
        record = self.record
        if record.step == 0:
            record.setup_seconds = time.monotonic() - self.origin
            if self.settings.minutes and record.setup_seconds > 30 * self.settings.minutes:
                warnings.warn(
                    f"Preparing the scans took {record.setup_seconds:.0f} s, over half of "
                    "training.minutes. Raise that, and resume the run.",
                    MedisentWarning,
                    stacklevel=2,
                )
        else:  # the budget may have changed
            record.progress = self._progress()
            logger.info("Resuming at step %d.", record.step)
            if record.progress >= 1:
                if not record.kept or record.history[-1]["progress"] < 1:
                    self._validate()
                self._save()
                return
        devices = [self.job.device] if self.job.device.type == "cuda" else []
        with torch.random.fork_rng(devices), Progress("Training", done=record.progress) as self.bar:
            super().run()

    def _iteration(self, engine: Any, batchdata: Any) -> dict[str, float]:
        record, device, began = self.record, self.job.device, time.monotonic()
        batch = self.dataset.draw(seed_step(self.settings.seed, record.step, device), device)
        record.data_seconds += time.monotonic() - began
        updates = self.method.step(batch, record.progress)
        output: dict[str, float] = {}
        while True:
            with torch.autocast(device.type, torch.bfloat16, enabled=self.mixed):
                update = next(updates, None)
            if update is None:
                break
            output |= self._apply(update)
        record.step += 1
        self._average()
        if self.method.guesses_at(record.progress):
            with torch.inference_mode():
                self.dataset.pseudo.renew(self.averaged.guess, batch.label.numel())
        record.step_seconds += time.monotonic() - began
        weighted = (self.settings.weight(name, record.progress) * v for name, v in output.items())
        return {"loss": sum(weighted), **output}

    def _apply(self, update: Update) -> dict[str, float]:
        settings, parameters = self.settings, self.parameters
        progress = self.record.progress if update.progress is None else update.progress
        terms = torch.stack([term.float() for term in update.terms.values()])
        values = dict(zip(update.terms, terms.tolist(), strict=True))
        if broken := [name for name, value in values.items() if not math.isfinite(value)]:
            raise self._diverged(f"the loss term {' and '.join(map(repr, broken))}")
        weights = terms.new_tensor([settings.weight(name, progress) for name in values])
        (terms * weights).sum().backward(inputs=parameters[update.group])
        if not torch.nn.utils.clip_grad_norm_(parameters[update.group], settings.clip).isfinite():
            raise self._diverged(f"the gradient of {', '.join(map(repr, values))}")
        for optimizer in self.optimizers[update.group]:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * settings.rate(progress)
            with torch.autocast(self.job.device.type, torch.bfloat16, enabled=self.mixed):
                optimizer.step()
            optimizer.zero_grad()
        return values

    def _diverged(self, what: str) -> RunError:
        kept = "No checkpoint had been written yet."
        if self.job.checkpoint.exists():
            kept = f"The last good checkpoint is kept, in {self.job.checkpoint}."
        return RunError(
            f"Training stopped at step {self.record.step + 1}: {what} became NaN or infinite. "
            f"{kept} Lower training.learning_rate, training.muon_rate or the term's weight."
        )

    @torch.no_grad()
    def _average(self) -> None:
        # Early on the average is short, or it would remember the random first weights.
        share = max(1 - self.settings.averaging, 10 / (self.record.step + 9))
        averaged, live = self.averaged.network.state_dict(), self.method.network.state_dict()
        for old, new in zip(averaged.values(), live.values(), strict=True):
            old.lerp_(new, share) if old.is_floating_point() else old.copy_(new)

    def _progress(self) -> float:
        record, settings = self.record, self.settings
        record.seconds = time.monotonic() - self.origin
        done = record.step / settings.steps if settings.steps else 0.0
        if settings.minutes:  # time is set aside for the last validation
            allowed = 60 * settings.minutes - record.setup_seconds - self.validation_seconds
            done = max(done, (record.seconds - record.setup_seconds) / max(allowed, 1e-9))
        return min(done, 1.0)

    def _after_step(self) -> None:
        record, before = self.record, self.record.progress
        record.add(self.state.output)
        record.progress = self._progress()
        last = record.progress >= 1 or self.state.iteration == self.state.max_epochs * EPOCH_STEPS

        def crossed(marks: int) -> bool:
            return last or int(record.progress * marks) > int(before * marks)

        if validating := crossed(self.settings.validations):
            self._validate()
        elif crossed(HISTORY_ROWS):
            record.close_row({})
        if validating or time.monotonic() - self.saved >= self.settings.checkpoint_seconds:
            self._save()
        best = "".join(f", best {k} {v:.3f}" for k, v in list(record.kept_scores.items())[:1])
        note = f"step {record.step}, loss {self.state.output['loss']:.3f}{best}"
        self.bar.update(record.progress, note)
        if last:
            self.terminate()

    def _validate(self) -> None:
        record, began = self.record, time.monotonic()
        self._check_weights()
        with torch.inference_mode():
            scores = self.averaged.validate(self.job.validation)
        record.close_row(scores)
        if self.settings.keep == "last" or record.is_best(scores):
            record.kept = copy_weights(self.averaged.network)
            record.kept_step, record.kept_scores = record.step, scores
        self.validation_seconds = time.monotonic() - began

    def _check_weights(self) -> None:
        for name, tensor in self.method.state_dict().items():
            if not tensor.isfinite().all():
                raise self._diverged(f"the weight {name!r}")

    def _save(self) -> None:
        self._check_weights()
        self.record.seconds = time.monotonic() - self.origin
        state = {
            "method": self.method.state_dict(),
            "averaged": self.averaged.network.state_dict(),
            "optimizers": {n: [o.state_dict() for o in own] for n, own in self.optimizers.items()},
            "record": vars(self.record),
            "pseudo": self.dataset.pseudo.state_dict(),
        }
        save_tensors(self.job.checkpoint, state)
        self.job.on_checkpoint(self.record)
        self.saved = time.monotonic()

    def _restore(self) -> None:
        state = load_tensors(self.job.checkpoint)
        try:
            self.method.load_state_dict(state["method"])
            self.averaged.network.load_state_dict(state["averaged"])
            for name, optimizers in self.optimizers.items():
                for optimizer, stored in zip(optimizers, state["optimizers"][name], strict=True):
                    optimizer.load_state_dict(stored)
            self.record = Record(**state["record"])
            if "pseudo" in state:
                self.dataset.pseudo.load_state_dict(state["pseudo"])
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise RunError(
                f"{self.job.checkpoint} does not fit this run's network. Put the run's own "
                "checkpoint back, or start again in another folder."
            ) from error
