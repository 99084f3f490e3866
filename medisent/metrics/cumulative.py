"""The scores of disentanglement as MONAI metrics, which gather batches and score them together."""

from collections.abc import Callable
from typing import Any

from monai.metrics import CumulativeIterationMetric
from torch import Tensor

from medisent.metrics import dependence, factors, information


class CodeMetric(CumulativeIterationMetric):
    """Any score of two sets of codes. Call it on each batch, and then `aggregate`.

    Args:
        score: A function of `medisent.metrics`, such as `z_min`.
        **options: Its further arguments.

    Example:
        >>> import torch
        >>> metric, codes = DistanceCorrelationMetric(), torch.randn(40, 3)
        >>> for batch in codes.split(8):
        ...     _ = metric(batch, 2 * batch + 1)
        >>> round(float(metric.aggregate()), 3)
        1.0
    """

    def __init__(self, score: Callable[..., Any], **options: Any) -> None:
        super().__init__()
        self.score, self.options = score, options

    def _compute_tensor(self, y_pred: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if y is None or len(y) != len(y_pred):
            raise ValueError("Give two batches of codes, of equal length.")
        return y_pred, y

    def aggregate(self) -> Tensor:
        """Return the score of all batches since the last `reset`, on all ranks together."""
        first, second = self.get_buffer()
        return first.new_tensor(self.score(first, second, **self.options), dtype=float)


class DistanceCorrelationMetric(CodeMetric):
    """`distance_correlation` between content and style. Unbiased, independent codes get about 0."""

    def __init__(self, *, unbiased: bool = True) -> None:
        super().__init__(dependence.distance_correlation, unbiased=unbiased)


class HSICMetric(CodeMetric):
    """`hsic` between content and style."""

    def __init__(self) -> None:
        super().__init__(dependence.hsic)


class InformationOverBiasMetric(CodeMetric):
    """The ratio of `information_over_bias`, given codes and their images."""

    def __init__(self, **options: Any) -> None:
        super().__init__(_ratio, **options)


def _ratio(codes: Tensor, images: Tensor, **options: Any) -> float:
    return information.information_over_bias(codes, images, **options).ratio


class MIGMetric(CodeMetric):
    """`mig`, given codes and their known factors."""

    def __init__(self) -> None:
        super().__init__(factors.mig)


class SAPMetric(CodeMetric):
    """`sap`, given codes and their known factors."""

    def __init__(self) -> None:
        super().__init__(factors.sap)


class DCIMetric(CodeMetric):
    """The three scores of `dci`, given codes and their known factors."""

    def __init__(self) -> None:
        super().__init__(factors.dci)
