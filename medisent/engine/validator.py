"""Validation as a MONAI evaluator, with MONAI's metrics and handlers."""

import logging
import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.engines import SupervisedEvaluator
from torch.nn.functional import one_hot

from medisent.data.scratch import Scratch
from medisent.engine.method import Mapper, Method
from medisent.errors import SettingsError, as_one_message, suggest


class Loader(Protocol):
    """A config's `dataloader`."""

    def load(self, cache: Path) -> Any:
        """Preprocess the validation scans into the cache folder, and return their cases."""


class Score(Metric):
    """A validation score of the method, such as `dice` or `dice_lv`; by default its first."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def attach(self, engine: Engine, name: str, usage: Any = None) -> None:
        """Do nothing, since the validator itself puts the score into `state.metrics`."""

    reset = update = compute = lambda self, *_: None


def _trial_values(metric: Any, channels: int) -> list[float]:
    """Return a metric's values for an exact, a shifted and an empty mask of made-up stripes."""
    indices = torch.arange(channels).repeat_interleave(8).view(-1, 1, 1).expand(-1, 8, 8)
    label, values = one_hot(indices, channels).movedim(3, 0).float(), []
    empty = one_hot(0 * indices, channels).movedim(3, 0).float()
    try:
        with warnings.catch_warnings(action="ignore"):
            for pred in (label, label.roll(2, 1), empty):
                metric.reset()
                metric.update(metric._output_transform([{"pred": pred, "label": label}]))
                values.append(float(metric.compute()))
    except Exception as error:  # another library's metric raises many kinds
        raise SettingsError(
            f"validate::key_metric gives no single number for one-hot masks ({error}). Use one of "
            "MONAI's metric handlers, with $monai.handlers.from_engine(['pred', 'label']) as its "
            "output_transform."
        ) from error
    if not (values[0] < values[1] or values[0] > values[1]):
        raise SettingsError(
            "validate::key_metric gives a shifted mask the same score as an exact mask, so it "
            "cannot select weights. Choose another metric."
        )
    return values


class Validator(SupervisedEvaluator):
    """Scores whole validation scans with the weights in `network`.

    Attributes:
        scores: The method's own scores, after the key metric, which chooses the weights to keep.
        is_better: Compares two values of the key metric.
    """

    @as_one_message
    def __init__(
        self,
        method: Method,
        val_data_loader: Loader,
        key_val_metric: Mapping[str, Any],
        device: torch.device,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        if not isinstance(key_val_metric, Mapping) or not key_val_metric:
            raise SettingsError("validate::key_metric needs a name and a metric, as in MONAI.")
        self.method, self.loader, self.key_metrics = method, val_data_loader, dict(key_val_metric)
        self.takes_masks = not all(isinstance(each, Score) for each in self.key_metrics.values())
        if self.takes_masks and method.model.OUTPUT != "mask":
            raise SettingsError("Only bundles that make masks take MONAI's metrics. Give a Score.")
        self.is_better, self.rewards_misses = operator.gt, False
        self.cases: Sequence[Any] | None = None
        self.each: Mapper = map
        self.scores: dict[str, float] = {}
        super().__init__(
            device, [None], method.network, key_val_metric=self.key_metrics, decollate=False,
            val_handlers=list(val_handlers),
        )  # fmt: skip
        if not isinstance(first := next(iter(self.key_metrics.values())), Score):
            exact, shifted, empty = _trial_values(first, len(method.model.outputs(method.data)))
            self.is_better = self.metric_cmp_fn = operator.lt if exact < shifted else operator.gt
            # MONAI leaves the distance of a missed class out of the mean, or makes it infinite.
            self.rewards_misses = not self.is_better(shifted, empty)
        self.state.best_metric = math.inf if self.is_better is operator.lt else -math.inf
        self.logger = logging.Logger("ignite", logging.CRITICAL)  # it would log each error again
        self.add_event_handler(Events.EPOCH_STARTED, self._score)

    def use(self, method: Method, cases: Sequence[Any], each: Mapper = map) -> None:
        """Set the method and the cases to validate. `each` may share the cases between ranks."""
        self.method, self.network, self.cases, self.each = method, method.network, cases, each
        self.data_loader = list(cases) * self.takes_masks or [None]
        self.state.epoch_length = len(self.data_loader)

    def run(self, global_epoch: int = 1) -> None:
        """Validate. Outside training, first preprocess the scans into a temporary folder."""
        if self.cases is None:
            self.scratch = Scratch()
            self.use(self.method.to(self.state.device).eval(), self.loader.load(self.scratch.path))
        if self.cases or not self.takes_masks:
            super().run(global_epoch)
            key, metric = next(iter(self.key_metrics.items()))
            name = metric.name if isinstance(metric, Score) else key.removeprefix("val_")
            name = f"key_{name}" if name in self.scores and not isinstance(metric, Score) else name
            value = self.state.metrics[key]
            if self.takes_masks and not (math.isfinite(value) and self.is_complete):
                value = self.diagonal if self.is_better is operator.lt else 0.0
            if self.scores and name:
                self.scores = {name: value} | self.scores

    def _score(self) -> None:
        with torch.inference_mode():
            self.scores = scores = self.method.validate(self.cases or (), self.each)
        self.state.metrics, self.is_complete, self.diagonal = dict(scores), True, 0.0
        for key, metric in self.key_metrics.items():
            if isinstance(metric, Score):
                if scores and metric.name not in (None, *scores):
                    raise SettingsError(
                        f"validate::key_metric names no score: {suggest(metric.name, scores)}"
                    )
                self.state.metrics[key] = scores.get(
                    metric.name or next(iter(scores), ""), math.nan
                )

    def _iteration(self, engine: Any, batchdata: Any) -> list[dict[str, torch.Tensor]]:
        """Return one scan's one-hot `pred` and `label`, as MONAI's metrics take them."""
        if batchdata is None:
            return []
        with torch.inference_mode():
            masks = self.method.one_hot_masks(batchdata)
        found, labelled = (masks[key].flatten(1).any(1) for key in ("pred", "label"))
        self.diagonal = max(self.diagonal, math.hypot(*masks["label"].shape[1:]))
        self.is_complete &= not (self.rewards_misses and (labelled & ~found).any())
        return [masks]
