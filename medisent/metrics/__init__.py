"""Scores of masks and of codes, as functions of plain arrays. See `docs/reference/metrics.md`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from medisent.metrics.agreement import ContentAgreement, content_agreement
from medisent.metrics.dependence import (
    distance_correlation,
    hsic,
    hsic_p_value,
    kernel_target_alignment,
    shuffled_distance_correlation,
)
from medisent.metrics.information import InformationOverBias, information_over_bias
from medisent.metrics.segmentation import SegmentationScores, segmentation_scores

if TYPE_CHECKING:
    from medisent.metrics.causal import counterfactual_generativeness, unconfoundedness
    from medisent.metrics.cumulative import (
        CodeMetric,
        DCIMetric,
        DistanceCorrelationMetric,
        HSICMetric,
        InformationOverBiasMetric,
        MIGMetric,
        SAPMetric,
    )
    from medisent.metrics.factors import (
        DCI,
        dci,
        explicitness,
        information_matrix,
        mig,
        modularity,
        sap,
        udr,
        unibound,
        z_diff,
        z_max,
        z_min,
    )

__all__ = [
    "DCI",
    "CodeMetric",
    "ContentAgreement",
    "DCIMetric",
    "DistanceCorrelationMetric",
    "HSICMetric",
    "InformationOverBias",
    "InformationOverBiasMetric",
    "MIGMetric",
    "SAPMetric",
    "SegmentationScores",
    "content_agreement",
    "counterfactual_generativeness",
    "dci",
    "distance_correlation",
    "explicitness",
    "hsic",
    "hsic_p_value",
    "information_matrix",
    "information_over_bias",
    "kernel_target_alignment",
    "mig",
    "modularity",
    "sap",
    "segmentation_scores",
    "shuffled_distance_correlation",
    "udr",
    "unconfoundedness",
    "unibound",
    "z_diff",
    "z_max",
    "z_min",
]


def __getattr__(name: str) -> Any:
    """Import a metric on first use, since scikit-learn and MONAI are slow to import."""
    if name in __all__:
        causal = name in ("counterfactual_generativeness", "unconfoundedness")
        home = "cumulative" if name.endswith("Metric") else "causal" if causal else "factors"
        return getattr(import_module(f"medisent.metrics.{home}"), name)
    raise AttributeError(f"module 'medisent.metrics' has no attribute {name!r}")
