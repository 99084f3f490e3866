"""A study's YAML file. `docs/how-to/studies.md` describes it for users."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BeforeValidator, Field

from medisent.catalogue.bundles import (
    SECTIONS,
    Layer,
    find_bundle,
    named_or_file,
    read_recipe,
    read_yaml,
)
from medisent.catalogue.settings import Settings, check_section, check_settings, merge, nest
from medisent.data.manifests.classes import parse_classes
from medisent.errors import MedisentError, SettingsError, suggest
from medisent.resources import CONFIGS
from medisent.settings import Count, Listed, Positive, Section
from medisent.studies.given_splits import read_splits

Values = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Names = Annotated[list[str], Listed, Field(min_length=1)]
Word = Annotated[str, Field(pattern=r"^[^\r\n]+$")]
#: The settings that a study varies, so that no method may have its own.
VARIED = {("data", "labelled"): "labelled", ("training", "seed"): "seeds"}


class _Layered(Section):
    recipe: str | None = None
    model: Values = Field(default_factory=dict)
    data: Values = Field(default_factory=dict)
    training: Values = Field(default_factory=dict)

    def layers(self, folder: Path) -> list[Layer]:
        beside = folder / (self.recipe or "")
        recipe = read_recipe(beside if beside.is_file() else self.recipe) if self.recipe else {}
        return [recipe, {name: getattr(self, name) for name in SECTIONS}]


class _MethodFile(_Layered):
    bundle: str | None = None
    weights_of: str | None = None
    adapt_norm: bool = False
    masks: str | None = None
    classes: str | None = None


class Slurm(Section):
    """The resources that each run requests from Slurm, in a study started with `--slurm`."""

    minutes: Count = 240
    cpus: Count = 4
    gpus: Annotated[int, Field(ge=0, le=1)] = 0
    memory_gb: Count | None = None
    partition: Word | None = None
    account: Word | None = None
    jobs: Count = 64
    setup: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = (
        Field([])
    )
    sbatch: dict[Word, Word] = Field({})


class StudyFile(_Layered):
    """The keys of the file."""

    protocol: Literal["leave_one_out", "one_source", "official", "kfold"] = "leave_one_out"
    folds: Annotated[int, Field(ge=1, le=100)] | None = None
    splits: str | None = None
    by: str = "domain"
    domains: Names | None = None
    train_on: Annotated[list[Literal["train", "val", "test"]], Listed] = Field(["train"])
    test_sources: bool = False
    methods: dict[str, Values] = Field(min_length=1)
    baseline: str | None = None
    labelled: Annotated[list[Any], Listed, Field(min_length=1)] | None = None
    seeds: Annotated[list[Seed], Listed] = Field([0], min_length=1)
    jobs: Count | None = None
    slurm: Slurm = Slurm()
    tolerance_mm: Positive = 2.0
    phantom: Annotated[int, Field(ge=2, le=100)] | Literal["factors", "sprites"] | None = None


class Contender(NamedTuple):
    """One method of a study: trained, derived from a trained method, or an outside tool's masks.

    Attributes:
        given: What the study says of its settings, without the bundle's own values.
        weights_of: The method whose weights it uses. `given` then holds only inference settings.
        masks: A folder, which may hold `{fold}`, `{labelled}`, `{seed}` and `{dataset}`.
    """

    name: str
    settings: Settings | None
    given: Layer
    weights_of: str | None = None
    adapt_norm: bool = False
    masks: str | None = None
    classes: str | None = None

    @property
    def task(self) -> str:
        """The method's task, such as `segmentation`."""
        return self.settings.model.TASK if self.settings else "segmentation"

    @property
    def reads_unlabelled(self) -> bool:
        """Whether the method learns from rows that have no label."""
        assert self.settings is not None
        with torch.device("meta"):
            return self.settings.build().reads_unlabelled

    @property
    def kind(self) -> str:
        """`adaptation` if the method learnt from test scans, `external`, or `generalisation`."""
        if self.settings is None:
            return "external"
        model, adapts = self.settings.model, self.adapt_norm
        if model.TWO_MODALITIES or self.settings.data.source or self.settings.data.target:
            adapts |= self.reads_unlabelled
        adapts |= bool(getattr(model, "adapt_steps", 0))
        return "adaptation" if adapts else "generalisation"


