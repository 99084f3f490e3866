"""Writing a bundle's configs from the shared wiring and a set of values.

`python -m medisent.bundle.render` rewrites `bundles/` from `configs/`.
"""

import json
from pathlib import Path
from typing import Any

import yaml

import medisent
from medisent.bundle.catalogue import bundle_names, find_bundle
from medisent.bundle.settings import Settings, check_settings
from medisent.io.atomic import write_text
from medisent.resources import CONFIGS

WIRING = {
    "train": ("common", "train"),
    "inference": ("common", "prediction", "inference"),
    "evaluate": ("common", "prediction", "evaluate"),
}
SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/"
    "meta_schema_20240725.json"
)
#: The versions that the bundles are tested with; a run's own are in its provenance.json.
TESTED = {"monai_version": "1.6.2", "pytorch_version": "2.13.0", "numpy_version": "2.4.6"}
GENERATED = "Generated from medisent's configs/wiring and configs/methods. Edit those, not this."


def render(settings: Settings) -> dict[str, str]:
    """Return the text of each file of `configs/`, by its path in the bundle."""
    values, configs = settings.values(), {"metadata": _metadata(settings)}
    values["data"]["cache_dir"] = None  # a run holds no paths
    for name, parts in WIRING.items():
        sections = values if name == "train" else {key: values[key] for key in ("model", "data")}
        configs[name] = {"generated": GENERATED, "bundle": settings.bundle.name, **sections}
        for part in parts:
            configs[name] |= yaml.safe_load(
                (CONFIGS / "wiring" / f"{part}.yaml").read_text("utf-8")
            )
    files = {f"configs/{name}.json": json.dumps(c, indent=2) + "\n" for name, c in configs.items()}
    return files | {"configs/logging.conf": (CONFIGS / "wiring/logging.conf").read_text("utf-8")}


def _metadata(settings: Settings) -> dict[str, Any]:
    bundle, data = settings.bundle, settings.data

    def tensor(channels: list[str], **own: Any) -> dict[str, Any]:
        return {
            "type": "image",
            **own,
            "num_channels": len(channels),
            "spatial_shape": data.patch_size or [64] * settings.model.spatial_dims,
            "dtype": "float32",
            "is_patch_data": True,
            "channel_def": {str(index): name for index, name in enumerate(channels)},
        }

    image = tensor(
        data.channels or ["image"],
        format="magnitude",
        modality="CT" if data.normalisation == "window" else "MR",
        value_range=[] if data.normalisation == "zscore" else [0, 1],
    )
    logits = tensor(
        ["background", *(data.classes or ["class_1"])], format="segmentation", value_range=[]
    )
    return {
        "generated": GENERATED,
        "schema": SCHEMA,
        "version": medisent.__version__,
        "changelog": {medisent.__version__: "See medisent's CHANGELOG.md"},
        **TESTED,
        "required_packages_version": {"medisent": medisent.__version__},
        "name": bundle.name,
        "task": "Medical image segmentation",
        "description": bundle.description,
        "authors": "The medisent developers",
        "copyright": "The medisent developers",
        "intended_use": "Research only. Not a medical device.",
        "references": bundle.references,
        "network_data_format": {"inputs": {"image": image}, "outputs": {"pred": logits}},
    }


def write_configs(settings: Settings, folder: Path) -> None:
    """Write `configs/` into a bundle or a run."""
    for name, text in render(settings).items():
        write_text(folder / name, text)


if __name__ == "__main__":
    for entry in map(find_bundle, bundle_names()):
        write_configs(check_settings(entry), entry.folder)
