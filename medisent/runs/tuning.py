"""Fine-tuning: starting a run from another's settings and weights."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from medisent.catalogue.bundles import (
    AUGMENTATION,
    PARTS,
    PREPROCESSING,
    Layer,
    bundle_names,
    find_run,
)
from medisent.catalogue.settings import Settings, check_settings
from medisent.catalogue.shorthands import value_of
from medisent.data.planning.plan import Plan
from medisent.data.planning.profile import Profile
from medisent.engine.method import Method
from medisent.engine.weights import load_tensors, load_weights, weights_sha256
from medisent.errors import RunError
from medisent.runs import folder as runs

#: Gentler than from scratch, so that a few cases do not undo what was learnt.
TRAINING = {"minutes": 5, "learning_rate": 0.001, "muon_rate": 0.005}
#: The settings that describe the new manifest, and not the network.
OF_THE_MANIFEST = {
    "model": (
        "anatomy_channels",
        "cardiac",
        "domains",
        "translator",
        "population",
        "jitter",
        "organs",
        "real_styles",
    ),
    "data": ("classes", "class_values", "regions", "labelled", "validation", "cache_dir"),
}
#: Values that suit only some anatomy, so the new manifest has to imply them again.
IMPLIED = dict.fromkeys(("mirror", "flips", "largest_component", "each_class"), True)


def bundle_or_pretrained(name: str, overrides: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """Return the bundle and overrides to train. A run in place of a bundle is fine-tuned."""
    if name not in bundle_names() and (pretrained := find_run(name)).is_dir():
        return runs.trained_settings(pretrained).bundle.name, {
            **overrides,
            "training.start_from": name,
        }
    return name, overrides


class PretrainedRun(NamedTuple):
    """The pretrained run that a fine-tuning starts from."""

    folder: Path
    settings: Settings
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, run: str) -> "PretrainedRun":
        """Read a run's folder, or a trained bundle."""
        folder = find_run(run)
        return cls(folder, runs.trained_settings(folder), load_tensors(folder / runs.WEIGHTS))

    def check_bundle(self, bundle: str) -> None:
        """Refuse to fine-tune a run as a different bundle."""
        if (name := self.settings.bundle.name) != bundle:
            raise RunError(f"{self.folder} is a {name} run. Fine-tune it as that, not as {bundle}.")

    def layers(self, base: Layer) -> list[Layer]:
        """Return the pretrained run's settings, and then the values that the config has changed."""
        bundle, values = self.settings.bundle, self.settings.values()
        usual, configured = check_settings(bundle).values(), check_settings(bundle, base).values()
        edited = {
            name: {key: value for key, value in section.items() if value != usual[name].get(key)}
            for name, section in configured.items()
        }
        brought = {
            name: {
                k: v
                for k, v in values[name].items()
                if k not in keys and (k, v) not in IMPLIED.items()
            }
            for name, keys in OF_THE_MANIFEST.items()
        }
        brought[PARTS] = {id_: values[PARTS][id_] for id_ in (PREPROCESSING, AUGMENTATION)}
        # `stains` teaches that a scar is muscle, which new labels may deny.
        brought["data"]["stains"] = 0
        if value_of(values[PARTS], "rotation_degrees") == 180:  # this suits only some anatomy
            brought["data"]["rotation_degrees"] = None
        has_muon = "muon_lr" in usual[PARTS]["optimizer"]
        training = {key: v for key, v in TRAINING.items() if has_muon or key != "muon_rate"}
        return [brought | {"training": training}, edited]

    def check_units(self, plan: Plan) -> None:
        """Refuse training scans in other units than the pretrained run's intensity window."""
        before = self.settings.data
        profile = runs.read_profile(self.folder) or Profile.implied(before, is_cine=False)
        for index, trained in enumerate(profile.channels[: len(plan.data.channels or [0])]):
            old, new = before.of_channel(index), plan.data.of_channel(index)
            if {old.normalisation, new.normalisation} != {"window"} or old.window != new.window:
                continue
            for row in plan.training:
                units = plan.facts[row.case].units[index]
                if units is not None and (cause := trained.contradiction(units, new)):
                    raise RunError(
                        f"{row.place}: the scan {cause} To fine-tune {self.folder} on such scans "
                        "all the same, have their normalisation planned again: --set "
                        "data.normalisation=null --set data.window=null --set "
                        "data.channel_windows=null."
                    )

    def fitted(self, settings: Settings) -> Settings:
        """Return the settings, sized for the pretrained weights and for any new classes."""
        old, new = (set(each.data.classes or ()) for each in (self.settings, settings))
        changes = {"added": len(new - old), "dropped": len(old - new)}
        return settings._replace(model=settings.model.grown_from(self.settings.model, **changes))

    def facts(self) -> dict[str, str]:
        """Return the pretrained run's name and hash, for the new run's provenance."""
        return {"name": self.folder.resolve().name, "weights_sha256": weights_sha256(self.weights)}

    def give(self, method: Method, classes: Sequence[str]) -> None:
        """Load the pretrained weights. A class keeps its weights; a new class starts afresh."""
        weights, fresh = dict(self.weights), method.network.state_dict()
        if (before := self.settings.data.classes or []) != list(classes):
            for name, (axes, first, width) in method.class_axes().items():
                if name in weights:
                    sizes = (tensor.shape[axes[0]] for tensor in (weights[name], fresh[name]))
                    sources = _sources(before, classes, *sizes, first=first, width=width)
                    weights[name] = _rearranged(weights[name], fresh[name], axes, sources)
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        if shapes != {name: tensor.shape for name, tensor in fresh.items()}:
            raise RunError(
                f"The weights in {self.folder} do not fit the network of these settings. "
                "Leave its sizes (such as model.widths and data.channels) as that run has them."
            )
        load_weights(method.network, weights, self.folder / runs.WEIGHTS)


def _sources(
    before: Sequence[str],
    classes: Sequence[str],
    size: int,
    new_size: int,
    *,
    first: int,
    width: int,
) -> list[int | None]:
    """Return, for each index of a resized weight axis, the pretrained index to copy from.

    The places of dropped classes join the rest only if the new axis has room for them.
    """
    kept = [
        first + before.index(name) * width + n if name in before else None
        for name in classes
        for n in range(width)
    ]
    rest = [n for n in range(first, size) if n not in kept]
    excess = first + len(kept) + len(rest) - new_size
    return [*range(first), *kept, *rest[max(excess, 0) :]]


def _rearranged(
    old: Tensor, fresh: Tensor, axes: Sequence[int], sources: Sequence[int | None]
) -> Tensor:
    """Return a new weight with the pretrained values copied to their classes' new positions."""
    if any(old.shape[a] != fresh.shape[a] for a in range(old.ndim) if a not in axes):
        return old
    moves = {new: n for new, n in enumerate(sources[: fresh.shape[axes[0]]]) if n is not None}

    def places(indices: Iterable[int]) -> tuple[Tensor, ...]:
        along = [list(indices) if a in axes else range(size) for a, size in enumerate(old.shape)]
        return torch.meshgrid(
            [torch.tensor(axis, dtype=torch.long) for axis in along], indexing="ij"
        )

    return fresh.index_put(places(moves), old[places(moves.values())])