class Design(NamedTuple):
    """A checked study. `levels` gives each value of `data.labelled` by its name in tables."""

    name: str
    file: StudyFile
    methods: dict[str, Contender]
    baseline: str
    levels: dict[str, Any]
    seeds: list[int]

    @property
    def makes_masks(self) -> bool:
        """Whether the study's methods segment. Otherwise they all classify, or all encode."""
        return self.methods[self.baseline].task == "segmentation"


def read_design(study: str | Path, overrides: Mapping[str, Any]) -> Design:
    """Read a study by its name or file. Overrides of settings apply to every method."""
    path = named_or_file(study, "study", CONFIGS / "studies")
    if not isinstance(content := read_yaml(path), dict):
        raise SettingsError(f"{path}: a study needs lines of `key: value`, `methods` among them.")
    try:
        return design_of(path, content, overrides)
    except MedisentError as error:
        raise SettingsError(f"{study}: {error}") from error


def design_of(path: Path, content: dict[str, Any], overrides: Mapping[str, Any]) -> Design:
    """Validate a study file's content. Relative paths in it start from the folder of `path`."""
    everywhere = nest({k: v for k, v in overrides.items() if re.split("[.:#]", k)[0] in SECTIONS})
    content["methods"] = _as_mapping(content.get("methods"), {})
    for dotted, value in overrides.items():
        if re.split("[.:#]", dotted)[0] not in SECTIONS:
            _override(content, dotted, value)
    for (section, key), plural in VARIED.items():
        if key in everywhere.get(section, {}):
            content[plural] = [everywhere[section].pop(key)]
    if isinstance(slurm := content.get("slurm") or {}, dict):
        content["slurm"] = check_section(Slurm, "slurm", slurm)
    file = check_section(StudyFile, "study", content)
    if file.protocol != "kfold" and (file.folds or file.splits):
        raise SettingsError("`folds` and `splits` are for the protocol kfold. Set that protocol.")
    if file.folds == 1 and not file.splits:
        raise SettingsError("Cross-validation needs at least 2 folds. Ask for more.")
    if file.splits:
        count = len(read_splits(splits := path.parent / Path(file.splits).expanduser()))
        if (file.folds or count) != count:
            raise SettingsError(f"{splits} has {count} folds, not {file.folds}. Ask for {count}.")
        if file.by != "domain":
            raise SettingsError(f"{splits} decides the folds, so `by` has no use. Leave it out.")
        file = file.model_copy(update={"splits": str(splits)})
    if file.protocol == "kfold" and (file.domains or file.test_sources):
        raise SettingsError("kfold holds out no domain. Remove `domains` and `test_sources`.")
    shared = merge(*file.layers(path.parent))
    levels = file.labelled or [shared["data"].pop("labelled", None)]
    seed = shared["training"].pop("seed", 0)
    shared["data"].pop("labelled", None)

    if len({name.casefold() for name in file.methods}) < len(file.methods):
        raise SettingsError("two methods have one name but for letter case. Rename one.")
    methods: dict[str, Contender] = {}
    for name, values in sorted(file.methods.items(), key=lambda item: "weights_of" in item[1]):
        try:
            entry = check_section(_MethodFile, "method", values)
            methods[name] = _contender(name, entry, path.parent, (shared, everywhere), methods)
        except MedisentError as error:
            raise SettingsError(f"in the method {name!r}: {error}") from error
    if (baseline := file.baseline or next(iter(file.methods))) not in methods:
        raise SettingsError(f"the baseline {baseline!r} is no method. {suggest(baseline, methods)}")
    task = methods[baseline].task
    if other := next((method for method in methods.values() if method.task != task), None):
        raise SettingsError(
            f"{baseline} is for {task}, but {other.name} for {other.task}. Give each its own study."
        )
    if task != "segmentation" and any(levels):
        raise SettingsError(f"`labelled` has no meaning for {task}. Remove it.")
    unet = find_bundle("unet")
    checked = [
        check_settings(unet, {"data": {"labelled": level}}).data.labelled for level in levels
    ]
    names = [str(len(level) if isinstance(level, list) else level or 1.0) for level in checked]
    seeds = file.seeds
    if "seeds" not in content:
        seeds = [check_settings(unet, {"training": {"seed": seed}}).training.seed]
    if len(set(names)) < len(names) or len(set(seeds)) < len(seeds):
        raise SettingsError("`labelled` or `seeds` holds a value twice. Remove one.")
    ordered = {name: methods[name] for name in file.methods}
    return Design(path.stem, file, ordered, baseline, dict(zip(names, checked, strict=True)), seeds)


