"""The `model` section of the `midnet` bundle."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field

from medisent.components import Entry
from medisent.data.manifests.manifest import Row
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.data.views import Sampling
from medisent.engine.model_settings import Width, entry
from medisent.engine.view_method import ViewSettings
from medisent.errors import SettingsError
from medisent.settings import Name, from_config


class MIDNetSettings(ViewSettings):
    """The `model` section of the `midnet` bundle."""

    TASK = "classification"
    OUTPUT = "vector"
    STUDY_SCORE = "auc"
    USAGE = (
        "medisent classify MANIFEST -o out --model .",
        "medisent evaluate MANIFEST -o scores --model .",
    )
    FIXED_SIZE = False

    target: Name | None = Field(
        None,
        description="What to classify: an attribute of the manifest, or a labelled class, whose "
        "presence in each slice is learnt. Default: the only class",
    )
    independence: Literal["hsic", "mine"] = Field(
        "hsic",
        description="How the dependence of the class code and the nuisance code is measured: "
        "`hsic` or `mine`",
    )
    code_channels: Width = Field(
        8, description="The length of the class code, and of the nuisance code"
    )
    mixed: int = Field(
        4, ge=0, le=1024, description="How many views of a batch are mixed with another view"
    )
    plain: bool = Field(
        False, description="Train the baseline: the same classifier, with cross-entropy alone"
    )

    def names(self) -> list[str]:
        """Return the manifest column that the classifier predicts."""
        return [self.target] if self.target else []

    def sampling(self) -> Sampling:
        """Return class-balanced sampling, in which unlabelled views count as one more class."""
        return Sampling(balanced=True, unknown=not self.plain)

    def outputs(self, data: DataSettings) -> list[str]:
        """Name the classes."""
        levels = self.attributes[0].levels if self.attributes else ("absent", "present")
        return list(levels)

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the MIDNet."""
        return entry(
            "networks.midnet.MIDNet",
            *("widths", "plain"),
            dims="@model::spatial_dims",
            channels=self.channels(data),
            code="@model::code_channels",
            levels=len(self.outputs(data)),
        )

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Return the plan, with the target to predict.

        The default target is part of what a run may be resumed on.
        """
        return ViewSettings.plan(self._with_target(rows), rows, data, seed)

    def resolved(self, plan: Plan) -> Self:
        """Fill in the target and its levels."""
        settled = ViewSettings.resolved(self._with_target(plan.training), plan)
        if (settled.attributes or [])[0].kind == "number":
            raise SettingsError(
                f"{from_config(settled.target or '')} holds numbers, and not classes. Add a column "
                "that groups them, and name it in model.target."
            )
        return settled

    def _with_target(self, rows: Sequence[Row]) -> Self:
        classes = {
            name for row in rows if row.label and row.split != "test" for name in row.classes
        }
        if not self.target and len(classes) != 1:
            raise SettingsError(
                "Say what to classify, as in --set model.target=diagnosis: an attribute of the "
                "manifest, or a class that its `classes` column names."
            )
        return self.model_copy(update={"target": self.target or classes.pop()})
