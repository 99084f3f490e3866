"""Medical-image segmentation that separates anatomy from style. For research only.

The names in `__all__` are the public interface. They load on first use, because importing torch
and MONAI takes seconds.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from medisent.errors import MedisentError, MedisentWarning
from medisent.io.gdcm_import import import_gdcm_past_dl

if TYPE_CHECKING:
    from medisent import losses, metrics, networks, transforms
    from medisent.api import evaluate
    from medisent.apps.cardiac.measures import measure
    from medisent.apps.registration.direct import register
    from medisent.apps.segmentation.sdnet.arithmetic import mix
    from medisent.comparing import compare
    from medisent.evaluation.explain import explain
    from medisent.inference.export import export
    from medisent.inference.loading import load
    from medisent.io.dicom.seg_write import write_seg
    from medisent.io.labels import read_label
    from medisent.io.objects import as_volume
    from medisent.io.read import read_volume
    from medisent.io.volume import Volume
    from medisent.studies.study import study
    from medisent.training import train

# onnxruntime and MLflow report their use to their makers, unless told so before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
# What Apple's GPUs have no kernel for then runs on the CPU. torch reads this as it is imported.
if "torch" not in sys.modules:
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
HAS_MPS_FALLBACK = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") == "1"
import_gdcm_past_dl()

__version__ = "0.3.0"
__all__ = [
    "MedisentError",
    "MedisentWarning",
    "Volume",
    "as_volume",
    "compare",
    "evaluate",
    "explain",
    "export",
    "load",
    "losses",
    "measure",
    "metrics",
    "mix",
    "networks",
    "read_label",
    "read_volume",
    "register",
    "study",
    "train",
    "transforms",
    "write_seg",
]

_HOMES = {
    "Volume": "io.volume",
    "as_volume": "io.objects",
    "compare": "comparing",
    "evaluate": "api",
    "explain": "evaluation.explain",
    "export": "inference.export",
    "load": "inference.loading",
    "measure": "apps.cardiac.measures",
    "mix": "apps.segmentation.sdnet.arithmetic",
    "read_label": "io.labels",
    "read_volume": "io.read",
    "register": "apps.registration.direct",
    "study": "studies.study",
    "train": "training",
    "write_seg": "io.dicom.seg_write",
}


def __getattr__(name: str) -> Any:
    if name in ("bundle", "losses", "metrics", "networks", "transforms"):
        return import_module(f"medisent.{name}")
    if name in _HOMES:
        return getattr(import_module(f"medisent.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'medisent' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
