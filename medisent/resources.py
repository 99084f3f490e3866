"""Where the bundles, configs and data-set descriptors are: in the wheel, or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_files" if (_PACKAGE / "_files").is_dir() else _PACKAGE.parent

BUNDLES = _ROOT / "bundles"
CONFIGS = _ROOT / "configs"
DESCRIPTORS = _ROOT / "data_manifests"