def _as_mapping(methods: Any, known: Mapping[str, Any]) -> dict[str, Any]:
    """Expand a list of names into the known methods, or else the bundles, with these names."""
    methods = methods.strip("[]").split(",") if isinstance(methods, str) and methods else methods
    if isinstance(methods, list) and all(isinstance(name, str) for name in methods):
        return {name.strip(): known.get(name.strip(), {}) for name in methods}
    if not isinstance(methods, dict) or not methods:
        raise SettingsError("`methods` is missing. Add a line such as `methods: [unet, sdnet]`.")
    return methods


def _override(content: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, key = dotted.split(".")
    if dotted == "methods":
        value = _as_mapping(value, content["methods"])
    elif key in ("masks", "splits") or (key == "recipe" and Path(str(value)).is_file()):
        value = str(Path(str(value)).expanduser().absolute())  # as typed, it starts here
    for parent in parents:
        content[parent] = content.get(parent) or {}
        if not isinstance(content := content[parent], dict):
            raise SettingsError(f"{parent} has no keys, so {dotted} cannot be set.")
    content[key] = value


def _contender(
    name: str,
    entry: _MethodFile,
    folder: Path,
    around: tuple[Layer, Layer],
    others: Mapping[str, Contender],
) -> Contender:
    if not re.fullmatch(r"\w[\w+-]{0,63}", name):
        raise SettingsError("its name cannot name a folder. Use letters, digits, '_', '+' and '-'.")
    values = merge(*entry.layers(folder))
    for (section, key), plural in VARIED.items():
        if key in values[section]:
            raise SettingsError(f"all methods share {section}.{key}. Give the study's `{plural}`.")
    if sum(map(bool, (entry.bundle, entry.weights_of, entry.masks))) > 1:
        raise SettingsError("give only one of `bundle`, `weights_of` and `masks`.")
    if entry.masks:
        if any(values.values()) or entry.adapt_norm:
            raise SettingsError("finished `masks` take no settings but `classes`. Remove them.")
        parse_classes(entry.classes or "")
        masks = str(folder / Path(entry.masks).expanduser())
        return Contender(name, None, values, masks=masks, classes=entry.classes)
    if entry.classes:
        raise SettingsError("`classes` describes `masks`. To choose classes, set data.classes.")
    if entry.weights_of:
        parent = others.get(entry.weights_of)
        if parent is None or parent.settings is None or parent.weights_of:
            raise SettingsError(
                f"{entry.weights_of!r} is no method that this study trains. Add it."
            )
        if not (free := parent.settings.model.AT_INFERENCE):
            raise SettingsError(
                f"{entry.weights_of} has no inference settings that `weights_of` could change. "
                "Remove this method."
            )
        if values["data"] or values["training"] or set(values["model"]) - set(free):
            raise SettingsError(f"with `weights_of`, set only model's {', '.join(free)}.")
        settings = check_settings(parent.settings.bundle, parent.given, values)
    else:
        values = merge(around[0], values, around[1])
        settings = check_settings(find_bundle(entry.bundle or name), values)
    if settings.model.STUDY_SCORE is None:
        raise SettingsError(f"{settings.bundle.name} makes no masks to compare. Remove it.")
    if entry.adapt_norm and getattr(settings.model, "norm", None) != "batch":
        raise SettingsError("`adapt_norm` needs model.norm to be `batch`. Change one of them.")
    return Contender(name, settings, values, entry.weights_of, entry.adapt_norm)
