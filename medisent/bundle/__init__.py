"""The classes that bundles' configs name. Stored runs name them too, so changes need migrating."""

from medisent.bundle.evaluators import Scorer, Writer, pairs, scans
from medisent.bundle.loaders import PatchLoader, ScanLoader
from medisent.bundle.plan import Plan, initialize, train

__all__ = [
    "PatchLoader",
    "Plan",
    "ScanLoader",
    "Scorer",
    "Writer",
    "initialize",
    "pairs",
    "scans",
    "train",
]
