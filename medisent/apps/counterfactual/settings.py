"""The `model` section of the `counterfactual` bundle."""

import graphlib
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator

from medisent.components import Entry
from medisent.data.manifests.attributes import cell
from medisent.data.manifests.manifest import Row
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import entry
from medisent.engine.view_method import ViewSettings
from medisent.errors import ManifestError, SettingsError
from medisent.settings import Listed, Name, NonNegative, Positive

IMAGE = "image"
Parents = Annotated[
    list[Name],
    Listed,
    BeforeValidator(lambda causes: [] if causes in (None, "null", "~") else causes),
]


class CounterfactualSettings(ViewSettings):
    """The `model` section of the `counterfactual` bundle."""

    TASK = "counterfactual"
    USAGE = (
        "medisent counterfactual --do NAME=VALUE MANIFEST -o out --model .",
        "medisent evaluate MANIFEST -o scores --model .",
    )
    TRACEABLE = False  # it needs attributes too
    PLANNED = (*ViewSettings.PLANNED, "deformed")

    graph: dict[Name, Parents] = Field(
        {"intensity": ["thickness"], IMAGE: ["thickness", "intensity", "digit"]},
        min_length=1,
        max_length=100,
        description="The causal graph: each attribute's causes. By default all attributes cause "
        "`image`",
    )
    deformed: dict[Name, Annotated[list[int], Listed]] = Field(
        {},
        description="The classes whose `<class>_ml` changes by a deformation, with their values in "
        "labels. Default: all that cause the image and are labelled",
    )
    latents: int = Field(
        24, ge=1, le=512, description="The length of the image's exogenous noise vector"
    )
    deviation: Positive = Field(
        0.1,
        description="The standard deviation of each voxel's likelihood, as a share of the "
        "intensity range",
    )
    jitter: NonNegative | None = Field(
        None,
        description="Noise on numeric attributes in training, in standard deviations. "
        "Default: less for more subjects",
    )

    @field_validator("graph")
    @classmethod
    def _acyclic(cls, graph: dict[str, list[str]]) -> dict[str, list[str]]:
        if any(IMAGE in parents for parents in graph.values()):
            raise ValueError("the image cannot be a cause. Remove it from the lists")
        if graph.get(IMAGE) == []:
            raise ValueError("the image needs a cause. Name one")
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = " causes ".join(error.args[1])
            raise ValueError(f"the graph has a cycle: {cycle}. Remove one of these links") from None
        return {name: list(dict.fromkeys(parents)) for name, parents in graph.items()}

    def names(self) -> list[str]:
        """Return the attributes, causes before effects."""
        ordered = dict(sorted(self.graph.items()))
        return [
            name for name in graphlib.TopologicalSorter(ordered).static_order() if name != IMAGE
        ]

    def parents(self) -> list[list[int]]:
        """Return the indices of each attribute's causes, and last the image's."""
        names, graph = self.names(), {IMAGE: self.names()} | self.graph
        return [[names.index(cause) for cause in graph.get(name, ())] for name in [*names, IMAGE]]

    def network_def(self, data: DataSettings) -> Entry:
        """Return the causal model's entry. Until a manifest is read, all causes are numbers."""
        levels = [len(each.levels) for each in self.attributes or ()] or [0] * len(self.names())
        graph = {"levels": levels, "parents": self.parents()}
        return entry("networks.causal.CausalModel", "latents", **graph, **self.shape(data))

    def choose(self, rows: Sequence[Row], data: DataSettings) -> tuple[list[Row], DataSettings]:
        """Return the rows, and refuse several channels or a normalisation with negative values."""
        if data.channels and data.channels[1:]:
            raise SettingsError("A counterfactual is of one modality. Name one in data.channels.")
        if data.normalisation == "zscore":
            raise SettingsError("Counterfactuals need data.normalisation `window` or `percentile`.")
        return super().choose(rows, data)

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data. Every row must give every attribute."""
        try:
            settled = super().resolved(plan)
        except ManifestError as error:
            raise ManifestError(f"{error} The attributes are those of model.graph.") from None
        for attribute in settled.attributes or ():
            for row in (*plan.training, *plan.validation):
                if not cell(row, attribute.name):
                    is_class = attribute.kind == "presence"
                    hint = f", or put {attribute.name}_ml in the graph" if is_class else ""
                    raise ManifestError(
                        f"{row.place}: the {attribute.name} is missing, which model.graph needs. "
                        f"Fill it in, or remove the row{hint}."
                    )
        jitter = round(0.4 * len({row.person for row in plan.training}) ** -0.25, 3)
        implied = {"jitter": jitter, "deformed": self._labelled_causes(plan.training)}
        return settled.model_copy(update={k: v for k, v in implied.items() if self.is_open(k)})

    def _labelled_causes(self, rows: Sequence[Row]) -> dict[str, list[int]]:
        """Return the classes whose volume causes the image, and refuse any other in `deformed`."""
        causes = [self.names()[index] for index in self.parents()[-1]]
        found = {
            name: list(values)
            for row in rows
            for name, values in row.classes.items()
            if row.label and f"{name}_ml" in causes
        }
        if unknown := set(self.deformed) - set(found):
            raise SettingsError(
                f"model.deformed names {min(unknown)}, but {min(unknown)}_ml is no labelled cause "
                "of the image. Remove it."
            )
        return found
