"""What the bundles' configs name. Stored runs name it too, so a change needs a migration."""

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
