"""Scores of masks and of codes, as functions of plain arrays. See `docs/metrics.md`."""

from medisent.metrics.dependence import (
    distance_correlation,
    hsic,
    hsic_p_value,
    kernel_target_alignment,
    shuffled_distance_correlation,
)
from medisent.metrics.information import InformationOverBias, information_over_bias
from medisent.metrics.segmentation import SegmentationScores, segmentation_scores

__all__ = [
    "InformationOverBias",
    "SegmentationScores",
    "distance_correlation",
    "hsic",
    "hsic_p_value",
    "information_over_bias",
    "kernel_target_alignment",
    "segmentation_scores",
    "shuffled_distance_correlation",
]
